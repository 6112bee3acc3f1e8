CREATE OR REPLACE VIEW tb.daily_volume AS
SELECT
    l.source,
    d.day,
    d.event_type,
    sum(d.events)::bigint AS events
FROM tb_private.segments AS d
INNER JOIN tb_private.loads AS l ON d.load_id = l.load_id
WHERE d.events > 0
GROUP BY l.source, d.day, d.event_type;

COMMENT ON VIEW tb.daily_volume IS 'How many events each source has for each day and event type. It reads no counts.';
