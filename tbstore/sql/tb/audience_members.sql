CREATE OR REPLACE VIEW tb.audience_members AS
SELECT
    a.audience_id,
    a.campaign,
    a.as_of,
    m.version AS model_version,
    members.rank,
    u.user_id,
    members.score,
    members.expected_value,
    members.holdout
FROM tb_private.audience_members AS members
INNER JOIN tb_private.users AS u ON members.user_key = u.user_key
INNER JOIN tb_private.audiences AS a ON members.audience_id = a.audience_id
INNER JOIN tb_private.models AS m ON a.model_id = m.model_id;

COMMENT ON VIEW tb.audience_members IS 'The users of each saved audience, with its holdout.';
COMMENT ON COLUMN tb.audience_members.audience_id IS 'The id of the audience.';
COMMENT ON COLUMN tb.audience_members.campaign IS 'The campaign''s name.';
COMMENT ON COLUMN tb.audience_members.model_version IS 'The version of the campaign''s model that chose it.';
COMMENT ON COLUMN tb.audience_members.rank IS 'The user''s rank; 1 is the best.';
COMMENT ON COLUMN tb.audience_members.score IS 'The probability of a conversion.';
COMMENT ON COLUMN tb.audience_members.expected_value IS 'The score times the likely value of a conversion.';
COMMENT ON COLUMN tb.audience_members.holdout IS 'True for a user in the control group, who must not be targeted.';
