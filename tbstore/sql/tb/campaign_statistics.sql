CREATE OR REPLACE VIEW tb.campaign_statistics AS
SELECT
    campaign,
    first_day,
    last_day,
    known_from,
    item_statistics,
    pair_keys,
    loosely_related_weights,
    closely_related_weights,
    predictive_weights
FROM tb_private.campaign_statistics;

COMMENT ON VIEW tb.campaign_statistics IS 'The model inputs of each campaign that are equal for all users.';
COMMENT ON COLUMN tb.campaign_statistics.campaign IS 'The campaign''s name.';
COMMENT ON COLUMN tb.campaign_statistics.first_day IS 'The day as of which they were fitted.';
COMMENT ON COLUMN tb.campaign_statistics.last_day IS 'The last day that uses them.';
COMMENT ON COLUMN tb.campaign_statistics.known_from IS 'When the data that they were fitted to had been loaded.';
COMMENT ON COLUMN tb.campaign_statistics.item_statistics IS
'The columns of tb.campaign_inputs from popularity_half_life_3d to item_count.';
COMMENT ON COLUMN tb.campaign_statistics.pair_keys IS 'The related pairs, which the three arrays of weights follow.';
COMMENT ON COLUMN tb.campaign_statistics.loosely_related_weights IS 'Each pair''s weight as a loosely related item.';
COMMENT ON COLUMN tb.campaign_statistics.closely_related_weights IS 'Its weight as a closely related item.';
COMMENT ON COLUMN tb.campaign_statistics.predictive_weights IS 'Its weight as a predictive item.';
