-- tb.activity as known at known_at, in the way of tb_private.read_users. last_day is null for a pair with no days.
{% call(as_of, history_days, known_at) create_table_function(
    parameters=["as_of date", "history_days integer", "known_at timestamptz"],
    columns="
        user_id text, event_type text, item text, last_day date, days varbit, user_first_day date,
        user_key bigint, pair_key integer
    ",
) %}
    SELECT
        u.user_id,
        a.event_type,
        a.item,
        CASE WHEN {{ known_at }} IS null THEN a.last_day WHEN rebuilt.days IS NOT null THEN {{ as_of }} END,
        CASE WHEN {{ known_at }} IS null THEN a.days ELSE rebuilt.days END,
        u.first_day,
        a.user_key,
        a.pair_key
    FROM tb.stored_activity AS a
    INNER JOIN {{ tb_private.read_users(as_of, history_days, known_at) }} AS u ON a.user_key = u.user_key
    LEFT JOIN (
        SELECT
            c.user_key,
            c.pair_key,
            c.user_id,  -- So that a filter on the id reaches the counts.
            bit_or(tb_private.encode_window(c.day, {{ as_of }}, {{ history_days }}))::varbit AS days
        FROM {{ tb_private.read_counts(known_at) }} AS c
        WHERE {{ known_at }} IS NOT null AND c.day BETWEEN {{ as_of }} - {{ history_days }} AND {{ as_of }} - 1
        GROUP BY c.user_key, c.pair_key, c.user_id
    ) AS rebuilt
        ON a.user_key = rebuilt.user_key AND a.pair_key = rebuilt.pair_key AND u.user_id = rebuilt.user_id
{% endcall %}
