-- With a null view_name, it refreshes all.
CREATE OR REPLACE PROCEDURE tb_private.refresh_materialized_view(view_name text)
LANGUAGE plpgsql AS $$
DECLARE
    target regclass;
BEGIN
    FOR target IN
        SELECT relation FROM tb_private.materialized_views WHERE name = coalesce(view_name, name) ORDER BY relation
    LOOP
        EXECUTE format('REFRESH MATERIALIZED VIEW CONCURRENTLY %s', target);
    END LOOP;
END
$$;
