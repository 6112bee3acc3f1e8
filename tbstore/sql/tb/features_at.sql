{% call(as_of, decay, period_days, history_days, only_user, only_item, known_at) create_table_function(
    parameters=[
        "as_of date",
        "decay float8 DEFAULT null",
        "period_days integer DEFAULT null",
        "history_days integer DEFAULT null",
        "only_user text DEFAULT null",
        "only_item text DEFAULT null",
        "known_at timestamptz DEFAULT null",
    ],
    columns="
        user_id text, event_type text, item text,
        frequency integer, intensity float8, recency integer, abs_long integer, abs_short integer,
        rel_long_pos float8, rel_long_neg float8, rel_short_pos float8, rel_short_neg float8
    ",
) %}
    SELECT
        f.user_id,
        f.event_type,
        f.item,
        f.frequency,
        f.intensity,
        f.recency,
        f.abs_long,
        f.abs_short,
        f.rel_long_pos,
        f.rel_long_neg,
        f.rel_short_pos,
        f.rel_short_neg
    FROM
        {{ tb_private.compute_pair_features(
            as_of,
            coalesce(decay, "tb_private.decay()"),
            coalesce(period_days, "tb_private.period_days()"),
            coalesce(history_days, "tb_private.history_days()"),
            known_at
        ) }} AS f
    WHERE
        ({{ only_user }} IS null OR f.user_id = {{ only_user }})
        AND ({{ only_item }} IS null OR f.item = {{ only_item }})
{% endcall %}

COMMENT ON FUNCTION tb.features_at IS
'The columns of tb.features, from the days before as_of. The next three arguments default to tb.settings. '
'only_user and only_item are for Citus, where a WHERE outside the call does not reach the workers. '
'With known_at, only what had been loaded by then counts.';
