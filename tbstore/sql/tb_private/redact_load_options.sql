-- Hashes each option, such as `where`, that names an erased user or one of known_values. A null only_load means all.
CREATE OR REPLACE PROCEDURE tb_private.redact_load_options(only_load integer, known_values text[])
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    salt bytea := (SELECT s.salt FROM tb_private.settings AS s);
    stored record;
    content text;
BEGIN
    FOR stored IN
        SELECT DISTINCT key, value FROM tb_private.load_files, jsonb_each(options)
        WHERE only_load IS NULL OR load_id = only_load
    LOOP
        -- Properties and measures are objects, whose JSON text would escape characters of an id.
        content := (
            SELECT string_agg(leaf #>> '{}', ' ')
            FROM jsonb_path_query(stored.value, 'strict $.** ? (@.type() == "string")') AS leaf
        );
        IF tb_private.mentions_erased(content, known_values) THEN
            UPDATE tb_private.load_files
            SET options = options || tb_private.hash_options(jsonb_build_object(stored.key, stored.value), salt)
            WHERE options -> stored.key = stored.value;
        END IF;
    END LOOP;
END
$$;
