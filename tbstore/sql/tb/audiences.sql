CREATE OR REPLACE VIEW tb.audiences AS
SELECT
    a.audience_id,
    a.campaign,
    a.as_of,
    m.version AS model_version,
    a.created_at,
    coalesce(totals.users, 0) AS users,
    coalesce(totals.holdout_users, 0) AS holdout_users,
    coalesce(totals.expected_conversions, 0) AS expected_conversions,
    coalesce(totals.expected_value, 0) AS expected_value,
    a.options
FROM tb_private.audiences AS a
INNER JOIN tb_private.models AS m ON a.model_id = m.model_id
LEFT JOIN (
    SELECT
        u.audience_id,
        count(*) FILTER (WHERE NOT u.holdout) AS users,
        count(*) FILTER (WHERE u.holdout) AS holdout_users,
        sum(u.score) FILTER (WHERE NOT u.holdout) AS expected_conversions,
        sum(u.expected_value) FILTER (WHERE NOT u.holdout) AS expected_value
    FROM tb_private.audience_members AS u
    GROUP BY u.audience_id
) AS totals ON a.audience_id = totals.audience_id;

COMMENT ON VIEW tb.audiences IS 'Each saved audience.';
COMMENT ON COLUMN tb.audiences.audience_id IS 'The id of the audience.';
COMMENT ON COLUMN tb.audiences.campaign IS 'The campaign''s name.';
COMMENT ON COLUMN tb.audiences.model_version IS 'The version of the campaign''s model that chose it.';
COMMENT ON COLUMN tb.audiences.created_at IS 'When it was saved.';
COMMENT ON COLUMN tb.audiences.users IS 'Its size, without the holdout.';
COMMENT ON COLUMN tb.audiences.holdout_users IS 'The size of its holdout.';
COMMENT ON COLUMN tb.audiences.expected_conversions IS 'The sum of its users'' scores.';
COMMENT ON COLUMN tb.audiences.expected_value IS 'The sum of its users'' expected values.';
COMMENT ON COLUMN tb.audiences.options IS 'How it was chosen.';
