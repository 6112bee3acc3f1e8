-- The items that the users have from first_day on, and the first day of each. Null if no rollup is by item.
CREATE OR REPLACE PROCEDURE tb_private.find_user_items(
    user_keys bigint[], first_day date, INOUT items text[], INOUT item_days date[]
)
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
BEGIN
    IF EXISTS (SELECT 1 FROM tb_private.view_definitions WHERE retired_at IS NULL AND NOT is_by_user) THEN
        SELECT array_agg(item), array_agg(day) INTO items, item_days FROM (
            SELECT c.item, min(c.day) AS day FROM tb.loaded_counts AS c
            WHERE c.user_key = ANY(user_keys) AND c.day >= greatest(first_day, tb_private.kept_from()) GROUP BY c.item
        ) AS user_items;
    END IF;
END
$$;
