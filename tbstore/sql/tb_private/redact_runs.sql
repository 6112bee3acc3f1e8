-- Removes input values from the log of runs. Nothing says whose row a quoted value came from, so all are removed.
CREATE OR REPLACE PROCEDURE tb_private.redact_runs(known_values text[])
LANGUAGE plpgsql AS $$
DECLARE
    quoted_value constant text := $re$(?<![[:alnum:]])('([^'\\]|\\.)*'|"([^"\\]|\\.)*")$re$;
    redacted_errors jsonb;
BEGIN
    redacted_errors := (
        SELECT jsonb_object_agg(
            message, regexp_replace(tb_private.redact_error(message, known_values), quoted_value, '''...''', 'g')
        )
        FROM (SELECT DISTINCT unnest(errors) AS message FROM tb_private.runs) AS messages
    );
    UPDATE tb_private.runs SET errors = array(SELECT redacted_errors ->> unnest(errors)) WHERE errors <> '{}';
    -- A step has input values only in quotes. Its counts and dates could equal a numeric id by chance.
    UPDATE tb_private.runs SET steps = array(SELECT regexp_replace(unnest(steps), quoted_value, '''...''', 'g'))
    WHERE array_to_string(steps, ' ') ~ quoted_value;
END
$$;
