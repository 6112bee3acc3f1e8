CREATE OR REPLACE VIEW tb.recent_events AS
SELECT
    user_id,
    event_type,
    item,
    event_time,
    events,
    value,
    attributes,
    received_at
FROM tb.events
WHERE event_time IS NOT null
UNION ALL
SELECT
    user_id,
    event_type,
    item,
    event_time,
    events,
    value,
    coalesce(attributes, '{}'),
    received_at
FROM tb.pending_events
WHERE NOT is_duplicate;

COMMENT ON VIEW tb.recent_events IS
'The events whose times are kept: pushed ones at once, and those loaded with --keep-events. Retention prunes them.';
COMMENT ON COLUMN tb.recent_events.event_time IS 'The time of the event.';
COMMENT ON COLUMN tb.recent_events.attributes IS 'Its properties as JSON strings, and its measures as JSON numbers.';
COMMENT ON COLUMN tb.recent_events.received_at IS 'When it was pushed; null for a loaded event.';
