-- The counts that were current at known_at. With a constant null, the planner reduces this to tb.loaded_counts.
{% call(known_at) create_table_function(
    parameters=["known_at timestamptz"],
    columns="
        user_id text, event_type text, item text, day date, events integer, value float8, last_event_at timestamptz,
        user_key bigint, pair_key integer
    ",
) %}
    SELECT
        h.user_id,
        h.event_type,
        h.item,
        h.day,
        h.events,
        h.value,
        h.last_event_at,
        h.user_key,
        h.pair_key
    FROM tb.count_history AS h
    WHERE CASE
        WHEN {{ known_at }} IS null THEN h.is_current
        ELSE h.known_from <= {{ known_at }} AND (h.known_until > {{ known_at }}) IS NOT false
    END
{% endcall %}
