-- Grouping costs far more than reading, so only days that several files share are grouped.
-- With user_key in both halves, Citus runs the union, and any filter on it, on the workers.
CREATE OR REPLACE VIEW tb.daily_counts AS
WITH shared AS NOT MATERIALIZED (
    SELECT d.day FROM tb_private.segments AS d
    WHERE d.events > 0
    GROUP BY d.day, d.event_type
    HAVING count(*) > 1 OR bool_or(d.has_restored_rows)
)

SELECT
    user_id,
    event_type,
    item,
    day,
    events,
    value
FROM (
    SELECT
        c.user_key,
        c.user_id,
        c.event_type,
        c.item,
        c.day,
        c.events::bigint AS events,
        c.value
    FROM tb.loaded_counts AS c
    WHERE c.day NOT IN (SELECT shared.day FROM shared)
    UNION ALL
    SELECT
        c.user_key,
        c.user_id,
        c.event_type,
        c.item,
        c.day,
        sum(c.events) AS events,
        sum(c.value) AS value
    FROM tb.loaded_counts AS c
    WHERE EXISTS (SELECT 1 FROM shared) AND c.day IN (SELECT shared.day FROM shared)
    GROUP BY c.user_key, c.user_id, c.event_type, c.item, c.day
) AS counts;

COMMENT ON VIEW tb.daily_counts IS 'One row for each user, event type, item and day, summed over all sources.';
