-- The rates of docs/features.md, of active days or of amounts. r2 is null if the history has no second period.
-- Call it as LEFT JOIN LATERAL ... ON true: Postgres then computes each column once, and not at each use.
{% for type in ["integer", "float8"] %}
CREATE OR REPLACE FUNCTION tb_private.compute_rates(
    n {{ type }}, n1 {{ type }}, n2 {{ type }}, days_seen integer, period_days integer, history_days integer
)
RETURNS TABLE (r1 float8, r2 float8, rh float8) LANGUAGE sql IMMUTABLE PARALLEL SAFE
BEGIN ATOMIC
    SELECT
        (n1 + 0.01::float8) / nullif(int4smaller(period, days_seen), 0),
        CASE WHEN days_seen > period THEN (n2 + 0.01::float8) / int4smaller(period, days_seen - period) END,
        n::float8 / nullif(int4smaller(history_days, days_seen), 0) + 0.01::float8 / period
    -- greatest() leaves a period of 0 for tb_private.check_parameters to report.
    FROM (SELECT greatest(period_days, 1) AS period) AS span;
END;
{% endfor -%}
