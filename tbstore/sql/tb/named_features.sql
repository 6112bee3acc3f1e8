CREATE OR REPLACE VIEW tb.named_features AS
SELECT
    f.*,
    i.name,
    i.category
FROM tb.features AS f
LEFT JOIN tb.items AS i ON f.item = i.item;

COMMENT ON VIEW tb.named_features IS 'tb.features with each item''s name and category.';
COMMENT ON COLUMN tb.named_features.name IS 'The item''s name.';
COMMENT ON COLUMN tb.named_features.category IS 'Its deepest category.';
