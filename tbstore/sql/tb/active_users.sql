CREATE OR REPLACE VIEW tb.active_users AS
SELECT
    user_id,
    as_of,
    first_day,
    days_since_first,
    days_since_last,
    active_days,
    events,
    value,
    interests,
    user_key
FROM tb_private.published_users;

COMMENT ON VIEW tb.active_users IS 'tb.known_users without the lapsed users.';
