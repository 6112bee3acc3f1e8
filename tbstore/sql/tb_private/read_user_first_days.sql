-- Each user's first day as known at known_at, or null if no event of theirs was.
{% call(known_at) create_table_function(
    parameters=["known_at timestamptz"], columns="user_id text, first_day date, user_key bigint"
) %}
    SELECT
        u.user_id,
        CASE WHEN u.last_day IS NOT null OR {{ known_at }} IS NOT null THEN u.first_day END,
        u.user_key
    FROM {{ tb_private.read_users("null", "1", known_at) }} AS u
{% endcall %}
