-- Updates the rollups that read attributes, after those of each of user_keys changed from the day in first_days on.
CREATE OR REPLACE PROCEDURE tb_private.update_attribute_rollups(user_keys bigint[], first_days date[])
LANGUAGE plpgsql AS $$
DECLARE
    first_day date := (SELECT min(day) FROM unnest(first_days) AS day);
    -- An entity that is first seen on a pruned day would be deleted, and not recomputed.
    kept_days date[] := array(SELECT greatest(day, tb_private.kept_from()) FROM unnest(first_days) AS day);
    items text[];
    item_days date[];
BEGIN
    IF EXISTS (
        SELECT 1 FROM tb_private.view_definitions WHERE retired_at IS NULL AND 'attributes' = ANY(rollup_dependencies)
    ) THEN
        CALL tb_private.find_user_items(user_keys, first_day, items, item_days);
        CALL tb_private.update_rollups('attributes', coalesce(user_keys, '{}'), kept_days, items, item_days);
    END IF;
END
$$;
