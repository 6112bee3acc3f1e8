-- Serializes loads, unloads and refreshes, so that an overlap check still holds when its load commits,
-- and every part of a refresh sees the same data. This lock mode blocks no reader.
-- It has the owner's privileges, because any privilege that allows this lock would let a loader destroy the salt.
CREATE OR REPLACE PROCEDURE tb_private.acquire_write_lock()
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    LOCK TABLE tb_private.settings IN SHARE ROW EXCLUSIVE MODE;
END
$$;

REVOKE ALL ON PROCEDURE tb_private.acquire_write_lock FROM public;
