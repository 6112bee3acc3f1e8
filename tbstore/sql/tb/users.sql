CREATE OR REPLACE VIEW tb.users AS
SELECT
    user_id,
    first_day,
    last_day,
    days,
    user_key
FROM tb_private.users
WHERE last_day IS NOT null;

COMMENT ON VIEW tb.users IS 'Every user who has an event, as now known.';
COMMENT ON COLUMN tb.users.last_day IS 'The day of the user''s last event.';
COMMENT ON COLUMN tb.users.days IS 'A bit for each day from last_day backwards, set where there was an event.';
