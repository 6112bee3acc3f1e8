-- The last day before a few events with outlying dates, for each source and event type, where null stands for all.
-- Later days do not advance a watermark.
CREATE OR REPLACE VIEW tb_private.outlier_cutoffs AS
WITH volumes AS (
    SELECT
        v.source,
        v.event_type,
        v.day,
        sum(v.events)::float8 AS events,
        lead(v.day) OVER (PARTITION BY v.source, v.event_type ORDER BY v.day) - v.day AS gap_days
    FROM tb.daily_volume AS v
    GROUP BY GROUPING SETS ((v.day), (v.source, v.day), (v.event_type, v.day), (v.source, v.event_type, v.day))
),

tails AS (
    SELECT
        source,
        event_type,
        day,
        gap_days,
        sum(events) OVER series AS total_events,
        sum(events) OVER descending - events AS later_events,
        count(*) FILTER (WHERE gap_days = 1) OVER descending AS later_consecutive_days,
        sum(events) OVER (series ORDER BY day RANGE INTERVAL '27 days' PRECEDING)
        / least(28, day - min(day) OVER series + 1) AS daily_rate
    FROM volumes
    WINDOW series AS (PARTITION BY source, event_type), descending AS (series ORDER BY day DESC)
)

SELECT
    source,
    event_type,
    min(day) AS last_day
FROM tails
WHERE
    gap_days > 1 AND later_consecutive_days < 7 AND later_events <= 0.1 * total_events
    -- Far fewer events than the gap would hold. Half of a usual day confirms a date, and more after a long gap.
    AND later_events <= 0.1 * daily_rate * gap_days
    AND later_events <= greatest(CASE WHEN gap_days > 28 THEN 0.75 ELSE 0.5 END * daily_rate, 10)
GROUP BY source, event_type;
