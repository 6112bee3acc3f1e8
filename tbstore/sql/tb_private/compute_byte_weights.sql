-- Element 256 * k + b + 1 is the summed weight of the days that byte b marks among ages 8k + 1 to 8k + 8.
-- The cost tells the planner to call this once for each decay, and never for each row.
CREATE OR REPLACE FUNCTION tb_private.compute_byte_weights(decay float8)
RETURNS float8[] LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE COST 100000 AS $$
DECLARE
    weights float8[] := array_fill(0::float8, ARRAY[7 * 256]);
    weight float8;
    width integer;
BEGIN
    FOR k IN 0..6 LOOP
        FOR bit_index IN 0..7 LOOP
            weight := tb_private.compute_day_weight(decay, 8 * k + 8 - bit_index);
            width := 1 << bit_index;
            FOR i IN 256 * k + 1..256 * k + width LOOP
                weights[i + width] := weights[i] + weight;
            END LOOP;
        END LOOP;
    END LOOP;
    RETURN weights;
END
$$;
