-- The totals of each user who is active before a day, and their features as parallel arrays, highest intensity first.
-- A refresh stores these rows and offline retrieval computes them, so the two agree.
-- noqa: disable=layout
{# Generated calls: tb_private.compute_recency #}
{% set compiler = import_compiler("builtin_sql") %}
{% set arrays = ["pair_key", "event_type", "item"] + import_compiler("builtin_features").NINE_FEATURES | list %}
{% call(before, known_at) create_table_function(
    parameters=["before date", "known_at timestamptz DEFAULT null"],
    columns="
        user_key bigint, user_id text, as_of date, first_day date, days_since_first integer, days_since_last integer,
        active_days integer, events bigint, value float8, interests integer,
        pair_key integer[], event_type text[], item text[],
        frequency integer[], intensity float8[], recency integer[], abs_long integer[], abs_short integer[],
        rel_long_pos float8[], rel_long_neg float8[], rel_short_pos float8[], rel_short_neg float8[]
    ",
) %}
    {% set users = tb_private.read_users(before, "tb_private.history_days()", known_at) ~ " AS u" %}
    {% set days, totals, pairs = compiler.compile_user_stats(users, before) %}
    SELECT
        u.user_key, u.user_id, {{ before }}, u.first_day,
        {{ days.select_list }}, {{ totals.select_list }}, {{ pairs.columns.interests }}::integer,
        packed.{{ arrays | join(", packed.") }}
    FROM {{ days.source }}
    LEFT JOIN (
        SELECT e.user_key, {{ totals.source }}
        FROM {{ tb_private.read_counts(known_at) }} AS e
        WHERE e.day >= {{ before }} - tb_private.history_days() AND e.day < {{ before }}
        GROUP BY e.user_key
    ) AS p ON u.user_key = p.user_key
    LEFT JOIN (
        SELECT f.user_key, {{ pairs.source }}{% for name in arrays %}, array_agg(f.{{ name }}) AS {{ name }}{% endfor %}
        FROM (
            SELECT r.* FROM
                {{ tb_private.compute_pair_features(
                    before, "tb_private.decay()", "tb_private.period_days()", "tb_private.history_days()", known_at
                ) }} AS r
            ORDER BY r.user_key ASC, r.intensity DESC, r.event_type COLLATE "C" ASC, r.item COLLATE "C" ASC
        ) AS f
        GROUP BY f.user_key
    ) AS packed ON u.user_key = packed.user_key
    WHERE u.last_day >= {{ before }} - tb_private.history_days() AND {{ days.columns.active_days }} > 0
{% endcall %}
