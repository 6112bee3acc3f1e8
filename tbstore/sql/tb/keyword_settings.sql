CREATE OR REPLACE VIEW tb.keyword_settings AS
SELECT
    search_event,
    click_event,
    impression_event,
    conversion_event,
    changed_at
FROM tb_private.keyword_settings;

COMMENT ON VIEW tb.keyword_settings IS 'The event types whose items are keywords. No row until they are named.';
COMMENT ON COLUMN tb.keyword_settings.search_event IS 'The event type of a search.';
COMMENT ON COLUMN tb.keyword_settings.click_event IS 'The event type of an ad click.';
COMMENT ON COLUMN tb.keyword_settings.impression_event IS 'The event type of an ad impression, if there is one.';
COMMENT ON COLUMN tb.keyword_settings.conversion_event IS 'The event type of a conversion, if there is one.';
COMMENT ON COLUMN tb.keyword_settings.changed_at IS 'When these, the vocabulary, the graph or the ads last changed.';
