CREATE MATERIALIZED VIEW IF NOT EXISTS tb.keyword_lift AS
SELECT
    published.day AS as_of,
    l.*
FROM tb_private.get_published_day() AS published (day)
CROSS JOIN LATERAL tb.keyword_lift_at(published.day) AS l;

-- Unique, because a concurrent refresh needs that.
CREATE UNIQUE INDEX IF NOT EXISTS keyword_lift_by_hours ON tb.keyword_lift (from_hours);

COMMENT ON MATERIALIZED VIEW tb.keyword_lift IS
'How ad clicks convert, by the time since the user last had the keyword, as of the last refresh.';
COMMENT ON COLUMN tb.keyword_lift.from_hours IS
'The shortest time in this row, which runs to the next row''s. Null for a keyword that was new to the user.';
COMMENT ON COLUMN tb.keyword_lift.clicks IS 'Clicks, counted once for each user, keyword and day.';
COMMENT ON COLUMN tb.keyword_lift.conversions IS 'Those of them that led to a conversion.';
COMMENT ON COLUMN tb.keyword_lift.expected IS 'The conversions to expect at each keyword''s overall rate.';
COMMENT ON COLUMN tb.keyword_lift.lift IS 'Conversions over expected ones, smoothed, less 1: 0.2 is 20% more.';
