-- The query of tb.item_stats. As a separate view, it also keeps a retired version of that one current.
CREATE OR REPLACE VIEW tb_private.item_totals AS
WITH sums AS (
    SELECT
        f.pair_key,
        count(*)::integer AS reach,
        sum(f.frequency)::integer AS n,
        sum(f.frequency + f.abs_long)::integer AS n1,
        sum(f.frequency + f.abs_long - f.abs_short)::integer AS n2,
        sum(f.intensity) AS intensity,
        min(f.recency) AS recency
    FROM (
        SELECT
            unnest(u.pair_key) AS pair_key,
            unnest(u.frequency) AS frequency,
            unnest(u.intensity) AS intensity,
            unnest(u.recency) AS recency,
            unnest(u.abs_long) AS abs_long,
            unnest(u.abs_short) AS abs_short
        FROM tb_private.published_users AS u
    ) AS f
    GROUP BY f.pair_key
)

SELECT
    p.event_type,
    p.item,
    published.as_of,
    sums.reach,
    sums.n AS frequency,
    sums.intensity,
    sums.recency,
    change.*
FROM sums
-- The planner expects 200 sums, and would look each one up. A full join is never a nested loop.
FULL JOIN tb_private.pairs AS p ON sums.pair_key = p.pair_key
CROSS JOIN tb_private.published
CROSS JOIN (
    SELECT least(min(d.day), (SELECT s.kept_from FROM tb_private.settings AS s)) AS first_day
    FROM tb_private.segments AS d
    WHERE d.events > 0
) AS store
CROSS JOIN
    LATERAL tb_private.compute_rates(
        sums.n, sums.n1, sums.n2, published.as_of - store.first_day, tb_private.period_days(), tb_private.history_days()
    ) AS rate
CROSS JOIN LATERAL tb_private.compute_interest_change(sums.n, sums.n1, sums.n2, rate.r1, rate.r2, rate.rh) AS change
WHERE num_nulls(sums.pair_key, p.pair_key) = 0
-- A concurrent refresh sorts whole rows by their bytes, twice. That is quick only if they are in order already.
ORDER BY p.event_type COLLATE "C", p.item COLLATE "C";
