CREATE OR REPLACE VIEW tb.events AS
SELECT
    u.user_id,
    p.event_type,
    p.item,
    c.day,
    e.event_time,
    coalesce(e.events, 1) AS events,
    coalesce(e.value, 0) AS value,
    coalesce(e.attributes, '{}') AS attributes,
    e.event_key,
    e.received_at,
    o.load_id,
    c.user_key
FROM tb_private.counts AS c
LEFT JOIN tb_private.users AS u ON c.user_key = u.user_key
LEFT JOIN tb_private.pairs AS p ON c.pair_key = p.pair_key
LEFT JOIN tb_private.segment_origins AS o ON c.segment_id = o.segment_id
CROSS JOIN
    LATERAL unnest(c.event_ids, c.event_times, c.event_values, c.event_counts, c.event_attributes, c.event_arrivals)
        AS e (event_key, event_time, value, events, attributes, received_at)
-- A load without details stores the values of only those rows that differ, which would be an arbitrary subset here.
WHERE num_nonnulls(c.removed_in) <> 1 AND num_nonnulls(c.sequence_checksum) <> 1;

COMMENT ON VIEW tb.events IS
'Each row of the loads that have event ids, properties, measures or kept times, and each pushed event once loaded.';
COMMENT ON COLUMN tb.events.event_time IS
'The time of the event; null unless it was pushed or loaded with --keep-events.';
COMMENT ON COLUMN tb.events.attributes IS 'Its properties as JSON strings, and its measures as JSON numbers.';
COMMENT ON COLUMN tb.events.event_key IS 'A 64-bit hash of its event id.';
COMMENT ON COLUMN tb.events.received_at IS 'When it was pushed; null for a loaded event.';
