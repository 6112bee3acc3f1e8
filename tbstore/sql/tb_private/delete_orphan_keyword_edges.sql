-- Deletes built edges whose keywords have left the vocabulary. A keyword can be personal data.
CREATE OR REPLACE PROCEDURE tb_private.delete_orphan_keyword_edges()
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT 1 FROM tb_private.keyword_edges WHERE built) THEN
        RETURN;
    END IF;
    DELETE FROM tb_private.keyword_edges AS e
    WHERE NOT EXISTS (SELECT 1 FROM tb.keyword_graph AS g WHERE g.context = e.context AND g.keyword = e.keyword);
    IF FOUND THEN
        ANALYZE tb_private.keyword_edges;  -- The planner's statistics hold samples.
    END IF;
END
$$;
