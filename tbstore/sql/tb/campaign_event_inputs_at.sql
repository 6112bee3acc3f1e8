-- noqa: disable=all
{# Generated calls: tb_private.find_distinct_values, tb_private.sum_decayed #}
{% set compiler = import_compiler("model_input_sql") %}
{% call(as_of, known_at) create_table_function(
    parameters=["as_of date", "known_at timestamptz DEFAULT null"],
    columns="user_id text, campaign text, event_type text, "
        ~ compiler.EVENT_INPUT_LABELS | join(" float8, ") ~ " float8, user_key bigint",
) %}
    {% set inputs = compiler.compile_event_inputs(as_of) %}
    SELECT u.user_id, scope.campaign, summarized.event_type, {{ inputs.columns }}, u.user_key
    FROM {{ tb_private.read_user_first_days(known_at) }} AS u
    CROSS JOIN tb.published_day AS published  -- tb.campaign_event_inputs passes its column as as_of.
    CROSS JOIN tb.campaign_scopes AS scope
    INNER JOIN tb.campaign_event_types AS summarized ON summarized.campaign = scope.campaign
    LEFT JOIN LATERAL (
        SELECT {{ inputs.aggregates }} FROM {{ tb_private.read_counts(known_at) }} AS e
        LEFT JOIN tb.item_categories AS membership
            ON membership.item = e.item AND membership.category = scope.category
        WHERE e.user_key = u.user_key AND e.event_type = summarized.event_type
            AND e.day >= {{ as_of }} - {{ compiler.LOOKBACK_DAYS }} AND e.day < {{ as_of }}
            AND e.day >= coalesce(tb_private.kept_from(), '-infinity')
    ) AS p ON true
    WHERE u.first_day < {{ as_of }}
        AND tb_private.check_retention({{ as_of }} - tb_private.history_days(), tb_private.kept_from())
{% endcall %}

COMMENT ON FUNCTION tb.campaign_event_inputs_at IS
'The columns of tb.campaign_event_inputs, from the days before as_of. '
'With known_at, only what had been loaded by then counts.';
