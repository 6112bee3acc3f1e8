CREATE OR REPLACE VIEW tb.user_attribute_types AS
SELECT
    name,
    data_type
FROM tb_private.user_attribute_types
ORDER BY position;

COMMENT ON VIEW tb.user_attribute_types IS 'The user attributes that have been loaded.';
COMMENT ON COLUMN tb.user_attribute_types.name IS 'Its column in tb.user_attributes.';
COMMENT ON COLUMN tb.user_attribute_types.data_type IS 'text, float8, boolean or date.';
