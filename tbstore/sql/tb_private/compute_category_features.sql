-- The items' bit strings are ORed first, so two items on one day make one active day.
-- noqa: disable=layout,AL09,AL10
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
        user_key bigint, user_id text, event_type text, category text,
        frequency integer, intensity float8, recency integer, abs_long integer, abs_short integer,
        rel_long_pos float8, rel_long_neg float8, rel_short_pos float8, rel_short_neg float8
    ",
) %}
    {% set activity %}(
        SELECT
            i.user_key,
            i.user_id,
            i.user_first_day,
            i.event_type,
            c.category,
            {{ as_of }} AS last_day,
            B'0' || bit_or(tb_private.align_days(
                substring(i.days, i.last_day - {{ as_of }} + 2, {{ history_days }}),
                greatest(0, {{ as_of }} - 1 - i.last_day),
                {{ history_days }}
            )::"bit") AS days
        FROM {{ tb_private.read_activity(as_of, history_days, known_at) }} AS i
        INNER JOIN tb.item_categories AS c ON i.item = c.item
        WHERE
            i.last_day >= {{ as_of }} - {{ history_days }}
            AND position(B'1' IN substring(i.days, i.last_day - {{ as_of }} + 2, {{ history_days }})) > 0
        GROUP BY i.user_key, i.user_id, i.user_first_day, i.event_type, c.category
    ) AS a{% endset %}
    {% set nine = compiler.compile_nine_features(activity, as_of, decay, period_days, history_days) %}
    SELECT a.user_key, a.user_id, a.event_type, a.category, {{ nine.select_list }}
    FROM {{ nine.source }}
    WHERE
        tb_private.check_parameters({{ decay }}, {{ period_days }}, {{ history_days }})
        AND tb_private.check_retention({{ as_of }} - {{ history_days }}, tb_private.kept_from())
{% endcall %}
