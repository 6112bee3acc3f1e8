-- An INSERT never uses parallel workers, but a query inside a function that it calls does.
-- EXECUTE plans with the day and the settings as constants.
CREATE OR REPLACE FUNCTION tb_private.pack_users_in_parallel(new_day date)
RETURNS SETOF tb_private.published_users LANGUAGE plpgsql STABLE
SET parallel_tuple_cost = 0 AS $$
BEGIN
    RETURN QUERY EXECUTE $sql$ SELECT * FROM {{ tb_private.pack_users("$1") }} AS f $sql$ USING new_day;
END
$$;
