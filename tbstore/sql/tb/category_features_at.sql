{% call(as_of, decay, period_days, history_days, known_at) create_table_function(
    parameters=[
        "as_of date",
        "decay float8 DEFAULT null",
        "period_days integer DEFAULT null",
        "history_days integer DEFAULT null",
        "known_at timestamptz DEFAULT null",
    ],
    columns="
        user_id text, event_type text, category text,
        frequency integer, intensity float8, recency integer, abs_long integer, abs_short integer,
        rel_long_pos float8, rel_long_neg float8, rel_short_pos float8, rel_short_neg float8
    ",
) %}
    SELECT
        f.user_id,
        f.event_type,
        f.category,
        f.frequency,
        f.intensity,
        f.recency,
        f.abs_long,
        f.abs_short,
        f.rel_long_pos,
        f.rel_long_neg,
        f.rel_short_pos,
        f.rel_short_neg
    FROM {{ tb_private.compute_category_features(
        as_of,
        coalesce(decay, "tb_private.decay()"),
        coalesce(period_days, "tb_private.period_days()"),
        coalesce(history_days, "tb_private.history_days()"),
        known_at
    ) }} AS f
{% endcall %}

COMMENT ON FUNCTION tb.category_features_at IS
'The columns of tb.category_features, from the days before as_of. The next three arguments default to tb.settings. '
'With known_at, only what had been loaded by then counts.';
