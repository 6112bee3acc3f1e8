-- New readers of the counts queue behind a DROP that waits for a slow one, hence the lock timeout.
CREATE OR REPLACE PROCEDURE tb_private.drop_pruned_partitions()
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    pruned regclass;
BEGIN
    CALL tb_private.acquire_write_lock();
    SET LOCAL lock_timeout = '200ms';
    FOR pruned IN
        SELECT c.oid FROM pg_inherits AS i JOIN pg_class AS c ON c.oid = i.inhrelid, tb_private.settings AS s
        WHERE i.inhparent = 'tb_private.counts'::regclass AND to_date(right(c.relname, 7), 'YYYY_MM') < s.kept_from
    LOOP
        EXECUTE format('DROP TABLE %s', pruned);
    END LOOP;
END
$$;

REVOKE ALL ON PROCEDURE tb_private.drop_pruned_partitions FROM public;
