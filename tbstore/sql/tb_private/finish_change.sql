-- Call this last. A change stamped at its start would be visible to a `known_at` from before its commit.
CREATE OR REPLACE PROCEDURE tb_private.finish_change()
LANGUAGE plpgsql AS $$
DECLARE
    changed_days date[];
    days_with_ids date[];
    finished_at timestamptz;
BEGIN
    WITH updated AS (UPDATE tb_private.segments SET is_changed = false WHERE is_changed RETURNING day, has_event_ids)
    SELECT array_agg(DISTINCT day), array_agg(DISTINCT day) FILTER (WHERE has_event_ids)
    INTO changed_days, days_with_ids FROM updated;
    CALL tb_private.update_changed_rollups(changed_days);
    IF days_with_ids IS NOT NULL AND EXISTS (SELECT 1 FROM tb.feature_views WHERE is_current AND is_realtime) THEN
        CALL tb_private.mark_duplicate_pushes(days_with_ids);
    END IF;
    finished_at := clock_timestamp();
    UPDATE tb_private.published SET outdated = true;
    UPDATE tb_private.segment_origins SET known_from = finished_at WHERE known_from = 'infinity';
    UPDATE tb_private.changes SET committed_at = finished_at WHERE committed_at = 'infinity';
END
$$;
