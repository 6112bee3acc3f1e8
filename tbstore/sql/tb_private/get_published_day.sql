-- For a query that must reference no table, because Citus would send it, and the functions that it calls, to a worker.
CREATE OR REPLACE FUNCTION tb_private.get_published_day()
RETURNS date LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN (SELECT as_of FROM tb_private.published);
END
$$;
