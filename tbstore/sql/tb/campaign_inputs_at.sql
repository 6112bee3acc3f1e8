-- noqa: disable=all
{# Generated calls: tb_private.compute_dot_product, tb_private.find_distinct_values, tb_private.sum_decayed #}
{% set compiler = import_compiler("model_input_sql") %}
{% call(as_of, known_at) create_table_function(
    parameters=["as_of date", "known_at timestamptz DEFAULT null"],
    columns="user_id text, campaign text, statistics_day date, "
        ~ compiler.INPUT_LABELS | join(" float8, ") ~ " float8, user_key bigint",
) %}
    {% set inputs = compiler.compile_inputs(as_of) %}
    {% set pair_interests = compiler.compile_interests(as_of) %}
    {% set is_users_event %}
        e.user_key = u.user_key AND e.day >= {{ as_of }} - {{ compiler.LOOKBACK_DAYS }} AND e.day < {{ as_of }}
        AND e.day >= coalesce(tb_private.kept_from(), '-infinity')
    {% endset %}
    SELECT u.user_id, scope.campaign, statistics.first_day, {{ inputs.columns }}, u.user_key
    FROM {{ tb_private.read_user_first_days(known_at) }} AS u
    CROSS JOIN tb.published_day AS published  -- tb.campaign_inputs passes its column as the argument as_of.
    CROSS JOIN tb.campaign_scopes AS scope
    LEFT JOIN tb.campaign_statistics AS statistics
        ON statistics.campaign = scope.campaign AND {{ as_of }} BETWEEN statistics.first_day AND statistics.last_day
            AND (statistics.known_from > {{ known_at }}) IS NOT true
    -- The planner removes an outer join whose columns are not read.
    LEFT JOIN LATERAL (
        SELECT {{ inputs.aggregates }} FROM {{ tb_private.read_counts(known_at) }} AS e
        LEFT JOIN tb.item_categories AS membership
            ON membership.item = e.item AND membership.category = scope.category
        LEFT JOIN tb.item_categories AS parent_membership
            ON parent_membership.item = e.item AND parent_membership.category = scope.parent_category
        WHERE {{ is_users_event }}
    ) AS p ON true
    LEFT JOIN LATERAL (
        SELECT
            array_agg(pair.pair_key) AS pair_keys,
            array_agg(pair.long_term) AS long_term,
            array_agg(pair.recent) AS recent,
            sum(pair.long_term) AS breadth,
            count(*) AS pair_count
        FROM (
            SELECT e.pair_key, {{ pair_interests.aggregates }} FROM {{ tb_private.read_counts(known_at) }} AS e
            WHERE {{ is_users_event }} GROUP BY e.user_key, e.pair_key
        ) AS p
        CROSS JOIN LATERAL (SELECT p.pair_key, {{ pair_interests.columns }}) AS pair
    ) AS interests ON true
    WHERE u.first_day < {{ as_of }}
        AND tb_private.check_retention({{ as_of }} - tb_private.history_days(), tb_private.kept_from())
{% endcall %}

COMMENT ON FUNCTION tb.campaign_inputs_at IS
'The columns of tb.campaign_inputs, from the days before as_of. '
'With known_at, only what had been loaded by then counts.';
