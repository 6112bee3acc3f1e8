-- noqa: disable=layout
{% set window_days = import_compiler("builtin_features").KEYWORD_WINDOW_DAYS %}
{% call(as_of, windows, known_at) create_table_function(
    parameters=[
        "as_of date",
        "windows integer[] DEFAULT '{" ~ window_days | join(",") ~ "}'",
        "known_at timestamptz DEFAULT null",
    ],
    columns="
        user_id text, keyword text, recency integer,
        searches bigint[], impressions bigint[], clicks bigint[], user_key bigint
    ",
) %}
    {% set counts = import_compiler("builtin_sql").compile_user_keywords(as_of, "widths.days") %}
    SELECT
        t.user_id,
        t.keyword,
        t.recency,
        t.searches[:kept.window_count],
        t.impressions[:kept.window_count],
        t.clicks[:kept.window_count],
        t.user_key
    FROM (
        SELECT p.user_key, p.user_id, p.keyword, {{ counts.select_list }}
        FROM (
            SELECT e.user_key, e.user_id, k.keyword, {{ counts.source }}
            FROM {{ tb_private.read_counts(known_at) }} AS e
            INNER JOIN tb.keyword_pairs AS k ON e.pair_key = k.pair_key
            CROSS JOIN (SELECT {{ windows }} AS days) AS widths  -- Citus misprints a subscript on a constant.
            WHERE e.day BETWEEN {{ as_of }} - widths.days[{{ window_days | length }}] AND {{ as_of }} - 1
            GROUP BY e.user_key, e.user_id, k.keyword  -- A filter on any of these reaches the counts.
        ) AS p
    ) AS t
    -- A window that reaches into pruned days is left off, as its count would be too small.
    CROSS JOIN (
        SELECT count(*)::integer AS window_count FROM unnest({{ windows }}) AS w (days), tb.settings AS s
        WHERE {{ as_of }} - w.days >= coalesce(s.kept_from, '-infinity')
    ) AS kept
    WHERE tb_private.check_retention({{ as_of }} - tb_private.history_days(), tb_private.kept_from())
{% endcall %}

COMMENT ON FUNCTION tb.user_keywords_at IS
'The columns of tb.user_keywords, from the days before as_of. windows holds seven growing lengths in days. '
'With known_at, only what had been loaded by then counts.';
