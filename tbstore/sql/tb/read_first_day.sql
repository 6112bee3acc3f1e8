-- In PL/pgSQL, so that on Citus a query on the coordinator's tables can call it.
CREATE OR REPLACE FUNCTION tb.read_first_day(user_key bigint, known_at timestamptz)
RETURNS date LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
DECLARE
    stored_day date := (SELECT u.first_day FROM tb.stored_users AS u WHERE u.user_key = $1);
BEGIN
    -- A first day that has been pruned cannot be recomputed.
    IF $2 IS NOT NULL AND (stored_day < tb_private.kept_from()) IS NOT true THEN
        stored_day := (
            SELECT min(h.day) FROM tb.count_history AS h
            WHERE h.user_key = $1 AND (h.known_from <= $2 OR $2 >= ANY(h.event_arrivals))
                AND (h.known_until > $2) IS NOT false
        );
    END IF;
    RETURN least(stored_day, (
        SELECT min(p.day) FROM tb.pending_events AS p WHERE p.user_key = $1 AND (p.received_at > $2) IS NOT true
    ));
END
$$;

COMMENT ON FUNCTION tb.read_first_day IS 'The day of one user''s first event, loaded or pushed, for real-time views.';
