-- Deletes the rows with one of user_keys or items from the datasets that were saved as tables through Feast.
CREATE OR REPLACE PROCEDURE tb_private.erase_saved_tables(user_keys bigint[], items text[])
LANGUAGE plpgsql AS $$
DECLARE
    salt bytea := (SELECT s.salt FROM tb_private.settings AS s);
    dataset record;
    dataset_column record;
BEGIN
    FOR dataset IN
        SELECT c.oid::regclass AS name, c.relreplident, pg_get_userbyid(c.relowner) = current_user AS is_own
        FROM pg_class AS c JOIN pg_description AS d ON (d.classoid, d.objoid, d.objsubid) = (c.tableoid, c.oid, 0)
        WHERE d.description = 'A dataset saved through tbstore' AND c.relkind = 'r' AND c.relpersistence <> 't'
    LOOP
        IF NOT (dataset.is_own OR tb_private.lock_plain_table(dataset.name)) THEN
            RAISE WARNING 'the erasure skipped the saved dataset %, which another role owns. Delete the rows there, '
                'or make % its owner and erase again', dataset.name, quote_ident(current_user);
            CONTINUE;
        END IF;
        IF dataset.is_own AND dataset.relreplident = 'd' THEN  -- Saved by 0.1.0. A publication would block deletes.
            EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', dataset.name);
        END IF;
        FOR dataset_column IN
            SELECT attname AS name, atttypid = 'text[]'::regtype AS is_array,
                attname = 'user_id' OR col_description(attrelid, attnum) = 'A user id' AS is_user
            FROM pg_attribute WHERE attrelid = dataset.name AND attnum > 0 AND NOT attisdropped
        LOOP
            IF dataset_column.is_user THEN
                EXECUTE format(
                    'DELETE FROM ONLY %1$s WHERE %2$I::text IN ('
                    'SELECT id FROM (SELECT DISTINCT %2$I::text AS id FROM ONLY %1$s OFFSET 0) AS ids '
                    'WHERE tb_private.compute_user_key(tb_private.normalize_id(id), $1) = ANY($2))',
                    dataset.name, dataset_column.name
                ) USING salt, user_keys;
            ELSIF dataset_column.name ~ '(^|__)(item|keyword)$' AND cardinality(items) > 0 THEN
                EXECUTE format(
                    'DELETE FROM ONLY %s WHERE %I%s', dataset.name, dataset_column.name,
                    CASE WHEN dataset_column.is_array THEN ' && $1' ELSE '::text = ANY($1)' END
                ) USING items;
            END IF;
        END LOOP;
    END LOOP;
END
$$;
