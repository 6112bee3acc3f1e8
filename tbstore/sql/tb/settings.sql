CREATE OR REPLACE VIEW tb.settings AS
SELECT
    s.timezone,
    tb_private.decay() AS decay,
    tb_private.period_days() AS period_days,
    tb_private.history_days() AS history_days,
    p.as_of AS published_day,
    p.refreshed_at,
    p.outdated AS refresh_due,
    s.keep_days,
    s.kept_from,
    (SELECT max(c.committed_at) FROM tb_private.changes AS c) AS last_change_at,
    CASE WHEN p.is_pinned THEN p.as_of END AS pinned_day
FROM tb_private.settings AS s CROSS JOIN tb_private.published AS p;

COMMENT ON VIEW tb.settings IS 'One row: the active settings, and the published day.';
COMMENT ON COLUMN tb.settings.timezone IS 'The zone in which days begin and end.';
COMMENT ON COLUMN tb.settings.decay IS 'An active day weighs decay to the power of minus its age.';
COMMENT ON COLUMN tb.settings.period_days IS 'The length of the periods that interest change compares.';
COMMENT ON COLUMN tb.settings.history_days IS 'How many days the features look back.';
COMMENT ON COLUMN tb.settings.published_day IS 'The day that the last refresh published; null before the first.';
COMMENT ON COLUMN tb.settings.refreshed_at IS 'When the last refresh ran.';
COMMENT ON COLUMN tb.settings.refresh_due IS 'Whether data or settings have changed since then.';
COMMENT ON COLUMN tb.settings.keep_days IS 'Retention: how many days of counts to keep. Null keeps all.';
COMMENT ON COLUMN tb.settings.kept_from IS 'The first day whose counts are still stored; null while nothing is pruned.';
COMMENT ON COLUMN tb.settings.last_change_at IS
'When the counts last changed. As known_at, it gives them as they are now.';
COMMENT ON COLUMN tb.settings.pinned_day IS
'The published day if the last refresh was given as_of, and otherwise null. `feast materialize` keeps that day.';
