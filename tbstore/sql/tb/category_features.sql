CREATE OR REPLACE VIEW tb.category_features AS
SELECT f.*
FROM (SELECT max(p.as_of) AS day FROM tb_private.published AS p) AS published
CROSS JOIN LATERAL {{ tb.category_features_at("published.day") }} AS f;

COMMENT ON VIEW tb.category_features IS
'The nine features of each user, event type and category at the published day, from the data as now known.';
COMMENT ON COLUMN tb.category_features.category IS 'The category, as a path such as Home > Lighting.';
