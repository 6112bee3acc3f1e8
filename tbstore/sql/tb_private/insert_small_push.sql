-- Stores a few validated events in one round trip, and returns how many were new.
-- It writes nothing and returns null if the push needs more than that, or was validated with outdated `settings`.
CREATE OR REPLACE FUNCTION tb_private.insert_small_push(
    pushed_rows json, settings jsonb, max_pending_events bigint, max_clock_skew interval
)
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET timezone = 'UTC' AS $$
DECLARE
    store record;
    pushed tb_private.pushed_events;
    new_events tb_private.pushed_events[] := '{}';
    last_change_id integer;
    arrival timestamptz;
    accepted integer := 0;
BEGIN
    PERFORM tb_private.begin_push();
    SELECT s.timezone, s.kept_from, s.salt INTO store FROM tb_private.settings AS s;
    IF settings ->> 'timezone' <> store.timezone
        OR (settings ->> 'kept_from')::date IS DISTINCT FROM store.kept_from
        OR settings -> 'attribute_kinds' <> (
            SELECT coalesce(jsonb_object_agg(name, kind), '{}') FROM tb_private.attributes
        )
    THEN
        RETURN NULL;
    END IF;
    IF settings -> 'currencies' <> '[]' THEN
        IF (SELECT jsonb_agg(label) @> (settings -> 'currencies') FROM tb_private.push_currencies) IS NOT true THEN
            RETURN NULL;
        END IF;
    END IF;
    last_change_id := (SELECT coalesce(max(change_id), 0) FROM tb_private.changes);

    FOR pushed IN SELECT * FROM json_populate_recordset(NULL::tb_private.pushed_events, pushed_rows) LOOP
        pushed.user_key := tb_private.compute_user_key(pushed.user_id, store.salt);
        -- The look-up does not wait for a refresh that has deleted the row, as ON CONFLICT would.
        CONTINUE WHEN EXISTS (
            SELECT 1 FROM tb_private.pushed_events AS p
            WHERE (p.user_key, p.event_id, p.pair_hash) = (pushed.user_key, pushed.event_id, pushed.pair_hash)
        );
        IF EXISTS (SELECT 1 FROM tb_private.erased_users AS e WHERE e.user_key = pushed.user_key)
            OR tb_private.estimate_pending_events(pushed.user_key) >= max_pending_events
        THEN
            RETURN NULL;
        END IF;
        PERFORM FROM tb_private.event_id_filters AS f
        WHERE f.user_key = pushed.user_key AND position(substr(int8send(pushed.event_id), 5) IN f.hashes) > 0 LIMIT 1;
        IF found THEN
            RETURN NULL;
        END IF;
        new_events := new_events || pushed;
    END LOOP;

    arrival := clock_timestamp();
    FOREACH pushed IN ARRAY new_events LOOP
        IF pushed.event_time > arrival AND pushed.event_time <= arrival + max_clock_skew THEN
            PERFORM set_config('timezone', store.timezone, true);
            pushed.event_time := arrival;
            pushed.day := arrival::date;
        END IF;
        INSERT INTO tb_private.pushed_events (
            user_key, event_id, pair_hash, user_id, event_type, item, event_time, day, value, attributes,
            received_at, checked_change_id
        )
        VALUES (
            pushed.user_key, pushed.event_id, pushed.pair_hash, pushed.user_id, pushed.event_type, pushed.item,
            pushed.event_time, pushed.day, pushed.value, pushed.attributes, arrival, last_change_id
        )
        ON CONFLICT DO NOTHING;
        accepted := accepted + found::integer;
    END LOOP;
    PERFORM tb_private.finish_push(accepted, 0, json_array_length(pushed_rows) - accepted);
    RETURN accepted;
END
$$;
