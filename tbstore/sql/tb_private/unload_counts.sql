-- Supersedes a load's counts, and restores the rows that it had superseded or made duplicates of.
-- The caller holds the write lock.
CREATE OR REPLACE PROCEDURE tb_private.unload_counts(
    unloaded_id integer, INOUT removed_events bigint DEFAULT null, INOUT restored_events bigint DEFAULT null
)
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    change_id integer := tb_private.begin_change();
    first_kept date := (SELECT coalesce(kept_from, '-infinity') FROM tb_private.settings);
    owned_segments integer[];
    owned_days date[];
    blocking_load integer;
    transfer record;
BEGIN
    -- Citus can join tables later in a transaction only if each shard was written over one connection.
    SET LOCAL citus.multi_shard_modify_mode = sequential;
    -- A later load that references all of this load's segments of an event type and day confirms its replacements.
    CREATE TEMPORARY TABLE successors AS
    WITH referenced AS (
        SELECT segment_id, event_type, day, count(*) OVER (PARTITION BY event_type, day) AS segment_count
        FROM tb_private.segments
        WHERE segment_id IN (SELECT segment_id FROM tb_private.file_segments WHERE load_id = unloaded_id)
    ), complete AS (
        SELECT r.event_type, r.day, f.load_id FROM referenced AS r JOIN tb_private.file_segments AS f USING (segment_id)
        WHERE f.load_id > unloaded_id
        GROUP BY r.event_type, r.day, f.load_id, r.segment_count HAVING count(DISTINCT segment_id) = r.segment_count
    )
    SELECT s.segment_id, min(complete.load_id) AS load_id
    FROM complete JOIN tb_private.segments AS s USING (event_type, day) GROUP BY s.segment_id;

    -- A segment that another load references stays, and that load becomes its owner.
    CREATE TEMPORARY TABLE transfers AS
    SELECT DISTINCT ON (segment_id) segment_id, f.load_id, f.file_number
    FROM tb_private.segments AS s JOIN tb_private.file_segments AS f USING (segment_id)
    WHERE s.load_id = unloaded_id AND f.load_id <> unloaded_id ORDER BY segment_id, f.load_id, f.file_number;
    UPDATE tb_private.segments AS s SET load_id = t.load_id, file_number = t.file_number
    FROM pg_temp.transfers AS t WHERE s.segment_id = t.segment_id;
    -- A loop, because Citus cannot update a reference table from a temporary one.
    FOR transfer IN SELECT load_id, array_agg(segment_id) AS segment_ids FROM pg_temp.transfers GROUP BY load_id LOOP
        UPDATE tb_private.segment_origins SET load_id = transfer.load_id WHERE segment_id = ANY(transfer.segment_ids);
    END LOOP;
    SELECT coalesce(array_agg(segment_id), '{}'), coalesce(array_agg(DISTINCT day), '{}')
    INTO owned_segments, owned_days FROM tb_private.segments WHERE load_id = unloaded_id;

    EXECUTE format(
        'UPDATE tb_private.counts AS c SET superseded_by = s.load_id FROM pg_temp.successors AS s '
        'WHERE c.superseded_by = %s AND c.segment_id = s.segment_id', unloaded_id
    );
    CREATE TEMPORARY TABLE new_counts (LIKE tb_private.counts);
    INSERT INTO pg_temp.new_counts SELECT * FROM tb_private.counts AS c
    WHERE c.superseded_by = unloaded_id AND c.segment_id <> ALL(owned_segments) AND c.day >= first_kept;
    blocking_load := tb_private.find_restore_conflict(unloaded_id);
    IF blocking_load IS NOT NULL THEN
        RAISE 'load % overlaps the events that unloading load % would restore, so some could count twice',
            blocking_load, unloaded_id USING HINT = format('Nothing was changed. Unload %s first.', blocking_load);
    END IF;

    CREATE TEMPORARY TABLE removed_counts (
        segment_id integer, user_key bigint, pair_key integer, day date, events integer
    );
    INSERT INTO pg_temp.removed_counts
    SELECT c.segment_id, c.user_key, c.pair_key, c.day, c.events FROM tb_private.counts AS c
    WHERE c.day = ANY(owned_days) AND c.segment_id = ANY(owned_segments) AND c.removed_in IS NULL;
    UPDATE tb_private.counts AS c SET removed_in = coalesce(c.removed_in, change_id), superseded_by = NULL
    WHERE c.superseded_by = unloaded_id OR (c.day = ANY(owned_days) AND c.segment_id = ANY(owned_segments));

    -- Copies are restored, so that the superseded rows keep the interval in which they were known.
    UPDATE pg_temp.new_counts SET removed_in = NULL, superseded_by = NULL, restored_in = change_id;
    UPDATE tb_private.segments SET has_restored_rows = true
    WHERE segment_id IN (SELECT segment_id FROM pg_temp.new_counts);
    CREATE TEMPORARY TABLE new_user_ids (user_key bigint, user_id text);
    INSERT INTO pg_temp.new_user_ids SELECT user_key, user_id FROM tb_private.users
    WHERE user_key IN (SELECT user_key FROM pg_temp.new_counts);
    removed_events := (SELECT coalesce(sum(events), 0) FROM pg_temp.removed_counts);
    restored_events := (SELECT coalesce(sum(events), 0) FROM pg_temp.new_counts);
    CALL tb_private.insert_counts();
    CALL tb_private.subtract_activity();

    UPDATE tb_private.load_files SET replaced_by = array_remove(replaced_by, unloaded_id)
    WHERE unloaded_id = ANY(replaced_by);
    DELETE FROM tb_private.loads WHERE load_id = unloaded_id;
    DELETE FROM tb_private.sources
    WHERE NOT scheduled AND source <> 'push' AND source NOT IN (SELECT source FROM tb_private.loads);
    DROP TABLE pg_temp.successors, pg_temp.transfers;
    CALL tb_private.finish_change();
END
$$;
