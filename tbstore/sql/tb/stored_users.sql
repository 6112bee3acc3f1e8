CREATE OR REPLACE VIEW tb.stored_users AS
SELECT
    user_id,
    first_day,
    last_day,
    days,
    user_key
FROM tb_private.users;

COMMENT ON VIEW tb.stored_users IS 'tb.users with the users whose counts are all superseded, for `known_at` queries.';
COMMENT ON COLUMN tb.stored_users.last_day IS 'The day of the user''s last event; null if none is current.';
COMMENT ON COLUMN tb.stored_users.days IS 'A bit for each day from last_day backwards, set where there was an event.';
