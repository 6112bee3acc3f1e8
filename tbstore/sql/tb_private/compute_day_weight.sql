-- power() raises an error where the result would underflow, so the smallest weights are zero.
-- A declared feature measures an age in half-lives, which is not a whole number.
{% for age_type in ["integer", "float8"] %}
CREATE OR REPLACE FUNCTION tb_private.compute_day_weight(decay float8, age {{ age_type }})
RETURNS float8 LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN age * ln(greatest(decay, 1)) > 700 THEN 0 ELSE power(greatest(decay, 1), -age) END;
{% endfor -%}
