CREATE OR REPLACE VIEW tb.user_keywords AS
SELECT
    u.user_id,
    k.keyword,
    k.as_of,
    k.recency,
    k.searches,
    k.impressions,
    k.clicks,
    k.user_key
FROM tb_private.published_user_keywords AS k
INNER JOIN tb_private.users AS u ON k.user_key = u.user_key;

COMMENT ON VIEW tb.user_keywords IS 'Each user''s events for each keyword in growing windows, as of the last refresh.';
COMMENT ON COLUMN tb.user_keywords.keyword IS 'The keyword.';
COMMENT ON COLUMN tb.user_keywords.searches IS 'Searches in the last 1, 2, 4, 8, 16, 32 and 64 days.';
COMMENT ON COLUMN tb.user_keywords.impressions IS 'Ad impressions in the same windows.';
COMMENT ON COLUMN tb.user_keywords.clicks IS 'Ad clicks in the same windows.';
