-- A run holds an advisory lock until it ends, so one that has no end time and no lock was killed.
CREATE OR REPLACE VIEW tb.runs AS
SELECT
    r.run_id,
    r.started_at,
    r.finished_at,
    CASE
        WHEN r.finished_at IS NOT null AND cardinality(r.errors) = 0 THEN 'succeeded'
        WHEN r.finished_at IS NOT null THEN 'failed'
        WHEN
            r.run_id = max(r.run_id) OVER ()
            AND EXISTS (
                SELECT 1 FROM pg_locks AS l
                INNER JOIN pg_database AS d ON l.database = d.oid
                WHERE
                    l.locktype = 'advisory' AND l.objid = tb_private.get_run_lock_key()::oid
                    AND d.datname = current_database()
            )
            THEN 'running'
        ELSE 'interrupted'
    END AS outcome,
    r.published_day,
    r.events,
    r.steps,
    r.errors
FROM tb_private.runs AS r;

COMMENT ON VIEW tb.runs IS 'Each `tbstore run`: what it did, and what went wrong.';
COMMENT ON COLUMN tb.runs.run_id IS 'The id of the run.';
COMMENT ON COLUMN tb.runs.started_at IS 'When it began.';
COMMENT ON COLUMN tb.runs.finished_at IS 'When it ended; null while it runs, and if it was killed.';
COMMENT ON COLUMN tb.runs.outcome IS 'running, succeeded, failed or interrupted.';
COMMENT ON COLUMN tb.runs.published_day IS 'The published day when it ended.';
COMMENT ON COLUMN tb.runs.events IS 'The number of events that it loaded.';
COMMENT ON COLUMN tb.runs.steps IS 'What it did, in order.';
COMMENT ON COLUMN tb.runs.errors IS 'The message of each step that failed.';
