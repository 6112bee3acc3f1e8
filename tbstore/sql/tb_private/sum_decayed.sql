-- The sum of amounts, each halved for every half_life of its age. A missing amount counts as 1.
{% for type, age in [("date", "as_of - moments[i]"), ("timestamptz", "date_part('epoch', as_of - moments[i])")] %}
CREATE OR REPLACE FUNCTION tb_private.sum_decayed(
    moments {{ type }}[], amounts float8[], as_of {{ type }}, half_life float8
)
RETURNS float8 LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    total float8 := 0;
BEGIN
    FOR i IN 1..cardinality(moments) LOOP
        CONTINUE WHEN {{ age }} > 800 * half_life;  -- The product could underflow, which is an error.
        total := total + coalesce(amounts[i], 1) * tb_private.compute_day_weight(2, ({{ age }}) / half_life);
    END LOOP;
    RETURN total;
END
$$;
{% endfor -%}
