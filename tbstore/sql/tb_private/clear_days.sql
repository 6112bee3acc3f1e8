-- A bit string without cleared_days, trimmed to its first and last set bit. If it is empty, last_day is null.
CREATE OR REPLACE FUNCTION tb_private.clear_days(INOUT days varbit, INOUT last_day date, cleared_days date[])
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
DECLARE
    day date;
BEGIN
    FOREACH day IN ARRAY cleared_days LOOP
        days := set_bit(days, last_day - day, 0);
    END LOOP;
    last_day := last_day - (nullif(position(B'1' IN days), 0) - 1);
    days := btrim(days::text, '0')::varbit;
END
$$;
