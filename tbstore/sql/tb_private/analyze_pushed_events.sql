-- Makes prepared reads plan again if the table has outgrown its statistics. Until autovacuum came, they would keep
-- the sequential scan that suited a tiny table. Only the owner may analyze, and any role may safely ask for it.
CREATE OR REPLACE FUNCTION tb_private.analyze_pushed_events()
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    page_count bigint := pg_relation_size('tb_private.pushed_events') / current_setting('block_size')::integer;
    statistics_target text := current_setting('default_statistics_target');
BEGIN
    IF page_count > (
        SELECT 4 * relpages::bigint + 8 FROM pg_class WHERE oid = 'tb_private.pushed_events'::regclass
    ) THEN
        SET LOCAL default_statistics_target = 10;
        ANALYZE (SKIP_LOCKED) tb_private.pushed_events (day);
        PERFORM set_config('default_statistics_target', statistics_target, true);
    END IF;
END
$$;
