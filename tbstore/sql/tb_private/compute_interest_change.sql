-- A rate of active days is positive. A rate of amounts can be 0 after a refund.
{% for type, ratio in [("integer", "{} / {}"), ("float8", "{} / nullif({}, 0)")] %}
CREATE OR REPLACE FUNCTION tb_private.compute_interest_change(
    n {{ type }}, n1 {{ type }}, n2 {{ type }}, r1 float8, r2 float8, rh float8
)
RETURNS TABLE (
    abs_long {{ type }}, abs_short {{ type }},
    rel_long_pos float8, rel_long_neg float8, rel_short_pos float8, rel_short_neg float8
) LANGUAGE sql IMMUTABLE PARALLEL SAFE
BEGIN ATOMIC
    SELECT
        n1 - n,
        n1 - n2,
        {{ ratio.format("r1", "rh") }},
        {{ ratio.format("rh", "r1") }},
        CASE WHEN r2 IS null THEN 1 ELSE {{ ratio.format("r1", "r2") }} END,
        CASE WHEN r2 IS null THEN 1 ELSE {{ ratio.format("r2", "r1") }} END;
END;
{% endfor -%}
