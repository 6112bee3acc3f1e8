-- Updates the rollups for the counts that the open change has added, superseded or restored on changed_days.
CREATE OR REPLACE PROCEDURE tb_private.update_changed_rollups(changed_days date[])
LANGUAGE plpgsql SET jit = off SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    open_change integer;
    new_segments integer[];
    last_stored_day date;
    is_mostly_new boolean;
    has_item_rollups boolean := (
        SELECT bool_or(NOT is_by_user) FROM tb_private.view_definitions WHERE retired_at IS NULL
    );
    changed_rows text;
    user_keys bigint[];
    user_days date[];
    items text[];
    item_days date[];
BEGIN
    IF has_item_rollups IS NULL OR changed_days IS NULL THEN
        RETURN;
    END IF;
    open_change := (SELECT max(change_id) FROM tb_private.changes);
    new_segments := array(SELECT segment_id FROM tb_private.segment_origins WHERE added_in = open_change);
    SELECT coalesce(max(day) FILTER (WHERE segment_id <> ALL(new_segments)), '-infinity'),
        2 * sum(events) FILTER (WHERE segment_id = ANY(new_segments)) > sum(events)
    INTO last_stored_day, is_mostly_new FROM tb_private.segments;
    IF is_mostly_new THEN
        CALL tb_private.update_rollups();
        RETURN;
    END IF;

    changed_rows := format(
        'tb_private.counts AS c LEFT JOIN tb_private.pairs AS p ON c.pair_key = p.pair_key '
        'WHERE c.day = ANY(%L::date[]) AND (c.segment_id = ANY(%L::integer[]) OR %s IN (c.removed_in, c.restored_in))',
        changed_days, new_segments, open_change
    );
    EXECUTE format(
        'SELECT coalesce(array_agg(user_key), ''{}''), array_agg(day) '
        'FROM (SELECT c.user_key, min(c.day) AS day FROM %s GROUP BY c.user_key) AS changed', changed_rows
    ) INTO user_keys, user_days;
    IF has_item_rollups THEN
        EXECUTE format(
            'SELECT array_agg(item), array_agg(day) '
            'FROM (SELECT p.item, min(c.day) AS day FROM %s GROUP BY p.item) AS changed', changed_rows
        ) INTO items, item_days;
    END IF;
    CALL tb_private.update_rollups(null, user_keys, user_days, items, item_days, last_stored_day);
END
$$;
