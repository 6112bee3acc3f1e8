-- Deletes those of pair_keys that no user has. An item can be personal data, such as a search query.
CREATE OR REPLACE PROCEDURE tb_private.delete_orphan_pairs(pair_keys integer[])
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    first_kept date := (SELECT coalesce(kept_from, '-infinity') FROM tb_private.settings);
    -- Separate from the DELETE, because Citus cannot modify a reference table from a distributed one.
    used_keys integer[] := array(
        SELECT pair_key FROM tb_private.activity WHERE pair_key = ANY(pair_keys)
        UNION
        -- A row that was loaded as a duplicate has no activity, but an unload can restore it.
        SELECT pair_key FROM tb_private.counts
        WHERE pair_key = ANY(pair_keys) AND removed_in IS NOT NULL AND day >= first_kept
    );
BEGIN
    DELETE FROM tb_private.pairs WHERE pair_key = ANY(pair_keys) AND pair_key <> ALL(used_keys);
END
$$;
