CREATE OR REPLACE VIEW tb.user_stats AS
SELECT
    user_id,
    as_of,
    first_day,
    days_since_first,
    days_since_last,
    active_days,
    events,
    value,
    interests
FROM tb.known_users;

COMMENT ON VIEW tb.user_stats IS
'Each known user''s totals over the history window, as of the last refresh. A lapsed user has zeros.';
