CREATE OR REPLACE VIEW tb.activity AS
SELECT
    u.user_id,
    p.event_type,
    p.item,
    a.last_day,
    a.days,
    u.first_day AS user_first_day,
    a.user_key,
    a.pair_key
FROM tb_private.activity AS a
INNER JOIN tb_private.users AS u ON a.user_key = u.user_key
-- Every pair exists. The planner drops an outer join from queries that need no names.
LEFT JOIN tb_private.pairs AS p ON a.pair_key = p.pair_key
WHERE a.last_day IS NOT null;

COMMENT ON VIEW tb.activity IS 'The active days of each user and pair, from which all nine features are computed.';
COMMENT ON COLUMN tb.activity.last_day IS 'The last day with an event.';
COMMENT ON COLUMN tb.activity.days IS 'A bit for each day from last_day backwards, set where there was an event.';
COMMENT ON COLUMN tb.activity.user_first_day IS 'The day of the user''s first event of any kind.';
