CREATE OR REPLACE VIEW tb.stored_activity AS
SELECT
    p.event_type,
    p.item,
    a.last_day,
    a.days,
    a.user_key,
    a.pair_key
FROM tb_private.activity AS a
-- Every pair exists. The planner drops an outer join from queries that need no names.
LEFT JOIN tb_private.pairs AS p ON a.pair_key = p.pair_key;

COMMENT ON VIEW tb.stored_activity IS
'The bit strings of tb.activity, with the pairs whose counts are all superseded, for `known_at` queries.';
COMMENT ON COLUMN tb.stored_activity.last_day IS 'The last day with an event; null if none is current.';
COMMENT ON COLUMN tb.stored_activity.days IS
'A bit for each day from last_day backwards, set where there was an event.';
