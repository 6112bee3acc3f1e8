CREATE OR REPLACE VIEW tb.count_history AS
SELECT
    u.user_id,
    p.event_type,
    p.item,
    c.day,
    c.events,
    c.value,
    c.last_event_at,
    o.load_id,
    coalesce(restored.committed_at, o.known_from) AS known_from,
    removed.committed_at AS known_until,
    num_nonnulls(c.removed_in) <> 1 AS is_current,  -- tb.loaded_counts says why this is not IS NULL.
    c.user_key,
    c.pair_key,
    c.event_values,
    c.event_counts,
    c.event_attributes,
    c.event_times,
    c.event_sequence,
    c.event_ids AS event_keys,
    CASE WHEN c.restored_in IS null THEN c.event_arrivals END AS event_arrivals
FROM tb_private.counts AS c
LEFT JOIN tb_private.users AS u ON c.user_key = u.user_key
LEFT JOIN tb_private.pairs AS p ON c.pair_key = p.pair_key
LEFT JOIN tb_private.segment_origins AS o ON c.segment_id = o.segment_id
LEFT JOIN tb_private.changes AS restored ON c.restored_in = restored.change_id
LEFT JOIN tb_private.changes AS removed ON c.removed_in = removed.change_id;

COMMENT ON VIEW tb.count_history IS 'tb.loaded_counts with its superseded rows, and when each row was current.';
COMMENT ON COLUMN tb.count_history.last_event_at IS 'The time of the last of these events.';
COMMENT ON COLUMN tb.count_history.known_from IS 'When the row was loaded or restored.';
COMMENT ON COLUMN tb.count_history.known_until IS
'When it was superseded or unloaded. For a duplicate, which never counted, it equals known_from.';
COMMENT ON COLUMN tb.count_history.is_current IS 'Whether the row counts now.';
COMMENT ON COLUMN tb.count_history.event_values IS 'The value of each input row, where stored. See tb.events.';
COMMENT ON COLUMN tb.count_history.event_counts IS 'The event count of each input row; null if all are 1.';
COMMENT ON COLUMN tb.count_history.event_attributes IS 'The properties and measures of each input row.';
COMMENT ON COLUMN tb.count_history.event_times IS 'The time of each input row, if event times are kept.';
COMMENT ON COLUMN tb.count_history.event_sequence IS 'Otherwise those times, if the input rows differ from each other.';
COMMENT ON COLUMN tb.count_history.event_keys IS 'A 64-bit hash of each input row''s event id.';
COMMENT ON COLUMN tb.count_history.event_arrivals IS 'When each was pushed; null for a loaded or restored row.';
