CREATE OR REPLACE VIEW tb.keyword_profiles AS
SELECT
    p.user_id,
    k.rank::integer AS rank,
    k.keyword,
    k.gain,
    p.as_of
FROM tb.packed_keyword_profiles AS p
CROSS JOIN LATERAL unnest(p.keyword, p.gain) WITH ORDINALITY AS k (keyword, gain, rank);

COMMENT ON VIEW tb.keyword_profiles IS 'The keywords that the last `tbstore keywords build` chose for each user.';
COMMENT ON COLUMN tb.keyword_profiles.rank IS 'The order of choice, from 1.';
COMMENT ON COLUMN tb.keyword_profiles.keyword IS 'The keyword.';
COMMENT ON COLUMN tb.keyword_profiles.gain IS
'What it adds to the keywords before it: the probability of a click in the model''s horizon, times the increment.';
