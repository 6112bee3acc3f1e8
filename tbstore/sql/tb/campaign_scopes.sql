CREATE OR REPLACE VIEW tb.campaign_scopes AS
SELECT
    campaign,
    conversion_type,
    items,
    category,
    parent_category,
    is_exposed
FROM tb_private.campaign_scopes;

COMMENT ON VIEW tb.campaign_scopes IS 'The events that the inputs of each scored campaign summarize.';
COMMENT ON COLUMN tb.campaign_scopes.campaign IS 'The campaign''s name.';
COMMENT ON COLUMN tb.campaign_scopes.conversion_type IS 'The event type that converts.';
COMMENT ON COLUMN tb.campaign_scopes.items IS 'The items that convert; empty for a category, or for any item.';
COMMENT ON COLUMN tb.campaign_scopes.category IS 'The category that converts.';
COMMENT ON COLUMN tb.campaign_scopes.parent_category IS 'The category of the inputs named campaign_category_*.';
COMMENT ON COLUMN tb.campaign_scopes.is_exposed IS 'Whether the campaign has an exposure event.';
