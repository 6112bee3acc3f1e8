-- The aggregate tells the planner that there is one row.
CREATE OR REPLACE VIEW tb.published_day AS
SELECT max(as_of) AS day FROM tb_private.published;

COMMENT ON VIEW tb.published_day IS 'One row: the published day of tb.settings, in a form that is cheap to join.';
COMMENT ON COLUMN tb.published_day.day IS 'The day that the last refresh published; null before the first.';
