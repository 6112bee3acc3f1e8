-- An item whose one category is the id of a tree node takes that node's path. Where no item points into the
-- tree like that, the nodes themselves are the items, as when pages are tagged with topics.
CREATE OR REPLACE PROCEDURE tb_private.derive_catalogue()
LANGUAGE plpgsql AS $$
BEGIN
    CALL tb_private.prepare_rollup_updates();
    CREATE TEMPORARY TABLE item_paths ON COMMIT DROP AS
    SELECT i.item, i.name, coalesce(n.levels, i.levels) AS levels, n.node IS NOT NULL AS in_tree
    FROM tb_private.items AS i LEFT JOIN tb_private.tree_nodes AS n ON i.levels = ARRAY[n.node];

    INSERT INTO pg_temp.item_paths
    SELECT n.node, n.levels[cardinality(n.levels)], n.levels FROM tb_private.tree_nodes AS n
    WHERE NOT EXISTS (SELECT 1 FROM pg_temp.item_paths WHERE in_tree)
        AND NOT EXISTS (SELECT 1 FROM tb_private.items AS i WHERE i.item = n.node);

    DELETE FROM tb_private.item_names;
    INSERT INTO tb_private.item_names
    SELECT item, name, nullif(array_to_string(levels, ' > '), '') FROM pg_temp.item_paths;

    DELETE FROM tb_private.item_categories;
    INSERT INTO tb_private.item_categories
    SELECT item, array_to_string(levels[:depth], ' > '), depth
    FROM pg_temp.item_paths, generate_subscripts(levels, 1) AS depth;

    CALL tb_private.update_rollups('catalogue');
    UPDATE tb_private.published SET outdated = true;
END
$$;
