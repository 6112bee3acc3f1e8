-- noqa: disable=layout
{% call(as_of, history_days, only_keyword, known_at) create_table_function(
    parameters=[
        "as_of date",
        "history_days integer DEFAULT null",
        "only_keyword text DEFAULT null",
        "known_at timestamptz DEFAULT null",
    ],
    columns="
        keyword text, users bigint, searches bigint, impressions bigint, clicks bigint,
        search_chance float8, click_chance float8, repeat_chance float8, trend float8
    ",
) %}
    {% set by_user, statistics = import_compiler("builtin_sql").compile_keyword_stats(as_of) %}
    {% set first_day = as_of ~ " - " ~ coalesce(history_days, "tb_private.history_days()") %}
    SELECT p.keyword, {{ statistics.select_list }}
    FROM (
        SELECT e.keyword, {{ statistics.source }}
        FROM (
            SELECT p.keyword, {{ by_user.select_list }}
            FROM (
                SELECT k.keyword, {{ by_user.source }}
                FROM {{ tb_private.read_counts(known_at) }} AS e
                INNER JOIN tb.keyword_pairs AS k ON e.pair_key = k.pair_key
                WHERE
                    e.day BETWEEN {{ first_day }} AND {{ as_of }} - 1
                    AND ({{ only_keyword }} IS null OR k.keyword = {{ only_keyword }})
                GROUP BY k.keyword, e.user_key
            ) AS p
        ) AS e
        GROUP BY e.keyword
    ) AS p
    CROSS JOIN (
        SELECT coalesce(sum(t.searches), 0)::bigint AS searches, coalesce(sum(t.clicks), 0)::bigint AS clicks
        FROM (
            SELECT l.* FROM tb.keyword_traffic AS l
            WHERE {{ known_at }} IS null
            UNION ALL
            -- The ledger holds only current totals.
            SELECT
                h.day,
                sum(h.events) FILTER (WHERE h.event_type = (SELECT e.search_event FROM tb.keyword_settings AS e)),
                sum(h.events) FILTER (WHERE h.event_type = (SELECT e.click_event FROM tb.keyword_settings AS e))
            FROM {{ tb_private.read_counts(known_at) }} AS h
            WHERE {{ known_at }} IS NOT null
            GROUP BY h.day
        ) AS t
        WHERE t.day BETWEEN {{ first_day }} AND {{ as_of }} - 1
    ) AS traffic
    WHERE tb_private.check_retention({{ first_day }}, tb_private.kept_from())
{% endcall %}

COMMENT ON FUNCTION tb.keyword_stats_at IS
'The columns of tb.keyword_stats, from the days before as_of. history_days defaults to tb.settings. '
'only_keyword is for Citus, where a WHERE outside the call does not reach the workers. '
'With known_at, only what had been loaded by then counts.';
