-- Ages 1 to 56 take seven look-ups in tb_private.compute_byte_weights, and only older days need a loop.
CREATE OR REPLACE FUNCTION tb_private.compute_intensity(
    recent_days bigint, older_days varbit, older_age integer, weights float8[], decay float8, history_days integer
)
RETURNS float8 LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN weights[(recent_days >> 48) + 1]
+ weights[(recent_days >> 40 & 255) + 257]
+ weights[(recent_days >> 32 & 255) + 513]
+ weights[(recent_days >> 24 & 255) + 769]
+ weights[(recent_days >> 16 & 255) + 1025]
+ weights[(recent_days >> 8 & 255) + 1281]
+ weights[(recent_days & 255) + 1537]
+ CASE
    WHEN history_days > 56 AND length(older_days) > 0 THEN tb_private.sum_day_weights(older_days, older_age, decay)
    ELSE 0
END;
