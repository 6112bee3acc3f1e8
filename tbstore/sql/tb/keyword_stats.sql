CREATE MATERIALIZED VIEW IF NOT EXISTS tb.keyword_stats AS
SELECT
    keyword,
    as_of,
    users,
    searches,
    impressions,
    clicks,
    search_chance,
    click_chance,
    repeat_chance,
    trend
FROM tb_private.keyword_totals;

-- Unique, because a concurrent refresh needs that.
CREATE UNIQUE INDEX IF NOT EXISTS keyword_stats_by_keyword ON tb.keyword_stats (keyword);

COMMENT ON MATERIALIZED VIEW tb.keyword_stats IS
'Each keyword''s counts and smoothed rates over all users in the history window, as of the last refresh.';
COMMENT ON COLUMN tb.keyword_stats.keyword IS 'The keyword.';
COMMENT ON COLUMN tb.keyword_stats.users IS 'Users with a search, an impression or a click for it.';
COMMENT ON COLUMN tb.keyword_stats.searches IS 'Searches for it.';
COMMENT ON COLUMN tb.keyword_stats.impressions IS 'Ads shown for it.';
COMMENT ON COLUMN tb.keyword_stats.clicks IS 'Clicks on those ads.';
COMMENT ON COLUMN tb.keyword_stats.search_chance IS 'The probability that a search is for this keyword.';
COMMENT ON COLUMN tb.keyword_stats.click_chance IS 'The probability that a search for it leads to an ad click.';
COMMENT ON COLUMN tb.keyword_stats.repeat_chance IS 'The probability that one of its users has it on several days.';
COMMENT ON COLUMN tb.keyword_stats.trend IS 'The probability that one of its users had it in the last 7 days.';
