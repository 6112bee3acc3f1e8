-- Deletes every pair that no user has: nothing links one that a replaced or deduplicated load left to its user.
-- `items` has further candidates on input, and on output the items that the store no longer has.
CREATE OR REPLACE PROCEDURE tb_private.erase_orphan_items(INOUT items text[])
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    orphan_keys integer[];
    remaining_items text[];
BEGIN
    IF to_regclass('pg_catalog.pg_dist_partition') IS NULL THEN
        orphan_keys := array(
            SELECT pair_key FROM tb_private.pairs AS p
            WHERE NOT EXISTS (SELECT 1 FROM tb_private.activity AS a WHERE a.pair_key = p.pair_key)
        );
    ELSE  -- Citus refuses that anti-join, so it reads all activity.
        orphan_keys := array(
            SELECT pair_key FROM tb_private.pairs EXCEPT SELECT DISTINCT pair_key FROM tb_private.activity
        );
    END IF;
    items := items || array(SELECT item FROM tb_private.pairs WHERE pair_key = ANY(orphan_keys));
    CALL tb_private.delete_orphan_pairs(orphan_keys);
    remaining_items := array(SELECT item FROM tb_private.pairs WHERE item = ANY(items));
    remaining_items := remaining_items || array(SELECT item FROM tb_private.pushed_events WHERE item = ANY(items));
    items := array(SELECT unnest(items) EXCEPT SELECT unnest(remaining_items || '(none)'::text));
END
$$;
