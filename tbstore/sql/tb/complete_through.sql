CREATE OR REPLACE FUNCTION tb.complete_through()
RETURNS date LANGUAGE sql STABLE
RETURN tb.watermark();

COMMENT ON FUNCTION tb.complete_through IS 'The last complete day of the store: tb.watermark with no event types.';
