-- Defines tb.user_attributes and tb.user_attributes_at with a column for each attribute.
-- Only their owner can replace them, so this has the owner's privileges. Analysts' views survive a new attribute,
-- because its column is appended, and the function returns the view's row type.
CREATE OR REPLACE PROCEDURE tb_private.define_user_attribute_view()
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
DECLARE
    attribute_names text[] := array(SELECT name FROM tb_private.user_attribute_types);
    dropped_positions smallint[] := array(
        SELECT attnum FROM pg_attribute
        WHERE attrelid = to_regclass('tb.user_attributes') AND attnum > 1 AND attname <> ALL(attribute_names)
    );
    grants text[];
    dropped record;
    select_list text;
    query text;
    statement text;
BEGIN
    IF cardinality(dropped_positions) > 0 THEN
        CALL tb_private.drop_user_attribute_view(grants);
    END IF;
    -- A view cannot lose a column in place. If it could not be dropped, the column stays, renamed and null.
    FOR dropped IN
        SELECT attname, '_dropped_' || attnum AS placeholder FROM pg_attribute
        WHERE attrelid = to_regclass('tb.user_attributes') AND attnum = ANY(dropped_positions) AND attname ~ '^[a-z]'
    LOOP
        EXECUTE format('ALTER VIEW tb.user_attributes RENAME %I TO %I', dropped.attname, dropped.placeholder);
    END LOOP;

    SELECT concat('h.user_id', string_agg(
        format(
            ', (h.attributes ->> %L)::%s AS %1$I',
            coalesce(t.name, c.attname), coalesce(c.atttypid, t.data_type::regtype)::regtype
        ),
        '' ORDER BY c.attnum, t.position
    ))
    INTO select_list
    FROM tb_private.user_attribute_types AS t FULL JOIN (
        SELECT attname::text COLLATE "default", attnum, atttypid FROM pg_attribute
        WHERE attrelid = to_regclass('tb.user_attributes') AND attnum > 1
    ) AS c ON c.attname = t.name;
    EXECUTE format(
        $sql$ CREATE OR REPLACE VIEW tb.user_attributes AS SELECT %s FROM tb.current_user_attributes AS h $sql$,
        select_list
    );

    query := format($sql$
        SELECT %s FROM tb.user_attribute_history AS h
        WHERE $1 BETWEEN h.first_day AND h.last_day AND CASE
            WHEN $2 IS NULL THEN h.known_until IS NULL ELSE h.known_from <= $2 AND (h.known_until > $2) IS NOT false
        END
    $sql$, select_list);
    statement := 'CREATE OR REPLACE FUNCTION tb.user_attributes_at(day date, known_at timestamptz DEFAULT null) '
        || 'RETURNS SETOF tb.user_attributes STABLE PARALLEL SAFE LANGUAGE %s AS %L';
    IF to_regclass('pg_catalog.pg_dist_partition') IS NULL THEN
        EXECUTE format(statement, 'sql', query);
    ELSE  -- Citus refuses a SQL function that reads a sharded table.
        EXECUTE format(statement, 'plpgsql', format('BEGIN RETURN QUERY %s; END', query));
    END IF;

    FOREACH statement IN ARRAY coalesce(grants, '{}') LOOP
        EXECUTE statement;
    END LOOP;
    COMMENT ON VIEW tb.user_attributes IS 'Each user''s current attributes, with a column for each attribute.';
    COMMENT ON COLUMN tb.user_attributes.user_id IS 'The user''s id, as text.';
    COMMENT ON FUNCTION tb.user_attributes_at IS
    'The columns of tb.user_attributes as of a day, from the rows that were valid before it. '
    'With known_at, only what had been loaded by then counts.';
END
$$;

REVOKE ALL ON PROCEDURE tb_private.define_user_attribute_view FROM public;

CALL tb_private.define_user_attribute_view();
