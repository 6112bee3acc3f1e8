CREATE OR REPLACE FUNCTION tb_private.find_extreme(numbers float8[], is_max boolean)
RETURNS float8 LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    extreme float8;
    number float8;
BEGIN
    FOREACH number IN ARRAY numbers LOOP
        extreme := CASE WHEN is_max THEN greatest(extreme, number) ELSE least(extreme, number) END;
    END LOOP;
    RETURN extreme;
END
$$;
