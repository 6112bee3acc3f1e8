-- Records, as salted hashes, what only Python can delete: keys in external online stores, and rows of saved files.
CREATE OR REPLACE PROCEDURE tb_private.queue_external_erasures(user_keys bigint[], items text[])
LANGUAGE plpgsql AS $$
DECLARE
    item_keys bigint[] := tb.user_keys(items);
BEGIN
    DELETE FROM tb_private.external_keys AS k WHERE k.user_key IS NULL AND k.keys && items;
    -- Each store is searched as a whole, so one row with no key values stands for all its views.
    INSERT INTO tb_private.external_keys (external_view_id, user_key, keys)
    SELECT store.external_view_id, user_key, '{}'
    FROM (
        SELECT min(external_view_id) AS external_view_id FROM tb_private.external_views GROUP BY address, project
    ) AS store, unnest(user_keys) AS user_key;
    UPDATE tb_private.external_views SET pending_item_keys = pending_item_keys || item_keys;
    UPDATE tb_private.saved_files
    SET pending_user_keys = pending_user_keys || user_keys, pending_item_keys = pending_item_keys || item_keys;
END
$$;
