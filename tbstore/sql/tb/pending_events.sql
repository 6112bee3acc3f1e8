CREATE OR REPLACE VIEW tb.pending_events AS
SELECT
    user_id,
    event_type,
    item,
    day,
    event_time,
    events,
    value,
    attributes,
    event_id AS event_key,
    received_at,
    is_duplicate,
    user_key
FROM tb_private.pushed_events;

COMMENT ON VIEW tb.pending_events IS 'The pushed events that no refresh has loaded yet.';
COMMENT ON COLUMN tb.pending_events.event_time IS 'The time of the event.';
COMMENT ON COLUMN tb.pending_events.attributes IS 'Its properties and measures; null if it has none.';
COMMENT ON COLUMN tb.pending_events.event_key IS 'A 64-bit hash of its event id.';
COMMENT ON COLUMN tb.pending_events.received_at IS 'When it was pushed.';
COMMENT ON COLUMN tb.pending_events.is_duplicate IS
'Whether a later load has its event id. It is kept current only while a real-time view exists.';
