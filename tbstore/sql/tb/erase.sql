CREATE OR REPLACE PROCEDURE tb.erase(user_ids text[], opted_out boolean DEFAULT false)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    keys bigint[] := tb.user_keys(user_ids);
    has_events boolean;
    erased_ids text[];
    erased_items text[];
    erased_counts jsonb;
    affected_segments integer[];
    user_items text[];
    item_days date[];
    personal_table text;
    hook text;
BEGIN
    CALL tb_private.acquire_write_lock();
    CALL tb_private.prepare_rollup_updates();
    -- Pushes do not take the write lock. One that has checked erased_users must commit before this erasure.
    LOCK TABLE tb_private.pushed_events, tb_private.feast_rows IN SHARE ROW EXCLUSIVE MODE;
    INSERT INTO tb_private.erased_users (user_key, opted_out)
    SELECT unnest(keys), erase.opted_out ON CONFLICT DO NOTHING;
    -- An imported erasure list has no ids, so every step below works from the keys.
    keys := keys || array(SELECT user_key FROM tb_private.erased_users WHERE is_pending);
    UPDATE tb_private.erased_users SET is_pending = false WHERE is_pending;

    erased_ids := array(SELECT user_id FROM tb_private.users WHERE user_key = ANY(keys));
    erased_ids := erased_ids || array(SELECT user_id FROM tb_private.user_attribute_history WHERE user_key = ANY(keys));
    has_events := cardinality(erased_ids) > 0;
    erased_ids := erased_ids || user_ids;
    erased_items := array(SELECT DISTINCT item FROM tb_private.pushed_events WHERE user_key = ANY(keys));

    -- A separate statement, or Citus would run the UPDATE on another connection, and the totals below would not see it.
    erased_counts := (
        SELECT jsonb_agg(erased) FROM (
            SELECT segment_id, sum(CASE WHEN removed_in IS NULL THEN events ELSE 0 END) AS events
            FROM tb_private.counts WHERE user_key = ANY(keys) GROUP BY segment_id
        ) AS erased
    );
    UPDATE tb_private.segments AS s SET events = s.events - erased.events
    FROM jsonb_to_recordset(erased_counts) AS erased (segment_id integer, events bigint)
    WHERE s.segment_id = erased.segment_id;
    affected_segments := array(SELECT segment_id FROM jsonb_to_recordset(erased_counts) AS e (segment_id integer));

    CALL tb_private.find_user_items(keys, '-infinity', user_items, item_days);
    FOR personal_table IN SELECT name FROM tb_private.personal_tables WHERE name <> 'erased_users' LOOP
        EXECUTE format('DELETE FROM tb_private.%I WHERE user_key = ANY($1)', personal_table) USING keys;
    END LOOP;
    DELETE FROM tb_private.feast_rows WHERE other_user_keys && keys;
    CALL tb_private.update_rollups(
        null, keys, array_fill('-infinity'::date, ARRAY[cardinality(keys)]), user_items, item_days
    );

    CALL tb_private.erase_orphan_items(erased_items);
    CALL tb_private.erase_saved_tables(keys, erased_items);
    CALL tb_private.queue_external_erasures(keys, erased_items);
    CALL tb_private.redact_runs(erased_ids || erased_items);
    CALL tb_private.redact_load_options(null, erased_ids || erased_items);
    CALL tb_private.redact_file_names(null, affected_segments, erased_ids || erased_items);

    IF has_events OR cardinality(erased_items) > 0 THEN
        FOR hook IN SELECT routine FROM tb_private.hooks WHERE event = 'erase' LOOP
            EXECUTE format('CALL %s($1)', hook) USING erased_items;
        END LOOP;
        CALL tb_private.refresh_materialized_view(null);
        CALL tb_private.resample_text_statistics();
        CALL tb_private.analyze_rollups();
    END IF;
END
$$;

REVOKE ALL ON PROCEDURE tb.erase FROM public;

COMMENT ON PROCEDURE tb.erase IS
'Deletes users from every table and skips them in later loads. `tbstore erase` also clears external online stores.';
