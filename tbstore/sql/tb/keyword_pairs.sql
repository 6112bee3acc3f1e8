-- Subqueries, not a join: the planner then sees a plain filter on the pairs.
CREATE OR REPLACE VIEW tb.keyword_pairs AS
SELECT p.*
FROM (
    SELECT
        pair_key,
        item AS keyword,
        (event_type = (SELECT s.search_event FROM tb_private.keyword_settings AS s)) IS true AS is_search,
        (event_type = (SELECT s.impression_event FROM tb_private.keyword_settings AS s)) IS true AS is_impression,
        (event_type = (SELECT s.click_event FROM tb_private.keyword_settings AS s)) IS true AS is_click
    FROM tb_private.pairs
    WHERE item <> '(none)' AND event_type = any((
        SELECT ARRAY[s.search_event, s.impression_event, s.click_event] FROM tb_private.keyword_settings AS s
    )::text[])
) AS p;

COMMENT ON VIEW tb.keyword_pairs IS 'The (event type, item) pairs that are keyword events. One can be of two kinds.';
COMMENT ON COLUMN tb.keyword_pairs.keyword IS 'The item.';
COMMENT ON COLUMN tb.keyword_pairs.is_search IS 'Whether its events are searches.';
COMMENT ON COLUMN tb.keyword_pairs.is_impression IS 'Whether they are ad impressions.';
COMMENT ON COLUMN tb.keyword_pairs.is_click IS 'Whether they are ad clicks.';
