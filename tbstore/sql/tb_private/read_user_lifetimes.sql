-- Each user's first day, and last active day before as_of, as known at known_at. Both are valid if first_day < as_of.
-- Pruned days have no counts to rebuild from, so they are taken from the stored user, who keeps the first and the last.
{% call(as_of, known_at) create_table_function(
    parameters=["as_of date", "known_at timestamptz"],
    columns="user_key bigint, user_id text, first_day date, last_day date",
) %}
    SELECT
        u.user_key,
        u.user_id,
        CASE
            WHEN {{ known_at }} IS null OR u.first_day < tb_private.kept_from() THEN u.first_day
            ELSE rebuilt.first_day
        END,
        CASE
            WHEN {{ known_at }} IS null THEN {{ as_of }} - tb_private.compute_recency(u.days, u.last_day, {{ as_of }})
            ELSE coalesce(
                rebuilt.last_day,
                tb_private.kept_from() - tb_private.compute_recency(u.days, u.last_day, tb_private.kept_from())
            )
        END
    FROM tb.stored_users AS u
    LEFT JOIN (
        SELECT
            c.user_key,
            min(c.day) AS first_day,
            max(c.day) AS last_day
        FROM {{ tb_private.read_counts(known_at) }} AS c
        WHERE {{ known_at }} IS NOT null AND c.day < {{ as_of }}
        GROUP BY c.user_key
    ) AS rebuilt ON u.user_key = rebuilt.user_key
{% endcall %}
