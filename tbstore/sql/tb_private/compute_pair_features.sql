-- noqa: disable=layout,AL09
{# Generated calls: tb_private.compute_byte_weights, tb_private.compute_day_weight, tb_private.compute_intensity,
    tb_private.compute_interest_change, tb_private.compute_rates, tb_private.compute_recency #}
{% set compiler = import_compiler("builtin_sql") %}
{% call(as_of, decay, period_days, history_days, known_at) create_table_function(
    parameters=[
        "as_of date",
        "decay float8 DEFAULT tb_private.decay()",
        "period_days integer DEFAULT tb_private.period_days()",
        "history_days integer DEFAULT tb_private.history_days()",
        "known_at timestamptz DEFAULT null",
    ],
    columns="
        user_key bigint, pair_key integer, user_id text, event_type text, item text,
        frequency integer, intensity float8, recency integer, abs_long integer, abs_short integer,
        rel_long_pos float8, rel_long_neg float8, rel_short_pos float8, rel_short_neg float8
    ",
) %}
    {% set activity = tb_private.read_activity(as_of, history_days, known_at) ~ " AS a" %}
    {% set nine = compiler.compile_nine_features(activity, as_of, decay, period_days, history_days) %}
    SELECT a.user_key, a.pair_key, a.user_id, a.event_type, a.item, {{ nine.select_list }}
    FROM {{ nine.source }}
    WHERE
        tb_private.check_parameters({{ decay }}, {{ period_days }}, {{ history_days }})
        AND tb_private.check_retention({{ as_of }} - {{ history_days }}, tb_private.kept_from())
        AND a.last_day >= {{ as_of }} - {{ history_days }}
        -- The same as frequency > 0, in a form that filters while activity is scanned.
        AND (
            a.last_day < {{ as_of }}
            OR bit_count(substring(a.days, a.last_day - ({{ as_of }} - 2), {{ history_days }})) > 0
        )
{% endcall %}
