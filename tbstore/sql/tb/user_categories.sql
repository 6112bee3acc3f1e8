CREATE OR REPLACE VIEW tb.user_categories AS
SELECT
    user_id,
    as_of,
    event_type,
    category,
    frequency,
    intensity,
    recency,
    abs_long,
    abs_short,
    rel_long_pos,
    rel_long_neg,
    rel_short_pos,
    rel_short_neg,
    user_key
FROM tb_private.published_categories;

COMMENT ON VIEW tb.user_categories IS
'Each active user''s category features as parallel arrays, highest intensity first, as of the last refresh.';
COMMENT ON COLUMN tb.user_categories.category IS 'The categories, as paths such as Home > Lighting.';
