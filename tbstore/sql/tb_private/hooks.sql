-- An application registers a step by adding a routine named on_EVENT_APPLICATION, so that core SQL need not name it.
--   on_refresh_*(new_day date): a procedure that runs in the refresh, after the core features are published.
--   on_erase_*(erased_items text[]): a procedure that runs in an erasure, after the users' rows and items are deleted.
--   on_prune_*(INOUT min_kept_days integer): a procedure that can raise the number of days that retention keeps.
CREATE OR REPLACE VIEW tb_private.hooks AS
SELECT
    split_part(p.proname, '_', 2) AS event,
    'tb_private.' || quote_ident(p.proname) AS routine
FROM pg_proc AS p
INNER JOIN pg_namespace AS n ON p.pronamespace = n.oid
WHERE n.nspname = 'tb_private' AND starts_with(p.proname, 'on_')
ORDER BY p.proname;
