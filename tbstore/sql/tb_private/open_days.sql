-- Days that were loaded before they ended. Such a day stays open until a load on a later day has events on or
-- after it and, unless that load used --add, also on or before it.
CREATE OR REPLACE VIEW tb_private.open_days AS
WITH load_days AS MATERIALIZED (
    SELECT DISTINCT
        f.load_id,
        s.day
    FROM tb_private.file_segments AS f
    INNER JOIN tb_private.segments AS s ON f.segment_id = s.segment_id
    -- Only loads since the first that had an open day can close one.
    WHERE f.load_id >= (
        SELECT min(l.load_id) FROM tb_private.loads AS l
        INNER JOIN tb_private.segments AS owned ON l.load_id = owned.load_id AND l.loaded_on <= owned.day
    )
),

spans AS (
    SELECT
        l.source,
        CASE WHEN l.on_overlap <> 'add' THEN min(d.day) END AS first_day,
        least(max(d.day) + 1, l.loaded_on) AS end_day
    FROM tb_private.loads AS l
    INNER JOIN load_days AS d ON l.load_id = d.load_id
    GROUP BY l.load_id, l.source, l.on_overlap, l.loaded_on
),

-- One set of days for each source, so that no load is compared with every other.
closed AS MATERIALIZED (
    SELECT
        source,
        range_agg(daterange(first_day, end_day)) AS days
    FROM spans
    WHERE first_day IS null OR first_day < end_day
    GROUP BY source
)

SELECT DISTINCT
    early.source,
    d.day
FROM load_days AS d
INNER JOIN tb_private.loads AS early ON d.load_id = early.load_id
INNER JOIN tb_private.sources AS s ON early.source = s.source
WHERE
    d.day >= early.loaded_on
    AND d.day > greatest(s.declared_complete, s.read_through, s.empty_through, '-infinity')
    AND (SELECT c.days @> d.day FROM closed AS c WHERE c.source = early.source) IS NOT true;
