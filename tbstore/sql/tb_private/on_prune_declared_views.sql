CREATE OR REPLACE PROCEDURE tb_private.on_prune_declared_views(INOUT min_kept_days integer)
LANGUAGE plpgsql AS $$
BEGIN
    min_kept_days := greatest(
        min_kept_days, (SELECT max(lookback_days) FROM tb_private.view_definitions WHERE retired_at IS NULL)
    );
END
$$;
