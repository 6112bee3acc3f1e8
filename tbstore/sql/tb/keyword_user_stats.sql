CREATE OR REPLACE VIEW tb.keyword_user_stats AS
SELECT
    u.user_id,
    k.as_of,
    k.searches,
    k.impressions,
    k.clicks,
    k.click_rate,
    k.user_key
FROM tb_private.published_keyword_users AS k
INNER JOIN tb_private.users AS u ON k.user_key = u.user_key;

COMMENT ON VIEW tb.keyword_user_stats IS 'Each user''s keyword events in the history window, as of the last refresh.';
COMMENT ON COLUMN tb.keyword_user_stats.searches IS 'The user''s searches.';
COMMENT ON COLUMN tb.keyword_user_stats.impressions IS 'Ads shown to the user.';
COMMENT ON COLUMN tb.keyword_user_stats.clicks IS 'The user''s ad clicks.';
COMMENT ON COLUMN tb.keyword_user_stats.click_rate IS 'Clicks for each search, at most 1.';
