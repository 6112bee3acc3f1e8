CREATE OR REPLACE FUNCTION tb_private.check_parameters(decay float8, period_days integer, history_days integer)
RETURNS boolean LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
BEGIN
    IF NOT (decay >= 1 AND decay < 'infinity') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('decay must be 1 or more, not %s', decay);
    ELSIF history_days NOT BETWEEN 2 AND 36500 THEN
        RAISE invalid_parameter_value USING MESSAGE =
            format('history_days must be from 2 to 36500, not %s', history_days);
    ELSIF period_days NOT BETWEEN 1 AND history_days / 2 THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'period_days must be from 1 to %s, half of history_days, not %s', history_days / 2, period_days);
    END IF;
    RETURN true;
END
$$;
