-- Moves the pushed events of days that have ended into one load of the source 'push'.
CREATE OR REPLACE PROCEDURE tb_private.load_pushed_events(
    INOUT loaded_events bigint DEFAULT 0, INOUT duplicate_events bigint DEFAULT 0
)
LANGUAGE plpgsql SET jit = off SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    today date := tb_private.get_today();
    first_kept date;
    change_id integer;
    new_load_id integer;
    new_segments integer[];
    checked_change integer;
    unchecked_segments integer[];
    unchecked_days date[];
BEGIN
    CALL tb_private.acquire_write_lock();
    first_kept := (SELECT kept_from FROM tb_private.settings);
    DELETE FROM tb_private.pushed_events WHERE day < first_kept;
    IF NOT EXISTS (SELECT 1 FROM tb_private.pushed_events WHERE day < today) THEN
        RETURN;
    END IF;
    -- Citus can join tables later in a transaction only if each shard was written over one connection.
    SET LOCAL citus.multi_shard_modify_mode = sequential;
    change_id := tb_private.begin_change();
    CREATE TEMPORARY TABLE pushed (LIKE tb_private.pushed_events);
    WITH deleted AS (DELETE FROM tb_private.pushed_events WHERE day < today RETURNING *)
    INSERT INTO pg_temp.pushed SELECT * FROM deleted;
    ANALYZE pg_temp.pushed;

    -- A push checks its ids against the counts, but not against those that were written after it.
    checked_change := (SELECT min(checked_change_id) FROM pg_temp.pushed);
    unchecked_segments := array(SELECT segment_id FROM tb_private.segment_origins WHERE added_in > checked_change);
    SELECT array_agg(segment_id), array_agg(DISTINCT day) INTO unchecked_segments, unchecked_days
    FROM tb_private.segments WHERE has_event_ids AND (has_restored_rows OR segment_id = ANY(unchecked_segments));
    CREATE TEMPORARY TABLE stored_ids (user_key bigint, pair_key integer, segment_id integer, event_id bigint);
    INSERT INTO pg_temp.stored_ids
    SELECT c.user_key, c.pair_key, c.segment_id, unnest(c.event_ids) FROM tb_private.counts AS c
    WHERE c.day = ANY(unchecked_days) AND c.segment_id = ANY(unchecked_segments) AND c.removed_in IS NULL;
    ANALYZE pg_temp.stored_ids;

    INSERT INTO tb_private.sources VALUES ('push') ON CONFLICT DO NOTHING;
    INSERT INTO tb_private.loads (source, loaded_at, loaded_on, on_overlap)
    VALUES ('push', clock_timestamp(), today, 'add') RETURNING load_id INTO new_load_id;
    INSERT INTO tb_private.load_files VALUES (new_load_id, 0, 'pushed events', '', 0, '{"source": "push"}');
    INSERT INTO tb_private.segments
        (load_id, file_number, event_type, day, events, first_event_at, last_event_at, has_event_ids)
    SELECT new_load_id, 0, event_type, day, 0, min(event_time), max(event_time), true
    FROM pg_temp.pushed GROUP BY event_type, day;
    new_segments := array(SELECT segment_id FROM tb_private.segments WHERE load_id = new_load_id);
    CALL tb_private.register_segments(new_load_id, change_id, new_segments);

    -- Not ON CONFLICT, which would use up a key for each pair that exists.
    -- With the EXCEPT in the same statement, Citus would need a privilege on the key's sequence.
    CREATE TEMPORARY TABLE new_pairs (event_type text, item text);
    INSERT INTO pg_temp.new_pairs
    SELECT event_type, item FROM pg_temp.pushed EXCEPT SELECT event_type, item FROM tb_private.pairs;
    INSERT INTO tb_private.pairs (event_type, item) SELECT event_type, item FROM pg_temp.new_pairs;
    CREATE TEMPORARY TABLE pushed_pairs (event_type text, item text, pair_key integer);
    INSERT INTO pg_temp.pushed_pairs SELECT event_type, item, pair_key FROM tb_private.pairs
    WHERE (event_type, item) IN (SELECT event_type, item FROM pg_temp.pushed);
    ANALYZE pg_temp.pushed_pairs;

    -- A duplicate is stored as superseded, so that unloading the load that has its id restores it.
    CREATE TEMPORARY TABLE new_counts (LIKE tb_private.counts);
    INSERT INTO pg_temp.new_counts (
        segment_id, user_key, pair_key, day, superseded_by, removed_in, last_event_at, events, value,
        event_ids, event_times, event_values, event_attributes, event_arrivals
    )
    SELECT s.segment_id, e.user_key, p.pair_key, e.day, holder.load_id,
        CASE WHEN holder.load_id IS NOT NULL THEN change_id END, max(e.event_time), count(*), sum(e.value),
        array_agg(e.event_id), array_agg(e.event_time), array_agg(e.value),
        CASE WHEN count(e.attributes) > 0 THEN array_agg(e.attributes) END, array_agg(e.received_at)
    FROM pg_temp.pushed AS e
    JOIN pg_temp.pushed_pairs AS p USING (event_type, item)
    JOIN tb_private.segments AS s ON (s.load_id, s.event_type, s.day) = (new_load_id, e.event_type, e.day)
    LEFT JOIN pg_temp.stored_ids AS i ON (i.user_key, i.pair_key, i.event_id) = (e.user_key, p.pair_key, e.event_id)
    LEFT JOIN tb_private.segments AS holder ON i.segment_id = holder.segment_id
    GROUP BY s.segment_id, e.user_key, p.pair_key, e.day, holder.load_id;
    SELECT coalesce(sum(events) FILTER (WHERE removed_in IS NULL), 0),
        coalesce(sum(events) FILTER (WHERE removed_in IS NOT NULL), 0)
    INTO loaded_events, duplicate_events FROM pg_temp.new_counts;
    CREATE TEMPORARY TABLE new_user_ids AS SELECT DISTINCT user_key, user_id FROM pg_temp.pushed;
    CALL tb_private.insert_counts();
    INSERT INTO tb_private.event_id_filters
    SELECT user_key, max(day), string_agg(substr(int8send(event_id), 5), '') FROM pg_temp.pushed GROUP BY user_key;

    DROP TABLE pg_temp.pushed, pg_temp.new_pairs, pg_temp.pushed_pairs, pg_temp.stored_ids;
    CALL tb_private.finish_change();
END
$$;
