-- The caller holds the write lock, so change ids are in commit order.
CREATE OR REPLACE FUNCTION tb_private.begin_change()
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    new_change_id integer := (SELECT coalesce(max(change_id), 0) + 1 FROM tb_private.changes);
BEGIN
    CALL tb_private.prepare_rollup_updates();
    INSERT INTO tb_private.changes VALUES (new_change_id, 'infinity');
    RETURN new_change_id;
END
$$;
