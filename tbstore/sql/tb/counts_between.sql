{% call(first_day, last_day, known_at) create_table_function(
    parameters=["first_day date", "last_day date", "known_at timestamptz DEFAULT null"],
    columns="user_id text, event_type text, item text, events bigint, value float8",
) %}
    SELECT
        c.user_id,
        c.event_type,
        c.item,
        sum(c.events),
        sum(c.value)
    FROM {{ tb_private.read_counts(known_at) }} AS c
    WHERE
        c.day BETWEEN {{ first_day }} AND {{ last_day }}
        AND tb_private.check_retention({{ first_day }}, tb_private.kept_from())
    GROUP BY c.user_id, c.event_type, c.item
{% endcall %}

COMMENT ON FUNCTION tb.counts_between IS
'Event counts and value sums of each user and pair from first_day to last_day, both included. '
'With known_at, only what had been loaded by then counts.';
