CREATE OR REPLACE VIEW tb.sources AS
SELECT
    source,
    scheduled,
    max(complete_through) AS complete_through,
    open_day
FROM tb.watermarks
GROUP BY source, scheduled, open_day;

COMMENT ON VIEW tb.sources IS 'Each source of events, and how far its data is complete.';
COMMENT ON COLUMN tb.sources.scheduled IS 'Whether a refresh waits for this source.';
COMMENT ON COLUMN tb.sources.complete_through IS 'Its last complete day.';
COMMENT ON COLUMN tb.sources.open_day IS 'Its first day that was loaded before it ended, and is still open.';
