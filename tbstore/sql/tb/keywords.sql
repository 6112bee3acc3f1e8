CREATE OR REPLACE VIEW tb.keywords AS
SELECT keyword FROM tb.keyword_pairs
UNION
SELECT keyword FROM tb_private.keyword_vocabulary
UNION
SELECT context AS keyword FROM tb_private.keyword_edges
WHERE NOT built
UNION
SELECT keyword FROM tb_private.keyword_edges
WHERE NOT built
UNION
SELECT keyword FROM tb_private.keyword_ads;

COMMENT ON VIEW tb.keywords IS 'The vocabulary: every keyword in the events, the ads, or a loaded graph or list.';
COMMENT ON COLUMN tb.keywords.keyword IS 'The keyword.';
