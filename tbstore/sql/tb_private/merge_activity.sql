-- Merges pg_temp.new_activity and pg_temp.new_users into the stored bit strings. Every write of counts ends here.
-- user_count omits an id whose key belongs to another id.
CREATE OR REPLACE PROCEDURE tb_private.merge_activity(INOUT user_count bigint DEFAULT null)
LANGUAGE plpgsql AS $$
BEGIN
    -- Not ROW_COUNT, which on Citus includes the rows that the WHERE clause rejects.
    WITH merged AS (
        INSERT INTO tb_private.users AS stored (user_key, user_id, first_day, last_day, days)
        SELECT DISTINCT ON (user_key) user_key, user_id, last_day - length(days) + 1, last_day, days
        FROM pg_temp.new_users ORDER BY user_key
        ON CONFLICT (user_key) DO UPDATE SET
            first_day = least(stored.first_day, excluded.first_day),
            days = tb_private.merge_days(stored.days, stored.last_day, excluded.days, excluded.last_day),
            last_day = greatest(stored.last_day, excluded.last_day)
        WHERE stored.user_id = excluded.user_id
        RETURNING stored.user_key
    )
    SELECT count(*) INTO user_count FROM merged;

    INSERT INTO tb_private.activity AS stored SELECT * FROM pg_temp.new_activity
    ON CONFLICT (user_key, pair_key) DO UPDATE SET
        days = tb_private.merge_days(stored.days, stored.last_day, excluded.days, excluded.last_day),
        last_day = greatest(stored.last_day, excluded.last_day)
    -- A second source or a correction mostly repeats known days, and an update of those would only leave dead rows.
    WHERE excluded.last_day > stored.last_day
        OR stored.days <> tb_private.merge_days(stored.days, stored.last_day, excluded.days, excluded.last_day);
END
$$;
