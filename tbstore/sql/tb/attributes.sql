CREATE OR REPLACE VIEW tb.attributes AS
SELECT
    name,
    kind
FROM tb_private.attributes;

COMMENT ON VIEW tb.attributes IS 'The properties and measures that a load, a source or a push has declared.';
COMMENT ON COLUMN tb.attributes.name IS 'Its key in tb.events.attributes, and its column in a push.';
COMMENT ON COLUMN tb.attributes.kind IS 'property (text) or measure (a number).';
