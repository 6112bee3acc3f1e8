-- In an old store most users have lapsed, so only the rows that differ are written.
CREATE OR REPLACE PROCEDURE tb_private.refresh_lapsed_users(new_day date)
LANGUAGE plpgsql AS $$
BEGIN
    -- A full join is never a nested loop, whatever the statistics say.
    EXECUTE format($sql$
        WITH changed AS MATERIALIZED (
            SELECT coalesce(lapsed.user_key, stored.user_key) AS user_key,
                lapsed.user_id, lapsed.first_day, lapsed.last_day
            FROM (
                SELECT u.user_key, u.user_id, u.first_day, %1$L::date - lifetime.recency AS last_day
                FROM tb_private.users AS u,
                    LATERAL (SELECT tb_private.compute_recency(u.days, u.last_day, %1$L) AS recency) AS lifetime
                WHERE u.first_day < %1$L AND lifetime.recency NOT BETWEEN 1 AND tb_private.history_days()
            ) AS lapsed
            FULL JOIN tb_private.published_lapsed_users AS stored ON lapsed.user_key = stored.user_key
            WHERE (lapsed.first_day, lapsed.last_day) IS DISTINCT FROM (stored.first_day, stored.last_day)
        ), deleted AS (
            DELETE FROM tb_private.published_lapsed_users
            WHERE user_key IN (SELECT user_key FROM changed WHERE user_id IS NULL)
        )
        INSERT INTO tb_private.published_lapsed_users SELECT * FROM changed WHERE user_id IS NOT NULL
        ON CONFLICT (user_key) DO UPDATE SET first_day = excluded.first_day, last_day = excluded.last_day
    $sql$, new_day);
END
$$;
