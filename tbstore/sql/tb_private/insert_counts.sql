-- Inserts pg_temp.new_counts, which has the columns of tb_private.counts, for the users in pg_temp.new_user_ids.
-- It is the SQL form of a load's bulk COPY, for rows that are already in the database.
CREATE OR REPLACE PROCEDURE tb_private.insert_counts()
LANGUAGE plpgsql AS $$
DECLARE
    new_day date;
    user_count bigint;
BEGIN
    ANALYZE pg_temp.new_counts (user_key, pair_key, day, removed_in), pg_temp.new_user_ids (user_key);
    FOR new_day IN SELECT DISTINCT day FROM pg_temp.new_counts LOOP
        CALL tb_private.add_partition(new_day);
    END LOOP;
    INSERT INTO tb_private.counts SELECT * FROM pg_temp.new_counts;

    DELETE FROM pg_temp.new_counts WHERE removed_in IS NOT NULL;
    UPDATE tb_private.segments AS s SET events = s.events + added.events, is_changed = true
    FROM (SELECT segment_id, sum(events) AS events FROM pg_temp.new_counts GROUP BY segment_id) AS added
    WHERE s.segment_id = added.segment_id;

    CREATE TEMPORARY TABLE new_activity AS
    SELECT user_key, pair_key, max(day) AS last_day, tb_private.encode_days(array_agg(day), min(day), max(day)) AS days
    FROM pg_temp.new_counts GROUP BY user_key, pair_key;
    CREATE TEMPORARY TABLE new_users AS
    SELECT user_key, user_id, max(day) AS last_day, tb_private.encode_days(array_agg(day), min(day), max(day)) AS days
    FROM pg_temp.new_counts JOIN pg_temp.new_user_ids USING (user_key) GROUP BY user_key, user_id;
    CALL tb_private.merge_activity(user_count);
    DROP TABLE pg_temp.new_counts, pg_temp.new_user_ids, pg_temp.new_activity, pg_temp.new_users;
END
$$;
