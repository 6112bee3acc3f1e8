-- Estimates a user's pending events from the index pushed_events_sample, which has one event in 8,192.
-- An exact counter would cost every push a write for each of its users.
CREATE OR REPLACE FUNCTION tb_private.estimate_pending_events(pushing_user_key bigint)
RETURNS bigint LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
    RETURN (
        SELECT 8192 * coalesce(sum(events), 0) FROM tb_private.pushed_events
        WHERE (~user_key) = (~pushing_user_key) AND (event_id # pair_hash) & 8191 = 0
    );
END
$$;
