-- The day comes from a join: a subquery as the argument would stop the function being inlined.
-- max() tells the planner that there is one row.
CREATE OR REPLACE VIEW tb.features AS
SELECT f.*
FROM (SELECT max(p.as_of) AS day FROM tb_private.published AS p) AS published
CROSS JOIN LATERAL {{ tb.features_at("published.day") }} AS f;

COMMENT ON VIEW tb.features IS
'The nine features of each user and pair at the published day, from the data as now known.';
