-- Call it before the first write of a transaction that updates the rollups. Their queries join tables, which Citus
-- can do only if each worker's shards were written over one connection.
CREATE OR REPLACE PROCEDURE tb_private.prepare_rollup_updates()
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT 1 FROM tb_private.view_definitions WHERE retired_at IS NULL) THEN
        SET LOCAL citus.multi_shard_modify_mode = sequential;
    END IF;
END
$$;
