-- A slot commits together with the scope and the statistics that tb.campaign_inputs needs for its model.
CREATE OR REPLACE VIEW tb.published_models AS
SELECT
    slots.campaign,
    m.version AS model_version,
    m.trained_at,
    slots.as_of,
    CASE
        WHEN m.settings ? 'declared_features'
            THEN EXISTS (SELECT FROM tb_private.outdated_model_inputs AS o WHERE o.campaign = slots.campaign)
        ELSE false
    END AS is_outdated
FROM tb_private.score_slots AS slots
INNER JOIN tb_private.models AS m ON slots.model_id = m.model_id
INNER JOIN tb_private.campaign_scopes AS scopes ON slots.campaign = scopes.campaign;

COMMENT ON VIEW tb.published_models IS 'The model that gave each campaign''s tb.scores, and that scores on request.';
COMMENT ON COLUMN tb.published_models.campaign IS 'The campaign''s name.';
COMMENT ON COLUMN tb.published_models.model_version IS 'Its version in tb.models.';
COMMENT ON COLUMN tb.published_models.trained_at IS 'When it was stored.';
COMMENT ON COLUMN tb.published_models.is_outdated IS 'Whether it reads a feature that has been changed or dropped.';
