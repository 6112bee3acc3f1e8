-- In PL/pgSQL, with a statement for each table, because Citus cannot combine the shards with the pending events.
CREATE OR REPLACE FUNCTION tb.read_user_presence(moment timestamptz, user_id text, known_at timestamptz DEFAULT null)
RETURNS TABLE (as_of timestamptz) LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 1 AS $$
DECLARE
    requested_key bigint := (tb.user_keys(ARRAY[$2]))[1];
    moment_day date := ($1 AT TIME ZONE (SELECT s.timezone FROM tb.settings AS s))::date;
    -- With known_at, a stored first day is valid only if its counts have been pruned.
    first_day_limit date := CASE WHEN $3 IS NULL THEN moment_day ELSE tb_private.kept_from() END;
BEGIN
    PERFORM FROM tb.users AS u WHERE u.user_key = requested_key AND u.first_day < first_day_limit;
    IF NOT found THEN
        PERFORM FROM tb.pending_events AS p
        WHERE p.user_id = $2 AND p.event_time < $1 AND (p.received_at > $3) IS NOT true LIMIT 1;
    END IF;
    IF NOT found THEN
        PERFORM FROM tb.count_history AS h
        WHERE h.user_key = requested_key AND h.day <= moment_day AND (h.last_event_at < $1 OR $1 > ANY(h.event_times))
            AND CASE WHEN $3 IS NULL THEN h.is_current
                ELSE (h.known_from <= $3 OR $3 >= ANY(h.event_arrivals)) AND (h.known_until > $3) IS NOT false END
        LIMIT 1;
    END IF;
    IF found THEN
        RETURN QUERY SELECT $1;
    END IF;
END
$$;

COMMENT ON FUNCTION tb.read_user_presence IS
'One row if the user has an event before the moment, loaded or pushed, and otherwise none.';
