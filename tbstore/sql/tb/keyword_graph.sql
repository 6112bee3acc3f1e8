CREATE OR REPLACE VIEW tb.keyword_graph AS
SELECT
    context,
    keyword
FROM tb_private.keyword_edges
WHERE NOT built
UNION ALL
SELECT
    e.context,
    e.keyword
FROM tb_private.keyword_edges AS e
WHERE
    e.built
    AND EXISTS (SELECT 1 FROM tb_private.keyword_edges WHERE built)  -- Lets most stores skip the vocabulary's union.
    AND e.context IN (SELECT k.keyword FROM tb.keywords AS k)
    AND e.keyword IN (SELECT k.keyword FROM tb.keywords AS k);

COMMENT ON VIEW tb.keyword_graph IS 'Directed edges. Every keyword also matches itself, and matching takes one step.';
COMMENT ON COLUMN tb.keyword_graph.context IS 'The keyword of a search.';
COMMENT ON COLUMN tb.keyword_graph.keyword IS 'A keyword whose ads match that search.';
