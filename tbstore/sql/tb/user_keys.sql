CREATE OR REPLACE FUNCTION tb.user_keys(user_ids text[])
RETURNS bigint[] LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    salt bytea := (SELECT s.salt FROM tb_private.settings AS s);
BEGIN
    RETURN array(SELECT tb_private.compute_user_key(id, salt) FROM unnest(user_ids) AS id);
END
$$;

COMMENT ON FUNCTION tb.user_keys IS 'The keys of these users. On Citus, a filter on one key goes to one shard.';
