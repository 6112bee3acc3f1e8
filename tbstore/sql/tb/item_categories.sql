CREATE OR REPLACE VIEW tb.item_categories AS
SELECT
    item,
    category,
    depth
FROM tb_private.item_categories;

COMMENT ON VIEW tb.item_categories IS 'Each item with every category that holds it, at every level.';
COMMENT ON COLUMN tb.item_categories.category IS 'The category, as a path such as Home > Lighting.';
COMMENT ON COLUMN tb.item_categories.depth IS 'Its level; 1 is the top.';
