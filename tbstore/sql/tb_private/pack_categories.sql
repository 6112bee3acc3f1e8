-- Each user's category features as parallel arrays, highest intensity first.
{% call(before, known_at) create_table_function(
    parameters=["before date", "known_at timestamptz DEFAULT null"],
    columns="
        user_key bigint, user_id text, as_of date, event_type text[], category text[],
        frequency integer[], intensity float8[], recency integer[], abs_long integer[], abs_short integer[],
        rel_long_pos float8[], rel_long_neg float8[], rel_short_pos float8[], rel_short_neg float8[]
    ",
) %}
    SELECT
        f.user_key,
        min(f.user_id),
        {{ before }},
        array_agg(f.event_type),
        array_agg(f.category),
        array_agg(f.frequency),
        array_agg(f.intensity),
        array_agg(f.recency),
        array_agg(f.abs_long),
        array_agg(f.abs_short),
        array_agg(f.rel_long_pos),
        array_agg(f.rel_long_neg),
        array_agg(f.rel_short_pos),
        array_agg(f.rel_short_neg)
    FROM (
        SELECT c.* FROM
            {{ tb_private.compute_category_features(
                before, "tb_private.decay()", "tb_private.period_days()", "tb_private.history_days()", known_at
            ) }} AS c
        ORDER BY c.user_key ASC, c.intensity DESC, c.event_type COLLATE "C" ASC, c.category COLLATE "C" ASC
    ) AS f
    GROUP BY f.user_key
{% endcall %}
