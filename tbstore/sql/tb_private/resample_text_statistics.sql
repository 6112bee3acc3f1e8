-- The planner's statistics hold samples of ids and items.
CREATE OR REPLACE PROCEDURE tb_private.resample_text_statistics()
LANGUAGE plpgsql AS $$
DECLARE
    analyzed_columns text;
BEGIN
    FOR analyzed_columns IN
        SELECT format('tb_private.%I (%s)', t.name, string_agg(quote_ident(a.attname), ', '))
        FROM (
            SELECT name FROM tb_private.personal_tables
            UNION SELECT unnest(ARRAY['runs', 'load_files', 'models'])
            -- Citus cannot analyze a reference table before the commit. `tbstore erase` does so after it.
            UNION SELECT 'pairs' WHERE to_regclass('pg_catalog.pg_dist_partition') IS NULL
        ) AS t
        JOIN pg_attribute AS a ON a.attrelid = format('tb_private.%I', t.name)::regclass
        WHERE a.atttypid IN ('text'::regtype, 'text[]'::regtype, 'jsonb'::regtype) GROUP BY t.name
    LOOP
        EXECUTE 'ANALYZE ' || analyzed_columns;
    END LOOP;
END
$$;
