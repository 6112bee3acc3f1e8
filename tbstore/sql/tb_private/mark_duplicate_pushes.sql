-- Recomputes is_duplicate of the pending events after the counts of `days` have changed. Null means any day.
CREATE OR REPLACE PROCEDURE tb_private.mark_duplicate_pushes(days date[])
LANGUAGE plpgsql SET jit = off SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    pending_users bigint[];
BEGIN
    -- A push checks its ids against committed counts, so none may be under way from here to the commit.
    LOCK TABLE tb_private.pushed_events IN SHARE ROW EXCLUSIVE MODE;
    pending_users := array(SELECT DISTINCT user_key FROM tb_private.pushed_events);
    IF cardinality(pending_users) = 0 THEN
        RETURN;
    END IF;
    -- Outside `days`, only the counts of users who have a duplicate can matter. The others are not read.
    CREATE TEMPORARY TABLE stored_events (user_key bigint, event_type text, item text, event_id bigint);
    INSERT INTO pg_temp.stored_events
    SELECT user_key, event_type, item, unnest(event_keys) FROM tb.count_history
    WHERE is_current AND user_key = ANY(pending_users) AND (days IS NULL OR day = ANY(days));
    pending_users := array(SELECT DISTINCT user_key FROM tb_private.pushed_events WHERE is_duplicate);
    INSERT INTO pg_temp.stored_events
    SELECT user_key, event_type, item, unnest(event_keys) FROM tb.count_history
    WHERE is_current AND user_key = ANY(pending_users) AND day <> ALL(days) AND days IS NOT NULL;

    -- A full join is never a nested loop, whatever the statistics say.
    WITH compared AS MATERIALIZED (
        SELECT p.user_key, p.event_id, p.pair_hash, p.is_duplicate, s.event_id IS NOT NULL AS is_stored
        FROM tb_private.pushed_events AS p
        FULL JOIN pg_temp.stored_events AS s USING (user_key, event_type, item, event_id)
    )
    UPDATE tb_private.pushed_events AS p SET is_duplicate = c.is_stored FROM compared AS c
    WHERE (p.user_key, p.event_id, p.pair_hash) = (c.user_key, c.event_id, c.pair_hash)
        AND c.is_duplicate <> c.is_stored;
    DROP TABLE pg_temp.stored_events;
END
$$;
