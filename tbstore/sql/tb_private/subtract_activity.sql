-- Updates the segments, bit strings and first days after the rows in pg_temp.removed_counts were superseded.
CREATE OR REPLACE PROCEDURE tb_private.subtract_activity()
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    affected_days date[] := array(SELECT DISTINCT day FROM pg_temp.removed_counts);
    first_kept date := (SELECT coalesce(kept_from, '-infinity') FROM tb_private.settings);
BEGIN
    ANALYZE pg_temp.removed_counts;
    UPDATE tb_private.segments AS s SET events = s.events - removed.events, is_changed = true
    FROM (SELECT segment_id, sum(events) AS events FROM pg_temp.removed_counts GROUP BY segment_id) AS removed
    WHERE s.segment_id = removed.segment_id;

    -- A day stays active where another segment has counts for it. Citus has no MERGE from a temporary table.
    CREATE TEMPORARY TABLE inactive_pairs AS
    SELECT user_key, pair_key, array_agg(day) AS days FROM (
        SELECT user_key, pair_key, day FROM pg_temp.removed_counts
        EXCEPT
        SELECT c.user_key, c.pair_key, c.day FROM tb.loaded_counts AS c WHERE c.day = ANY(affected_days)
    ) AS inactive GROUP BY user_key, pair_key;
    CREATE TEMPORARY TABLE inactive_users AS
    SELECT user_key, array_agg(day) AS days FROM (
        SELECT user_key, day FROM pg_temp.removed_counts
        EXCEPT
        SELECT c.user_key, c.day FROM tb.loaded_counts AS c WHERE c.day = ANY(affected_days)
    ) AS inactive GROUP BY user_key;
    ANALYZE pg_temp.inactive_pairs (user_key, pair_key), pg_temp.inactive_users (user_key);

    UPDATE tb_private.activity AS a SET
        days = (tb_private.clear_days(a.days, a.last_day, inactive.days)).days,
        last_day = (tb_private.clear_days(a.days, a.last_day, inactive.days)).last_day
    FROM pg_temp.inactive_pairs AS inactive WHERE (a.user_key, a.pair_key) = (inactive.user_key, inactive.pair_key);
    UPDATE tb_private.users AS u SET
        days = (tb_private.clear_days(u.days, u.last_day, inactive.days)).days,
        last_day = (tb_private.clear_days(u.days, u.last_day, inactive.days)).last_day
    FROM pg_temp.inactive_users AS inactive WHERE u.user_key = inactive.user_key;
    UPDATE tb_private.users AS u SET first_day = u.last_day - length(u.days) + 1
    FROM pg_temp.inactive_users AS inactive
    WHERE u.user_key = inactive.user_key AND u.first_day >= first_kept AND u.first_day = ANY(inactive.days);

    DROP TABLE pg_temp.removed_counts, pg_temp.inactive_pairs, pg_temp.inactive_users;
END
$$;
