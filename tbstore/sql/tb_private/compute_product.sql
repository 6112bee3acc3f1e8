-- A product of float8 raises an error where it overflows or underflows, as two decayed sums can. This gives null and 0.
CREATE OR REPLACE FUNCTION tb_private.compute_product(a float8, b float8)
RETURNS float8 LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN a = 0 OR b = 0 THEN a * b
    WHEN abs(ln(abs(a)) + ln(abs(b))) <= 700 THEN a * b
    WHEN ln(abs(a)) + ln(abs(b)) < 0 THEN 0
END;
