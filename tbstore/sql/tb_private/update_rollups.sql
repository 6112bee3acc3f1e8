-- Recomputes the declared views' rollups for each of user_keys and of items, from the day at the same index on.
-- With null user_keys it rebuilds them. `dependency` restricts it to the rollups that read the catalogue or attributes.
-- No rollup has an entry after last_stored_day. The caller holds the write lock.
CREATE OR REPLACE PROCEDURE tb_private.update_rollups(
    dependency text DEFAULT null, user_keys bigint[] DEFAULT null, user_days date[] DEFAULT null,
    items text[] DEFAULT null, item_days date[] DEFAULT null, last_stored_day date DEFAULT 'infinity'
)
LANGUAGE plpgsql SET jit = off SET work_mem = '64MB' AS $$
DECLARE
    rollup record;
    scope record;
    update_statement text;
BEGIN
    FOR rollup IN
        SELECT rollup_name AS name, is_by_user FROM tb_private.view_definitions
        WHERE retired_at IS NULL AND (dependency IS NULL OR dependency = ANY(rollup_dependencies)) ORDER BY rollup_name
    LOOP
        update_statement := format(
            'CALL tb_rollups.%I($1::%s[], $2, $3, $4)',
            'update_' || rollup.name, CASE WHEN rollup.is_by_user THEN 'bigint' ELSE 'text' END
        );
        IF user_keys IS NULL THEN
            EXECUTE update_statement USING null::text[], null::date[], null::date, null::date;
            CALL tb_private.analyze_rollups(rollup.name);
            CONTINUE;
        END IF;
        -- In two groups, so that a few late events do not make the others' update scan old partitions.
        FOR scope IN
            SELECT array_agg(key) AS keys, array_agg(day) AS days, min(day) AS first_day
            FROM (
                SELECT *, day >= max(day) OVER () - 7 AS is_recent FROM unnest(
                    CASE WHEN rollup.is_by_user THEN user_keys::text[] ELSE items END,
                    CASE WHEN rollup.is_by_user THEN user_days ELSE item_days END
                ) AS changed (key, day)
            ) AS classified GROUP BY is_recent
        LOOP
            EXECUTE update_statement USING scope.keys, scope.days, scope.first_day, last_stored_day;
        END LOOP;
    END LOOP;
END
$$;
