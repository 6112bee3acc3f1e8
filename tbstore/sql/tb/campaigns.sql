CREATE OR REPLACE VIEW tb.campaigns AS
SELECT
    c.name AS campaign,
    c.event_type,
    c.items,
    c.category,
    c.window_days,
    c.exposure_type,
    c.exposure_items,
    m.version AS model_version,
    m.settings ->> 'recipe' AS recipe,
    (m.figures ->> 'auc')::float8 AS auc
FROM tb_private.campaigns AS c
LEFT JOIN tb_private.models AS m ON c.model_id = m.model_id;

COMMENT ON VIEW tb.campaigns IS 'Each campaign, and the model that it uses.';
COMMENT ON COLUMN tb.campaigns.campaign IS 'The campaign''s name.';
COMMENT ON COLUMN tb.campaigns.items IS 'The items that convert. With none, and no category, any item does.';
COMMENT ON COLUMN tb.campaigns.category IS 'The category whose items convert.';
COMMENT ON COLUMN tb.campaigns.window_days IS 'How many days ahead a conversion is predicted.';
COMMENT ON COLUMN tb.campaigns.exposure_type IS 'The event that shows a user the campaign, if any.';
COMMENT ON COLUMN tb.campaigns.exposure_items IS 'The items of that event. With none, any item counts.';
COMMENT ON COLUMN tb.campaigns.model_version IS 'The version of its model; null until it is trained.';
COMMENT ON COLUMN tb.campaigns.recipe IS 'How that model was made.';
COMMENT ON COLUMN tb.campaigns.auc IS 'Its AUC on the test examples.';
