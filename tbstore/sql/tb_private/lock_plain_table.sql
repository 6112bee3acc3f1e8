-- Locks another role's table, and returns whether this role can delete from it without running that role's code.
-- Triggers, rules, policies, expressions and custom types would run with the privileges of the store's owner.
CREATE OR REPLACE FUNCTION tb_private.lock_plain_table(target regclass)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT (
        SELECT has_schema_privilege(relnamespace, 'USAGE')
            AND has_table_privilege(oid, 'SELECT') AND has_table_privilege(oid, 'DELETE')
        FROM pg_class WHERE oid = target
    ) THEN
        RETURN false;
    END IF;
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE ROW EXCLUSIVE MODE', target);
    RETURN NOT EXISTS (
        SELECT 1 FROM pg_class
        WHERE oid = target AND (relhastriggers OR relhasrules OR relrowsecurity OR relispartition OR relchecks > 0)
        UNION ALL
        SELECT 1 FROM pg_index WHERE indrelid = target AND num_nonnulls(indexprs, indpred) > 0
        UNION ALL
        SELECT 1 FROM pg_statistic_ext WHERE stxrelid = target
        UNION ALL
        SELECT 1 FROM pg_attribute AS a JOIN pg_type AS t ON t.oid = a.atttypid
        WHERE a.attrelid = target AND (t.typnamespace <> 'pg_catalog'::regnamespace OR a.attgenerated <> '')
    );
END
$$;
