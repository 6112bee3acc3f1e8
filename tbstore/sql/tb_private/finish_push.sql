-- Records a push's totals, in its transaction.
CREATE OR REPLACE FUNCTION tb_private.finish_push(accepted bigint, skipped bigint, deduplicated bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF accepted > 0 AND NOT EXISTS (SELECT 1 FROM tb_private.sources WHERE source = 'push') THEN
        INSERT INTO tb_private.sources VALUES ('push') ON CONFLICT DO NOTHING;
    END IF;
    PERFORM tb_private.analyze_pushed_events();
    -- The counter is sharded into slots, so that concurrent pushes rarely wait for the same row lock.
    INSERT INTO tb_private.push_totals AS t
    VALUES (pg_backend_pid() % 64, finish_push.accepted, finish_push.skipped, finish_push.deduplicated)
    ON CONFLICT (slot) DO UPDATE SET accepted = t.accepted + excluded.accepted, skipped = t.skipped + excluded.skipped,
        deduplicated = t.deduplicated + excluded.deduplicated;
END
$$;
