-- A bit string from last_day back to first_day, with a bit set for each of active_days. Null has no days.
CREATE OR REPLACE FUNCTION tb_private.encode_days(active_days date[], first_day date, last_day date)
RETURNS varbit LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
DECLARE
    days varbit := repeat('0', last_day - first_day + 1)::varbit;
    day date;
BEGIN
    FOREACH day IN ARRAY coalesce(active_days, '{}') LOOP
        days := set_bit(days, last_day - day, 1);
    END LOOP;
    RETURN days;
END
$$;
