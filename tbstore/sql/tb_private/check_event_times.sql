-- Raises an error if one of `bounds` could split a daily count whose events have no times.
-- untimed_ends has, in order, the time of the last event of each such count. The others lie earlier on the same day.
CREATE OR REPLACE FUNCTION tb_private.check_event_times(untimed_ends timestamptz[], bounds timestamptz[], zone text)
RETURNS boolean LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    bound timestamptz;
    next_end timestamptz;
BEGIN
    FOREACH bound IN ARRAY bounds LOOP
        next_end := untimed_ends[width_bucket(bound - interval '1 microsecond', untimed_ends) + 1];
        IF date_trunc('day', next_end, zone) < bound THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format(
                    'this needs the times of events on %s, which were loaded without them',
                    to_char(bound AT TIME ZONE zone, 'YYYY-MM-DD')
                ),
                HINT = 'Load that day again with --keep-events --replace.';
        END IF;
    END LOOP;
    RETURN true;
END
$$;
