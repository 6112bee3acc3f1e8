CREATE OR REPLACE VIEW tb.loads AS
SELECT
    l.load_id,
    l.source,
    l.loaded_at,
    (SELECT count(*) FROM tb_private.load_files AS f WHERE f.load_id = l.load_id) AS files,
    totals.first_day,
    totals.last_day,
    coalesce(totals.events, 0)::bigint AS events,
    l.load_id <= (SELECT p.last_load_id FROM tb_private.published AS p) AS refreshed,
    (SELECT f.options FROM tb_private.load_files AS f WHERE f.load_id = l.load_id AND f.file_number = 0) AS options
FROM tb_private.loads AS l
CROSS JOIN LATERAL (
    SELECT
        min(d.day) AS first_day,
        max(d.day) AS last_day,
        sum(d.events) AS events
    FROM tb_private.segments AS d
    WHERE d.load_id = l.load_id AND d.events > 0
) AS totals;

COMMENT ON VIEW tb.loads IS 'Each load, and the totals of its current counts.';
COMMENT ON COLUMN tb.loads.loaded_at IS 'When the load began.';
COMMENT ON COLUMN tb.loads.files IS 'How many files it read.';
COMMENT ON COLUMN tb.loads.first_day IS 'Its first day.';
COMMENT ON COLUMN tb.loads.last_day IS 'Its last day.';
COMMENT ON COLUMN tb.loads.refreshed IS 'False while it waits for a refresh.';
COMMENT ON COLUMN tb.loads.options IS 'The columns and options that it used for its first file.';
