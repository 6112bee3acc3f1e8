-- The age of a bit string's newest active day before as_of. A last_day before as_of must be an active one.
-- Otherwise only the newest max_age days are searched, and the result is 0 if none is active.
CREATE OR REPLACE FUNCTION tb_private.compute_recency(
    days varbit, last_day date, as_of date, max_age integer DEFAULT 36500
)
RETURNS integer LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN last_day < as_of THEN as_of - last_day
    ELSE position(B'1' IN substring(days, last_day - (as_of - 2), max_age))
END;
