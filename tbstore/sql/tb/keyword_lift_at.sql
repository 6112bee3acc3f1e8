-- The store keeps one time for each user, keyword, event type and day. So a day's clicks on a keyword count
-- as one, and the exposure before it is the last one of an earlier day.
-- Not knowing the day, the planner expects a few rows, and would compare every click with every conversion.
{% call(as_of, known_at) create_table_function(
    parameters=["as_of date", "known_at timestamptz DEFAULT null"],
    columns="from_hours integer, clicks bigint, conversions bigint, expected float8, lift float8",
    options="SET enable_nestloop = off SET jit = off",
) %}
    WITH exposures AS (
        SELECT
            c.user_key,
            c.keyword,
            c.day,
            max(c.last_event_at) FILTER (WHERE c.clicks > 0) AS clicked_at,
            lag(max(c.last_event_at)) OVER (PARTITION BY c.user_key, c.keyword ORDER BY c.day) AS seen_at
        FROM {{ tb_private.read_keyword_counts(known_at) }} AS c
        WHERE
            c.day BETWEEN {{ as_of }} - 2 * tb_private.history_days() AND {{ as_of }} - 1 AND c.searches + c.clicks > 0
            AND EXISTS (SELECT 1 FROM tb.keyword_settings AS s WHERE s.conversion_event IS NOT null)
        GROUP BY c.user_key, c.keyword, c.day
    ),

    conversions AS (
        SELECT
            v.user_key,
            v.item,
            v.day,
            v.last_event_at
        FROM {{ tb_private.read_counts(known_at) }} AS v
        WHERE
            v.event_type = (SELECT k.conversion_event FROM tb.keyword_settings AS k)
            AND v.day BETWEEN {{ as_of }} - tb_private.history_days() AND {{ as_of }} - 1
    ),

    -- Each click begins a session. A join by user and day would compare all of a heavy user's clicks and conversions.
    sessions AS (
        SELECT
            e.*,
            count(e.keyword) OVER (
                PARTITION BY e.user_key ORDER BY e.event_time ASC, e.keyword DESC NULLS LAST ROWS UNBOUNDED PRECEDING
            ) AS session_number
        FROM (
            SELECT
                s.user_key,
                s.keyword,
                null AS item,
                s.day,
                s.clicked_at AS event_time
            FROM exposures AS s
            WHERE s.clicked_at IS NOT null
            UNION ALL
            SELECT
                v.user_key,
                null AS keyword,
                v.item,
                v.day,
                v.last_event_at AS event_time
            FROM conversions AS v
        ) AS e
    ),

    -- A conversion belongs to a click of the 24 hours before it: the last on its own item, or else the last of all.
    attributed AS (
        SELECT DISTINCT ON (c.user_key, c.item, c.converted_on)
            c.user_key,
            c.keyword,
            c.day
        FROM (
            SELECT
                v.user_key,
                v.item,
                v.day AS converted_on,
                v.last_event_at AS converted_at,
                s.keyword,
                s.day,
                s.clicked_at
            FROM conversions AS v
            CROSS JOIN (VALUES (0), (1)) AS offsets (days)
            INNER JOIN exposures AS s ON v.user_key = s.user_key AND v.item = s.keyword AND v.day - offsets.days = s.day
            WHERE s.clicked_at IS NOT null
            UNION ALL
            SELECT
                e.user_key,
                e.item,
                e.day AS converted_on,
                e.event_time AS converted_at,
                max(e.keyword) OVER same_session AS keyword,
                min(e.day) OVER same_session AS day,
                min(e.event_time) OVER same_session AS clicked_at
            FROM sessions AS e
            WHERE e.session_number > 0
            WINDOW same_session AS (PARTITION BY e.user_key, e.session_number)
        ) AS c
        WHERE
            c.item IS NOT null AND c.day >= c.converted_on - 1
            AND (
                c.clicked_at BETWEEN c.converted_at - interval '24 hours' AND c.converted_at
                OR (c.keyword = c.item AND c.day = c.converted_on)
            )
        ORDER BY
            c.user_key ASC, c.item ASC, c.converted_on ASC, c.keyword = c.item DESC, c.clicked_at DESC, c.keyword ASC
    ),

    outcomes AS (
        SELECT
            edges.hours[width_bucket(extract(EPOCH FROM s.clicked_at - s.seen_at) / 3600, edges.hours)] AS from_hours,
            (c.day IS NOT null)::integer AS converted,
            avg((c.day IS NOT null)::integer::float8) OVER (PARTITION BY s.keyword) AS keyword_rate
        FROM exposures AS s
        CROSS JOIN (VALUES (ARRAY[0, 12, 24, 48, 96, 192, 384, 768])) AS edges (hours)
        LEFT JOIN (SELECT DISTINCT * FROM attributed) AS c
            ON s.user_key = c.user_key AND s.keyword = c.keyword AND s.day = c.day
        WHERE s.clicked_at IS NOT null AND s.day >= {{ as_of }} - tb_private.history_days()
    )

    SELECT
        o.from_hours,
        count(*),
        sum(o.converted),
        sum(o.keyword_rate),
        -- Five conversions on each side shrink a small bucket towards no lift.
        (sum(o.converted) + 5) / (sum(o.keyword_rate) + 5) - 1
    FROM outcomes AS o
    WHERE tb_private.check_retention({{ as_of }} - tb_private.history_days(), tb_private.kept_from())
    GROUP BY o.from_hours
{% endcall %}

COMMENT ON FUNCTION tb.keyword_lift_at IS
'The columns of tb.keyword_lift, from the history window before as_of. '
'With known_at, only what had been loaded by then counts.';
