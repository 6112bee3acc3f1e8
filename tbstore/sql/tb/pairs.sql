CREATE OR REPLACE VIEW tb.pairs AS
SELECT
    event_type,
    item,
    pair_key
FROM tb_private.pairs;

COMMENT ON VIEW tb.pairs IS 'Every (event type, item) pair that has been loaded.';
