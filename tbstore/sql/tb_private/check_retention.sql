CREATE OR REPLACE FUNCTION tb_private.check_retention(needed_from date, kept_from date)
RETURNS boolean LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
BEGIN
    IF needed_from < kept_from THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format(
                'this needs the days from %s, and those before %s have been pruned', needed_from, kept_from
            ),
            HINT = 'Use a later day, or a shorter window or history_days.';
    END IF;
    RETURN true;
END
$$;
