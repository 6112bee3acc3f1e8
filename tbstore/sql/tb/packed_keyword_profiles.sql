CREATE OR REPLACE VIEW tb.packed_keyword_profiles AS
SELECT
    u.user_id,
    p.as_of,
    p.keywords AS keyword,
    p.gains AS gain,
    p.user_key
FROM tb_private.keyword_profiles AS p
INNER JOIN tb_private.users AS u ON p.user_key = u.user_key;

COMMENT ON VIEW tb.packed_keyword_profiles IS 'tb.keyword_profiles with one row for each user, as Feast serves it.';
COMMENT ON COLUMN tb.packed_keyword_profiles.keyword IS 'The keywords, in order of rank.';
COMMENT ON COLUMN tb.packed_keyword_profiles.gain IS 'The gain of each.';
