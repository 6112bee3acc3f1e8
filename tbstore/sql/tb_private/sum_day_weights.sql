-- The summed weight of the set bits, where the first bit has the age first_age.
CREATE OR REPLACE FUNCTION tb_private.sum_day_weights(days varbit, first_age integer, decay float8)
RETURNS float8 LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE COST 20 AS $$
DECLARE
    total float8 := 0;
    bit_position integer := 0;
BEGIN
    FOR occurrence IN 1..bit_count(days) LOOP
        bit_position := bit_position + position(B'1' IN substring(days FROM bit_position + 1));
        total := total + tb_private.compute_day_weight(decay, first_age + bit_position - 1);
    END LOOP;
    RETURN total;
END
$$;
