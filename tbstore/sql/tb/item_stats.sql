CREATE MATERIALIZED VIEW IF NOT EXISTS tb.item_stats AS
SELECT t.* FROM tb_private.item_totals AS t;

-- Unique, because a concurrent refresh needs that.
CREATE UNIQUE INDEX IF NOT EXISTS item_stats_by_item ON tb.item_stats (item, event_type);

COMMENT ON MATERIALIZED VIEW tb.item_stats IS
'The nine features of each pair, counting the active days of all users together, as of the last refresh.';
COMMENT ON COLUMN tb.item_stats.reach IS 'Users with an event in the history window.';
