-- Supersedes what pg_temp.superseded_events lists: a whole row where event_id is 0, and otherwise one event of a row.
CREATE OR REPLACE PROCEDURE tb_private.supersede_counts(change_id integer, load_id integer)
LANGUAGE plpgsql AS $$
DECLARE
    affected_days date[] := array(SELECT DISTINCT day FROM pg_temp.superseded_events);
    -- Literals, because Citus loses the types of variables in a join to a temporary table.
    row_condition text := format(
        'c.day = ANY(%L::date[]) AND c.removed_in IS NULL '
        'AND (c.segment_id, c.user_key, c.pair_key) = (e.segment_id, e.user_key, e.pair_key)', affected_days
    );
BEGIN
    ANALYZE pg_temp.superseded_events;
    CREATE TEMPORARY TABLE removed_counts (
        segment_id integer, user_key bigint, pair_key integer, day date, events integer
    );
    EXECUTE format($sql$
        WITH removed AS (
            UPDATE tb_private.counts AS c SET removed_in = %s, superseded_by = %s
            FROM (SELECT * FROM pg_temp.superseded_events WHERE event_id = 0) AS e WHERE %s
            RETURNING c.segment_id, c.user_key, c.pair_key, c.day, c.events
        )
        INSERT INTO pg_temp.removed_counts SELECT * FROM removed
    $sql$, change_id, load_id, row_condition);

    -- A row that loses only some of its events is split into a superseded row and a current one.
    IF EXISTS (SELECT 1 FROM pg_temp.superseded_events WHERE event_id <> 0) THEN
        CREATE TEMPORARY TABLE original_counts (LIKE tb_private.counts);
        CREATE TEMPORARY TABLE split_counts (LIKE tb_private.counts);
        EXECUTE format($sql$
            WITH deleted AS (
                DELETE FROM tb_private.counts AS c
                USING (SELECT * FROM pg_temp.superseded_events WHERE event_id <> 0) AS e WHERE %s RETURNING c.*
            )
            INSERT INTO pg_temp.original_counts SELECT * FROM deleted
        $sql$, row_condition);
        INSERT INTO pg_temp.split_counts (
            segment_id, user_key, pair_key, day, restored_in, removed_in, superseded_by, last_event_at, events, value,
            event_ids, event_times, event_values, event_counts, event_attributes, event_arrivals, event_sequence
        )
        SELECT c.segment_id, c.user_key, c.pair_key, c.day, c.restored_in,
            CASE WHEN bool_or(e.event_id <> 0) THEN change_id END, CASE WHEN bool_or(e.event_id <> 0) THEN load_id END,
            max(coalesce(d.event_time, d.sequence_time, c.last_event_at)),
            sum(coalesce(d.events, 1)), sum(coalesce(d.value, 0)),
            array_agg(d.event_id),
            array_agg(d.event_time) FILTER (WHERE c.event_times IS NOT NULL),
            array_agg(coalesce(d.value, 0)),
            array_agg(coalesce(d.events, 1)),
            array_agg(d.attributes) FILTER (WHERE c.event_attributes IS NOT NULL),
            array_agg(d.received_at) FILTER (WHERE c.event_arrivals IS NOT NULL),
            array_agg(d.sequence_time) FILTER (WHERE c.event_sequence IS NOT NULL)
        FROM pg_temp.original_counts AS c
        CROSS JOIN LATERAL unnest(
            c.event_ids, c.event_times, c.event_values, c.event_counts, c.event_attributes, c.event_arrivals,
            c.event_sequence
        ) AS d (event_id, event_time, value, events, attributes, received_at, sequence_time)
        LEFT JOIN pg_temp.superseded_events AS e
            ON (e.segment_id, e.user_key, e.pair_key, e.event_id) = (c.segment_id, c.user_key, c.pair_key, d.event_id)
        GROUP BY c.segment_id, c.user_key, c.pair_key, c.day, c.restored_in, e.event_id IS NULL;
        INSERT INTO tb_private.counts SELECT * FROM pg_temp.split_counts;
        INSERT INTO pg_temp.removed_counts
        SELECT segment_id, user_key, pair_key, day, events FROM pg_temp.split_counts WHERE removed_in IS NOT NULL;
        DROP TABLE pg_temp.original_counts, pg_temp.split_counts;
    END IF;
    CALL tb_private.subtract_activity();
END
$$;
