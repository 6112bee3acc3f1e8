CREATE OR REPLACE VIEW tb.scores AS
SELECT
    u.user_id,
    slots.campaign,
    s.scores[slots.slot] AS score,
    slots.as_of,
    m.version AS model_version,
    s.user_key
FROM tb_private.scores AS s
INNER JOIN tb_private.users AS u ON s.user_key = u.user_key
CROSS JOIN tb_private.score_slots AS slots
INNER JOIN tb_private.models AS m ON slots.model_id = m.model_id;

COMMENT ON VIEW tb.scores IS 'Each known user''s score in each trained campaign.';
COMMENT ON COLUMN tb.scores.campaign IS 'The campaign''s name.';
COMMENT ON COLUMN tb.scores.score IS 'The probability of a conversion in the window that starts on as_of.';
COMMENT ON COLUMN tb.scores.model_version IS 'The version of the campaign''s model that gave it.';
