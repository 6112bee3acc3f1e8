-- From the ledger of loads, so that one keyword's statistics need no scan of all the others.
CREATE OR REPLACE VIEW tb.keyword_traffic AS
SELECT
    d.day,
    coalesce(sum(d.events) FILTER (WHERE d.event_type = s.search_event), 0)::bigint AS searches,
    coalesce(sum(d.events) FILTER (WHERE d.event_type = s.click_event), 0)::bigint AS clicks
FROM tb_private.segments AS d
INNER JOIN tb_private.keyword_settings AS s ON d.event_type IN (s.search_event, s.click_event)
WHERE d.events > 0
GROUP BY d.day;

COMMENT ON VIEW tb.keyword_traffic IS 'The searches and ad clicks that were loaded for each day.';
COMMENT ON COLUMN tb.keyword_traffic.searches IS 'All searches, with a keyword or without.';
COMMENT ON COLUMN tb.keyword_traffic.clicks IS 'All ad clicks, with a keyword or without.';
