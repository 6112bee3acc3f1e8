-- The latest load after unloaded_id whose events can also be among the rows to restore, in pg_temp.new_counts.
-- Daily counts cannot be deduplicated against each other, so such an unload is refused.
CREATE OR REPLACE FUNCTION tb_private.find_restore_conflict(unloaded_id integer)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    blocking_load integer;
BEGIN
    IF NOT EXISTS (SELECT 1 FROM pg_temp.new_counts) OR unloaded_id = (SELECT max(load_id) FROM tb_private.loads) THEN
        RETURN NULL;
    END IF;
    ANALYZE pg_temp.new_counts (user_key, pair_key);
    CREATE TEMPORARY TABLE related_counts (LIKE tb_private.counts);
    INSERT INTO pg_temp.related_counts SELECT c.* FROM tb_private.counts AS c
    WHERE (c.user_key, c.pair_key) IN (SELECT user_key, pair_key FROM pg_temp.new_counts)
        AND (c.removed_in IS NULL OR c.superseded_by IS NOT NULL);
    ANALYZE pg_temp.related_counts (user_key, pair_key, day);

    SELECT max(conflict.load_id) INTO blocking_load
    FROM pg_temp.new_counts AS restored
    JOIN tb_private.segments AS restored_segment ON restored.segment_id = restored_segment.segment_id
    JOIN pg_temp.related_counts AS other ON (restored.user_key, restored.pair_key) = (other.user_key, other.pair_key)
    JOIN tb_private.segments AS other_segment ON other.segment_id = other_segment.segment_id
    CROSS JOIN LATERAL (
        SELECT CASE
            -- A later load took these events over from the unloaded one.
            WHEN other_segment.load_id = unloaded_id THEN other.superseded_by
            -- Both rows would be restored.
            WHEN other.superseded_by = unloaded_id THEN nullif(other_segment.load_id, restored_segment.load_id)
            -- A later load brought the same events again.
            WHEN other.removed_in IS NULL AND other_segment.load_id <> restored_segment.load_id
                AND coalesce(restored.event_ids && other.event_ids, restored.last_event_at = other.last_event_at)
                THEN other_segment.load_id
        END AS load_id
    ) AS conflict
    WHERE conflict.load_id > unloaded_id AND coalesce(restored.event_ids && other.event_ids, restored.day = other.day);
    DROP TABLE pg_temp.related_counts;
    RETURN blocking_load;
END
$$;
