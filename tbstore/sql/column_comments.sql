-- Describes the columns that mean the same in every view of tb. A view's own file describes the others.
DO $$
DECLARE
    target record;
BEGIN
    FOR target IN
        SELECT c.oid::regclass AS view_name, a.attname, descriptions.description
        FROM (VALUES
            ('user_id', 'The user''s id, as text.'),
            ('user_key', 'The user''s salted 64-bit key in this store.'),
            ('event_type', 'The kind of event, in lower case.'),
            ('item', 'What the event was about, or (none).'),
            ('pair_key', 'The key of the (event type, item) pair in this store.'),
            ('day', 'The day, in the store''s time zone.'),
            ('as_of', 'The day that the values are for. Only earlier days count.'),
            ('events', 'The number of events.'),
            ('value', 'The sum of the events'' values.'),
            ('first_day', 'The day of the user''s first event.'),
            ('days_since_first', 'The age of the first event.'),
            ('days_since_last', 'The age of the last event, however long ago.'),
            ('active_days', 'Days with any event in the window.'),
            ('interests', 'Distinct (event type, item) pairs in the window.'),
            ('source', 'The name of the source, such as web or app.'),
            ('load_id', 'The id of the load.'),
            ('frequency', 'Active days in the history window.'),
            ('intensity', 'Active days, each weighted by decay to the power of minus its age.'),
            ('recency', 'Days since the last active day.'),
            ('abs_long', 'Active days in the last period, less those in the whole window.'),
            ('abs_short', 'Active days in the last period, less those in the period before.'),
            ('rel_long_pos', 'The rate of activity in the last period over that in the whole window.'),
            ('rel_long_neg', 'The inverse of rel_long_pos.'),
            ('rel_short_pos', 'The rate of activity in the last period over that in the period before.'),
            ('rel_short_neg', 'The inverse of rel_short_pos.')
        ) AS descriptions (name, description)
        JOIN pg_attribute AS a ON a.attname = descriptions.name
        JOIN pg_class AS c ON c.oid = a.attrelid AND c.relnamespace = 'tb'::regnamespace
        JOIN tb_private.sql_files AS f ON f.name = 'tb.' || c.relname
        WHERE col_description(c.oid, a.attnum) IS NULL
    LOOP
        EXECUTE format('COMMENT ON COLUMN %s.%I IS %L', target.view_name, target.attname, target.description);
    END LOOP;
END
$$;
