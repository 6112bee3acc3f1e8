-- Each user's first day and bit string as known at known_at. The string covers at least the window before as_of.
-- With a constant null known_at the planner removes the join, or finds its subquery empty. A UNION ALL of the two
-- cases would hide the table's statistics and keep join conditions from its indexes.
{% call(as_of, history_days, known_at) create_table_function(
    parameters=["as_of date", "history_days integer", "known_at timestamptz"],
    columns="user_id text, first_day date, last_day date, days varbit, user_key bigint",
) %}
    SELECT
        u.user_id,
        CASE
            WHEN {{ known_at }} IS null THEN u.first_day
            -- A first day that has been pruned cannot be recomputed.
            WHEN u.first_day < tb_private.kept_from() THEN u.first_day
            ELSE rebuilt.first_day
        END,
        CASE WHEN {{ known_at }} IS null THEN u.last_day WHEN rebuilt.days IS NOT null THEN {{ as_of }} END,
        CASE WHEN {{ known_at }} IS null THEN u.days ELSE rebuilt.days END,
        u.user_key
    FROM tb.stored_users AS u
    LEFT JOIN (
        SELECT
            c.user_key,
            c.user_id,  -- So that a filter on the id reaches the counts.
            min(c.day) AS first_day,
            bit_or(tb_private.encode_window(c.day, {{ as_of }}, {{ history_days }}))
            FILTER (WHERE c.day BETWEEN {{ as_of }} - {{ history_days }} AND {{ as_of }} - 1)::varbit AS days
        FROM {{ tb_private.read_counts(known_at) }} AS c
        WHERE {{ known_at }} IS NOT null
        GROUP BY c.user_key, c.user_id
    ) AS rebuilt ON u.user_key = rebuilt.user_key AND u.user_id = rebuilt.user_id
{% endcall %}
