CREATE OR REPLACE VIEW tb.keyword_counts AS
SELECT c.* FROM {{ tb_private.read_keyword_counts("null") }} AS c;

COMMENT ON VIEW tb.keyword_counts IS 'The keyword events of tb.loaded_counts. Sum the rows of a user, keyword and day.';
COMMENT ON COLUMN tb.keyword_counts.keyword IS 'The keyword.';
COMMENT ON COLUMN tb.keyword_counts.searches IS 'Searches for it.';
COMMENT ON COLUMN tb.keyword_counts.impressions IS 'Ads shown for it.';
COMMENT ON COLUMN tb.keyword_counts.clicks IS 'Clicks on those ads.';
COMMENT ON COLUMN tb.keyword_counts.last_event_at IS 'The time of the last of these events.';
