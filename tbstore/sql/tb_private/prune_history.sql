-- Removes the whole months that retention no longer covers. tb_private.drop_pruned_partitions then frees their space.
CREATE OR REPLACE PROCEDURE tb_private.prune_history()
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    min_kept_days integer;
    hook text;
    watermark date;
    first_kept date;
    emptied_pairs integer[];
BEGIN
    CALL tb_private.acquire_write_lock();
    CALL tb_private.prepare_rollup_updates();
    min_kept_days := (SELECT greatest(keep_days, history_days) FROM tb.settings);
    FOR hook IN SELECT routine FROM tb_private.hooks WHERE event = 'prune' LOOP
        EXECUTE format('CALL %s($1)', hook) INTO min_kept_days USING min_kept_days;
    END LOOP;
    -- Never past the watermark, whatever day was published by hand.
    watermark := tb.watermark();
    SELECT date_trunc(
        'month', (least(published_day, watermark + 1) - min_kept_days)::timestamp
    )
    INTO first_kept FROM tb.settings WHERE num_nulls(keep_days, published_day, watermark) = 0;
    IF NOT EXISTS (SELECT 1 FROM tb_private.segments WHERE day < first_kept) THEN
        RETURN;
    END IF;
    -- A wrong date can advance a watermark and be corrected later, but a prune cannot be undone.
    IF (
        SELECT count(DISTINCT day) FILTER (WHERE day >= first_kept) < 7
            AND coalesce(sum(events) FILTER (WHERE day >= first_kept), 0) < 0.2 * sum(events)
        FROM tb.daily_volume
    ) THEN
        RAISE WARNING 'nothing was pruned: from % on there are under 7 days with events and a fifth of all', first_kept;
        RETURN;
    END IF;

    UPDATE tb_private.settings SET kept_from = first_kept;
    CALL tb_private.pin_retention();
    DELETE FROM tb_private.segments WHERE day < first_kept;
    DELETE FROM tb_private.event_id_filters WHERE last_day < first_kept;
    -- A row stays, with no days, while superseded counts of a kept day refer to it.
    UPDATE tb_private.activity SET last_day = NULL, days = '' WHERE last_day < first_kept;
    WITH deleted AS (
        DELETE FROM tb_private.activity AS a WHERE last_day IS NULL AND NOT EXISTS (
            SELECT 1 FROM tb_private.counts AS c
            WHERE (c.user_key, c.pair_key) = (a.user_key, a.pair_key) AND c.day >= first_kept
        ) RETURNING pair_key
    )
    SELECT array_agg(DISTINCT pair_key) INTO emptied_pairs FROM deleted;
    DELETE FROM tb_private.users AS u
    WHERE last_day IS NULL AND NOT EXISTS (SELECT 1 FROM tb_private.activity AS a WHERE a.user_key = u.user_key);
    CALL tb_private.delete_orphan_pairs(emptied_pairs);
    UPDATE tb_private.activity SET days = rtrim(substring(days FOR last_day - first_kept + 1)::text, '0')::varbit
    WHERE last_day - length(days) + 1 < first_kept;
    -- A user keeps their first day, and the last of their pruned days, from which days_since_last counts.
    UPDATE tb_private.users
    SET days = substring(days FOR greatest(0, last_day - first_kept + 1)
        + position(B'1' IN substring(days FROM greatest(0, last_day - first_kept + 1) + 1)))
    WHERE bit_count(substring(days FROM last_day - first_kept + 2)) > 1;
    CALL tb_private.update_rollups();
END
$$;
