-- The query of tb.keyword_stats. As a separate view, it also keeps a retired version of that one current.
CREATE OR REPLACE VIEW tb_private.keyword_totals AS
SELECT
    published.day AS as_of,
    k.*
FROM tb_private.get_published_day() AS published (day)
CROSS JOIN LATERAL tb.keyword_stats_at(published.day) AS k
ORDER BY k.keyword COLLATE "C";  -- As in tb_private.item_totals.
