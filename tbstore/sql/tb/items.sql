CREATE OR REPLACE VIEW tb.items AS
SELECT
    item,
    name,
    category
FROM tb_private.item_names;

COMMENT ON VIEW tb.items IS 'The catalogue. Join it to any view that has an item.';
COMMENT ON COLUMN tb.items.name IS 'The item''s name.';
COMMENT ON COLUMN tb.items.category IS 'Its deepest category, as a path such as Home > Lighting.';
