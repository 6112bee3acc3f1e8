-- Null for a division by zero and for an overflow, and 0 for an underflow. Each of these would raise an error.
CREATE OR REPLACE FUNCTION tb_private.compute_quotient(a float8, b float8)
RETURNS float8 LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN a = 0 OR b = 0 THEN a / nullif(b, 0)
    WHEN abs(ln(abs(a)) - ln(abs(b))) <= 700 THEN a / b
    WHEN abs(a) < abs(b) THEN 0
END;
