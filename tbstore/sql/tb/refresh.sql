-- Only rows change here, and no relation is swapped or dropped. So readers take no lock that this holds:
-- they see the old day until the commit, and the whole new one after it.
CREATE OR REPLACE PROCEDURE tb.refresh(as_of date DEFAULT null)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET enable_memoize = off  -- Looking pairs up through that cache is slower than a hash join.
SET default_statistics_target = 5 AS $$  -- A concurrent refresh analyzes every column of a temporary copy.
DECLARE
    complete_day date;
    new_day date;
    open_day date;
    waiting_source text;
    loaded_events bigint;
    duplicate_events bigint;
    started_at timestamptz;
    last_load integer;
    hook text;
BEGIN
    CALL tb_private.acquire_write_lock();
    -- A caller that reads the counts on other connections commits the pushed events first, and sets this.
    IF current_setting('tbstore.pushes_loaded', true) IS DISTINCT FROM 'true' THEN
        CALL tb_private.load_pushed_events(loaded_events, duplicate_events);
    END IF;
    complete_day := tb.watermark();
    new_day := coalesce(refresh.as_of, complete_day + 1);
    SELECT min(s.open_day) FILTER (WHERE s.open_day > coalesce(complete_day, '-infinity')),
        min(s.source) FILTER (WHERE s.scheduled AND s.complete_through IS NULL)
    INTO open_day, waiting_source FROM tb.sources AS s;
    IF new_day IS NULL AND waiting_source IS NOT NULL THEN
        new_day := tb_private.get_published_day();
    END IF;
    IF new_day IS NULL AND open_day IS NOT NULL THEN
        RAISE 'no day is complete: % was loaded before it ended', open_day USING HINT =
            format('Load it again when it is over, or declare it complete: tbstore complete %s', open_day);
    ELSIF new_day IS NULL AND waiting_source IS NOT NULL THEN
        RAISE 'no day is complete: the scheduled source % has none', quote_literal(waiting_source)
            USING HINT = 'Load its events, or stop waiting for it: tbstore source NAME --unscheduled';
    ELSIF new_day IS NULL AND (SELECT p.as_of IS NULL FROM tb_private.published AS p) THEN
        RAISE 'the store holds no events' USING HINT = 'Load some first: tbstore load FILE';
    ELSIF NOT isfinite(new_day) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'as_of must be a day';
    ELSIF refresh.as_of IS NULL AND waiting_source IS NOT NULL THEN
        RAISE WARNING 'the published day stays %, because the scheduled source % has no complete day',
            new_day, quote_literal(waiting_source);
    ELSIF open_day < new_day THEN
        RAISE WARNING '% is still open, so its features are from part of a day', open_day;
    ELSIF new_day > complete_day + 1 THEN
        RAISE WARNING 'events are complete only through %, so features as of % count the days between as inactive',
            complete_day, new_day;
    END IF;

    CALL tb_private.pin_settings();
    PERFORM tb_private.check_retention(new_day - history_days, kept_from) FROM tb.settings;
    SELECT clock_timestamp(), coalesce(max(load_id), 0) INTO started_at, last_load FROM tb_private.loads;
    UPDATE tb_private.published SET as_of = new_day, is_pinned = refresh.as_of IS NOT NULL,
        refreshed_at = started_at, last_load_id = last_load, outdated = false;
    INSERT INTO tb_private.publications SELECT started_at, new_day WHERE new_day IS NOT NULL;
    DELETE FROM tb_private.published_users;
    IF to_regclass('pg_catalog.pg_dist_partition') IS NULL THEN
        INSERT INTO tb_private.published_users SELECT * FROM tb_private.pack_users_in_parallel(new_day);
    ELSE  -- Citus packs each shard's users where they are.
        EXECUTE $sql$ INSERT INTO tb_private.published_users
            SELECT * FROM {{ tb_private.pack_users("$1") }} AS f $sql$
        USING new_day;
    END IF;
    IF refresh.as_of IS NOT NULL AND NOT EXISTS (SELECT 1 FROM tb.user_interests) THEN
        RAISE WARNING 'the history window before % holds no events, so the features are empty', new_day;
    END IF;
    ANALYZE tb_private.published_users (user_key, user_id, interests);
    CALL tb_private.refresh_lapsed_users(new_day);
    FOR hook IN SELECT routine FROM tb_private.hooks WHERE event = 'refresh' LOOP
        EXECUTE format('CALL %s($1)', hook) USING new_day;
    END LOOP;
    CALL tb_private.refresh_materialized_view('tb.item_stats');
END
$$;

REVOKE ALL ON PROCEDURE tb.refresh FROM public;

COMMENT ON PROCEDURE tb.refresh IS
'Publishes the day after the last complete one, or as_of, atomically. It blocks no reader.';
