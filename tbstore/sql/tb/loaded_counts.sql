CREATE OR REPLACE VIEW tb.loaded_counts AS
SELECT
    u.user_id,
    p.event_type,
    p.item,
    c.day,
    c.events,
    c.value,
    c.last_event_at,
    o.load_id,
    c.user_key,
    c.pair_key
FROM tb_private.counts AS c
-- Every user, pair and segment exists. The planner drops an outer join from queries that do not use it.
LEFT JOIN tb_private.users AS u ON c.user_key = u.user_key
LEFT JOIN tb_private.pairs AS p ON c.pair_key = p.pair_key
LEFT JOIN tb_private.segment_origins AS o ON c.segment_id = o.segment_id
-- For a partition with no statistics, the planner estimates that IS NULL keeps 0.5% of the rows, and this 99.5%.
WHERE num_nonnulls(c.removed_in) <> 1;

COMMENT ON VIEW tb.loaded_counts IS 'The daily counts file by file: what tb.daily_counts adds up.';
COMMENT ON COLUMN tb.loaded_counts.last_event_at IS 'The time of the last of these events.';
