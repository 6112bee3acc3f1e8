-- Removes the name of a file that has no events, or had only erased users', if it names one. Its digest identifies it.
-- Other names stay: loads match a new version of a file by name, and a date in a name can equal a numeric id.
-- A null only_load means all.
CREATE OR REPLACE PROCEDURE tb_private.redact_file_names(only_load integer, segment_ids integer[], known_values text[])
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    emptied record;
BEGIN
    FOR emptied IN
        SELECT f.load_id, f.file_number, f.name
        FROM tb_private.load_files AS f
        LEFT JOIN tb_private.file_segments AS r USING (load_id, file_number)
        LEFT JOIN tb_private.segments AS s USING (segment_id)
        WHERE (only_load IS NULL OR f.load_id = only_load) AND f.name <> '(redacted)'
        GROUP BY f.load_id, f.file_number
        HAVING count(s.segment_id) = 0 OR (sum(s.events) = 0 AND bool_or(s.segment_id = ANY(segment_ids)))
    LOOP
        IF tb_private.mentions_erased(emptied.name, known_values) THEN
            UPDATE tb_private.load_files SET name = '(redacted)'
            WHERE (load_id, file_number) = (emptied.load_id, emptied.file_number);
        END IF;
    END LOOP;
END
$$;
