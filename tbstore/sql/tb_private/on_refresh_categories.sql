CREATE OR REPLACE PROCEDURE tb_private.on_refresh_categories(new_day date)
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM tb_private.published_categories;
    IF EXISTS (SELECT 1 FROM tb_private.item_categories) THEN
        EXECUTE $sql$ INSERT INTO tb_private.published_categories
            SELECT * FROM {{ tb_private.pack_categories("$1") }} AS f $sql$
        USING new_day;
        ANALYZE tb_private.published_categories (user_key, user_id);
    END IF;
END
$$;
