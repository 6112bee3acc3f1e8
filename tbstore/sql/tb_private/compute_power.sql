-- power() raises an error where its result is undefined, overflows or underflows. This gives null, null and 0.
CREATE OR REPLACE FUNCTION tb_private.compute_power(base float8, exponent float8)
RETURNS float8 LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE
    WHEN base = 0 THEN CASE WHEN exponent >= 0 THEN power(base, exponent) END
    WHEN base < 0 AND exponent <> floor(exponent) THEN null
    WHEN exponent * ln(abs(base)) < -700 THEN 0
    WHEN exponent * ln(abs(base)) <= 700 THEN power(base, exponent)
END;
