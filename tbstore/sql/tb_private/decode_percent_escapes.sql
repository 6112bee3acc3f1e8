-- Decodes %XX, as in the name of a Hive partition. A run of escapes that is not UTF-8 text stays as it is.
CREATE OR REPLACE FUNCTION tb_private.decode_percent_escapes(content text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    part text[];
    decoded text := '';
BEGIN
    FOR part IN SELECT regexp_matches(content, '((?:%[0-9A-Fa-f]{2})+)|([^%]+|%)', 'g') LOOP
        BEGIN
            decoded := decoded || coalesce(part[2], convert_from(decode(replace(part[1], '%', ''), 'hex'), 'UTF8'));
        EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
            decoded := decoded || part[1];
        END;
    END LOOP;
    RETURN decoded;
END
$$;
