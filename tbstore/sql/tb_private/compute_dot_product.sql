-- The dot product of two sparse vectors, each as parallel arrays. sorted_keys must ascend.
CREATE OR REPLACE FUNCTION tb_private.compute_dot_product(
    keys integer[], amounts float8[], sorted_keys integer[], weights real[]
)
RETURNS float8 LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    total float8 := 0;
    weight_index integer;
BEGIN
    FOR i IN 1..cardinality(keys) LOOP
        weight_index := width_bucket(keys[i], sorted_keys);
        CONTINUE WHEN sorted_keys[weight_index] IS DISTINCT FROM keys[i];
        total := total + amounts[i] * weights[weight_index];
    END LOOP;
    RETURN total;
END
$$;
