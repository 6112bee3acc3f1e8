{% call(known_at) create_table_function(
    parameters=["known_at timestamptz"],
    columns="
        user_id text, keyword text, day date, searches integer, impressions integer, clicks integer,
        last_event_at timestamptz, user_key bigint
    ",
) %}
    SELECT
        c.user_id,
        p.keyword,
        c.day,
        c.events * p.is_search::integer,
        c.events * p.is_impression::integer,
        c.events * p.is_click::integer,
        c.last_event_at,
        c.user_key
    FROM {{ tb_private.read_counts(known_at) }} AS c
    INNER JOIN tb.keyword_pairs AS p ON c.pair_key = p.pair_key
{% endcall %}
