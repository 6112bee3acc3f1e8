-- Only a table's owner may attach to it, so this runs with the owner's privileges.
-- Unlike CREATE ... PARTITION OF, ATTACH PARTITION does not block readers.
CREATE OR REPLACE PROCEDURE tb_private.add_partition(day date)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET datestyle = 'ISO' AS $$
DECLARE
    month timestamp := date_trunc('month', day::timestamp);
    name text := 'tb_private.counts_' || to_char(month, 'YYYY_MM');
BEGIN
    IF to_regclass(name) IS NULL THEN
        EXECUTE format('CREATE TABLE %s (LIKE tb_private.counts)', name);
        EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', name);  -- For logical replication.
        EXECUTE format(
            'ALTER TABLE tb_private.counts ATTACH PARTITION %s FOR VALUES FROM (%L) TO (%L)',
            name, month::date, (month + interval '1 month')::date
        );
    END IF;
END
$$;

REVOKE ALL ON PROCEDURE tb_private.add_partition FROM public;
