-- Analyzes one rollup, or all. Only the owner can, and autovacuum does it for other roles.
CREATE OR REPLACE PROCEDURE tb_private.analyze_rollups(only_name text DEFAULT null)
LANGUAGE plpgsql AS $$
DECLARE
    rollup regclass;
BEGIN
    FOR rollup IN
        SELECT oid FROM pg_class WHERE relnamespace = 'tb_rollups'::regnamespace AND relkind = 'r'
            AND relname = coalesce(only_name, relname) AND pg_has_role(relowner, 'USAGE')
    LOOP
        EXECUTE format('ANALYZE %s', rollup);
    END LOOP;
END
$$;
