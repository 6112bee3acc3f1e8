-- noqa: disable=layout
{% call(as_of, known_at) create_table_function(
    parameters=["as_of date", "known_at timestamptz DEFAULT null"],
    columns="user_id text, searches bigint, impressions bigint, clicks bigint, click_rate float8, user_key bigint",
) %}
    {% set statistics = import_compiler("builtin_sql").compile_keyword_user_stats(as_of) %}
    SELECT p.user_id, {{ statistics.select_list }}, p.user_key
    FROM (
        SELECT e.user_key, e.user_id, {{ statistics.source }}
        FROM {{ tb_private.read_counts(known_at) }} AS e
        INNER JOIN tb.keyword_pairs AS k ON e.pair_key = k.pair_key
        WHERE e.day BETWEEN {{ as_of }} - tb_private.history_days() AND {{ as_of }} - 1
        GROUP BY e.user_key, e.user_id  -- So that a filter on either reaches the counts.
    ) AS p
    WHERE tb_private.check_retention({{ as_of }} - tb_private.history_days(), tb_private.kept_from())
{% endcall %}

COMMENT ON FUNCTION tb.keyword_user_stats_at IS
'The columns of tb.keyword_user_stats, from the history window before as_of. '
'With known_at, only what had been loaded by then counts.';
