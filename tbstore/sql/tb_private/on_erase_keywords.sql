-- A profile has only keywords of its own user, so only the graph can still name an erased item.
CREATE OR REPLACE PROCEDURE tb_private.on_erase_keywords(erased_items text[])
LANGUAGE plpgsql AS $$
BEGIN
    CALL tb_private.delete_orphan_keyword_edges();
END
$$;
