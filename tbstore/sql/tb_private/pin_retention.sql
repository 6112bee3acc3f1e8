-- Copies kept_from into tb_private.kept_from(), as tb_private.pin_settings does for the other settings. The planner
-- then evaluates tb_private.check_retention itself. As a run-time condition, it keeps Postgres 15 from removing joins.
CREATE OR REPLACE PROCEDURE tb_private.pin_retention()
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET datestyle = 'ISO' AS $$
DECLARE
    first_kept date := (SELECT kept_from FROM tb_private.settings);
BEGIN
    IF first_kept IS DISTINCT FROM tb_private.kept_from() THEN
        EXECUTE format(
            'CREATE OR REPLACE FUNCTION tb_private.kept_from() RETURNS date PARALLEL SAFE %s RETURN %L::date',
            (SELECT CASE provolatile WHEN 'i' THEN 'IMMUTABLE' ELSE 'STABLE' END
                FROM pg_proc WHERE oid = 'tb_private.kept_from'::regproc),
            first_kept
        );
    END IF;
END
$$;
