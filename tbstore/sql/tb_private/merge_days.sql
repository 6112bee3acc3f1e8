-- The union of two bit strings, which starts at the later of their last days.
-- It is one expression, so that the planner inlines it. The first case, a later day, is the usual one.
CREATE OR REPLACE FUNCTION tb_private.merge_days(a varbit, a_last date, b varbit, b_last date)
RETURNS varbit LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN b_last - length(b) >= a_last THEN b || repeat('0', b_last - length(b) - a_last)::varbit || a
    ELSE
        tb_private.align_days(
            a, greatest(0, b_last - a_last), greatest(a_last, b_last) - least(a_last - length(a), b_last - length(b))
        ) | tb_private.align_days(
            b, greatest(0, a_last - b_last), greatest(a_last, b_last) - least(a_last - length(a), b_last - length(b))
        )
END;
