-- Activates the settings by writing them into three functions. The planner then sees constants,
-- where reading the table would add dozens of subplans to every feature query. This blocks no reader.
CREATE OR REPLACE PROCEDURE tb_private.pin_settings()
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET extra_float_digits = 1 AS $$
DECLARE
    requested tb_private.settings;
    -- Citus needs them immutable. On one server that would leave old values in prepared statements.
    template text := 'CREATE OR REPLACE FUNCTION tb_private.%I() RETURNS %s PARALLEL SAFE ' || (
        SELECT CASE provolatile WHEN 'i' THEN 'IMMUTABLE' ELSE 'STABLE' END
        FROM pg_proc WHERE oid = 'tb_private.decay'::regproc
    ) || ' RETURN %L::%2$s';
BEGIN
    SELECT * INTO requested FROM tb_private.settings;
    PERFORM tb_private.check_parameters(requested.decay, requested.period_days, requested.history_days);
    IF (requested.decay, requested.period_days, requested.history_days)
        <> (tb_private.decay(), tb_private.period_days(), tb_private.history_days()) THEN
        EXECUTE format(template, 'decay', 'float8', requested.decay);
        EXECUTE format(template, 'period_days', 'integer', requested.period_days);
        EXECUTE format(template, 'history_days', 'integer', requested.history_days);
    END IF;
END
$$;

REVOKE ALL ON PROCEDURE tb_private.pin_settings FROM public;
