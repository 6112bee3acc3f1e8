CREATE OR REPLACE VIEW tb.backlog AS
SELECT
    (SELECT coalesce(sum(p.events), 0) FROM tb_private.pushed_events AS p) AS pushed_events,
    (
        SELECT count(*) FROM tb_private.erased_users AS e
        WHERE e.user_key IN (
            SELECT k.user_key FROM tb_private.external_keys AS k
            UNION ALL
            SELECT unnest(f.pending_user_keys) FROM tb_private.saved_files AS f
        )
    ) AS unfinished_erasures;

COMMENT ON VIEW tb.backlog IS 'One row: pending work.';
COMMENT ON COLUMN tb.backlog.pushed_events IS 'Pushed events that no refresh has loaded yet.';
COMMENT ON COLUMN tb.backlog.unfinished_erasures IS
'Erased users who may still be in an external store or a saved file.';
