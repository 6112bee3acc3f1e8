-- PL/pgSQL, so that Citus evaluates it on the coordinator, where the load ledger is.
CREATE OR REPLACE FUNCTION tb.watermark(event_types text[] DEFAULT null)
RETURNS date LANGUAGE plpgsql STABLE SET jit = off AS $$
BEGIN
    RETURN (
        WITH watermarks AS MATERIALIZED (SELECT * FROM tb.watermarks),
        -- An event type that no source has could come from any of them.
        requested AS (
            SELECT DISTINCT w.event_type
            FROM unnest(coalesce(event_types, '{null}')) AS r (event_type) LEFT JOIN watermarks AS w USING (event_type)
        ),
        by_source AS (
            SELECT r.event_type, w.scheduled, min(w.open_day) AS open_day, max(w.complete_through) AS day
            FROM requested AS r JOIN watermarks AS w ON (r.event_type = w.event_type) IS NOT false
            GROUP BY r.event_type, w.source, w.scheduled
        ),
        by_type AS (
            SELECT least(
                coalesce(max(day), '-infinity'),
                min(coalesce(day, '-infinity')) FILTER (WHERE scheduled),
                -- An unscheduled source has ended once other sources are complete for a week after its open day.
                min(open_day - 1) FILTER (WHERE scheduled OR open_day + 7 > (SELECT max(day) FROM by_source))
            ) AS day
            FROM by_source GROUP BY event_type
        )
        SELECT nullif(min(day), '-infinity') FROM by_type
    );
END
$$;

COMMENT ON FUNCTION tb.watermark IS
'The last day that is complete for all of event_types, or for the store. '
'An open day or the slowest scheduled source holds it back. It is null while there is no such day.';
