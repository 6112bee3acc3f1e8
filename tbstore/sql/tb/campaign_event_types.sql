CREATE OR REPLACE VIEW tb.campaign_event_types AS
SELECT
    campaign,
    event_type
FROM tb_private.campaign_event_types;

COMMENT ON VIEW tb.campaign_event_types IS 'The event types that tb.campaign_event_inputs has for each campaign.';
COMMENT ON COLUMN tb.campaign_event_types.campaign IS 'The campaign''s name.';
