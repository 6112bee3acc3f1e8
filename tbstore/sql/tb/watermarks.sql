CREATE OR REPLACE VIEW tb.watermarks AS
WITH cutoffs AS MATERIALIZED (SELECT * FROM tb_private.outlier_cutoffs),

first_open_days AS MATERIALIZED (
    SELECT
        source,
        min(day) AS day
    FROM tb_private.open_days
    GROUP BY source
),

limits AS MATERIALIZED (
    SELECT
        t.source,
        t.event_type,
        least(min(c.last_day), min(o.day) - 1, 'infinity') AS max_day
    FROM (SELECT DISTINCT v.source, v.event_type FROM tb.daily_volume AS v) AS t  -- noqa: LT09
    LEFT JOIN cutoffs AS c
        ON t.source = coalesce(c.source, t.source) AND t.event_type = coalesce(c.event_type, t.event_type)
    LEFT JOIN first_open_days AS o ON t.source = o.source
    GROUP BY t.source, t.event_type
),

last_days AS MATERIALIZED (
    SELECT
        v.source,
        v.event_type,
        max(v.day) AS last_event_day,
        max(v.day) FILTER (WHERE v.day <= l.max_day) AS last_complete_day
    FROM tb.daily_volume AS v
    INNER JOIN limits AS l ON v.source = l.source AND v.event_type = l.event_type
    GROUP BY v.source, v.event_type
),

-- Event types that have come in one file share their watermark, so a rare type is complete on days without it.
file_types AS (
    SELECT DISTINCT  -- noqa: AM01
        l.source,
        array_agg(DISTINCT s.event_type) AS event_types
    FROM tb_private.segments AS s
    INNER JOIN tb_private.load_files AS f ON s.load_id = f.load_id AND s.file_number = f.file_number
    INNER JOIN tb_private.loads AS l ON s.load_id = l.load_id
    GROUP BY l.source, f.digest
),

file_days AS (
    SELECT
        t.source,
        unnest(t.event_types) AS event_type,
        max(d.last_complete_day) AS last_complete_day
    FROM file_types AS t
    INNER JOIN last_days AS d ON t.source = d.source AND d.event_type = any(t.event_types)
    GROUP BY t.source, t.event_types
)

SELECT
    s.source,
    d.event_type,
    greatest(
        max(f.last_complete_day), s.declared_complete, s.empty_through,
        -- A table that holds an old log is complete, but must not advance the published day to the present.
        (SELECT max(e.last_complete_day) FROM last_days AS e WHERE e.last_complete_day <= s.read_through)
    ) AS complete_through,
    s.scheduled,
    o.day AS open_day,
    d.last_event_day
FROM tb_private.sources AS s
LEFT JOIN last_days AS d ON s.source = d.source
LEFT JOIN file_days AS f ON d.source = f.source AND d.event_type = f.event_type
LEFT JOIN first_open_days AS o ON s.source = o.source
GROUP BY
    s.source, d.event_type, s.declared_complete, s.empty_through, s.read_through, s.scheduled, o.day, d.last_event_day;

COMMENT ON VIEW tb.watermarks IS 'For each source and event type, the last complete day.';
COMMENT ON COLUMN tb.watermarks.event_type IS 'The event type; null for a source that has no events yet.';
COMMENT ON COLUMN tb.watermarks.complete_through IS 'The last complete day. Outlying dates do not advance it.';
COMMENT ON COLUMN tb.watermarks.scheduled IS 'Whether a refresh waits for this source.';
COMMENT ON COLUMN tb.watermarks.open_day IS
'The source''s first day that was loaded before it ended, and is still open.';
COMMENT ON COLUMN tb.watermarks.last_event_day IS 'The last day with an event, complete or not.';
