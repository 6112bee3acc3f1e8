CREATE OR REPLACE VIEW tb.keyword_evaluation AS
SELECT
    method,
    learner,
    profile_size,
    cache_size,
    matched_share,
    of_server_side,
    difference,
    margin,
    p_value,
    revenue_gain,
    headline,
    first_day,
    last_day,
    users,
    clicks,
    increment
FROM tb_private.keyword_evaluation
ORDER BY row_index;

COMMENT ON VIEW tb.keyword_evaluation IS 'The results of the last `tbstore keywords evaluate`.';
COMMENT ON COLUMN tb.keyword_evaluation.method IS 'How the profiles were chosen.';
COMMENT ON COLUMN tb.keyword_evaluation.learner IS 'The learner, where the method has one.';
COMMENT ON COLUMN tb.keyword_evaluation.profile_size IS 'Keywords in a profile.';
COMMENT ON COLUMN tb.keyword_evaluation.cache_size IS 'Further keywords in the cookie. Null on the server side.';
COMMENT ON COLUMN tb.keyword_evaluation.matched_share IS 'The share of held-out clicks that the profiles matched.';
COMMENT ON COLUMN tb.keyword_evaluation.of_server_side IS 'That share over the server side''s, at the same size.';
COMMENT ON COLUMN tb.keyword_evaluation.difference IS 'That share less the server side''s.';
COMMENT ON COLUMN tb.keyword_evaluation.margin IS 'Half the width of the 95% interval of the difference.';
COMMENT ON COLUMN tb.keyword_evaluation.p_value IS 'Of a two-sided t-test of the difference, paired by user.';
COMMENT ON COLUMN tb.keyword_evaluation.revenue_gain IS 'The matched share times the increment.';
COMMENT ON COLUMN tb.keyword_evaluation.headline IS 'Whether the row is in the short table that the command prints.';
COMMENT ON COLUMN tb.keyword_evaluation.first_day IS 'The first held-out day.';
COMMENT ON COLUMN tb.keyword_evaluation.last_day IS 'The last held-out day.';
COMMENT ON COLUMN tb.keyword_evaluation.users IS 'The users who were replayed.';
COMMENT ON COLUMN tb.keyword_evaluation.clicks IS 'Their clicks in the held-out days.';
COMMENT ON COLUMN tb.keyword_evaluation.increment IS 'The assumed increment, as a share of the bid.';
