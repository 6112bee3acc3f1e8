-- The rows of tb.user_stats as of any day: one for each user who has an event before it. A lapsed user has zeros.
{% call(before, known_at) create_table_function(
    parameters=["before date", "known_at timestamptz"],
    columns="
        user_key bigint, user_id text, as_of date, first_day date, days_since_first integer, days_since_last integer,
        active_days integer, events bigint, value float8, interests integer
    ",
) %}
    SELECT
        known.user_key,
        known.user_id,
        {{ before }},
        known.first_day,
        {{ before }} - known.first_day,
        {{ before }} - known.last_day,
        coalesce(active.active_days, 0),
        coalesce(active.events, 0),
        coalesce(active.value, 0),
        coalesce(active.interests, 0)
    FROM {{ tb_private.read_user_lifetimes(before, known_at) }} AS known
    LEFT JOIN {{ tb_private.pack_users(before, known_at) }} AS active ON known.user_key = active.user_key
    WHERE known.first_day < {{ before }}
{% endcall %}
