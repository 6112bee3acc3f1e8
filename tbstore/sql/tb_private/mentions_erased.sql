-- Returns whether free text has the id of any erased user, or one of known_values, as a run of whole tokens.
-- Erased ids are known only as keys, so each run of up to 16 tokens is hashed. A token is a word or one symbol.
CREATE OR REPLACE FUNCTION tb_private.mentions_erased(content text, known_values text[])
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    unescaped text := replace(content, '''''', '''');  -- As in a SQL literal.
    phrases text[];
    phrase_keys bigint[];
BEGIN
    IF NOT EXISTS (SELECT 1 FROM tb_private.erased_users) THEN
        RETURN false;
    END IF;
    IF content ~ '%[0-9A-Fa-f]{2}' THEN
        unescaped := unescaped || ' ' || tb_private.decode_percent_escapes(content);
    END IF;
    phrases := array(
        SELECT DISTINCT array_to_string(runs.tokens[:token_count], '')
        FROM (
            SELECT array_agg(token[1]) OVER (ORDER BY position ROWS BETWEEN CURRENT ROW AND 15 FOLLOWING) AS tokens
            FROM regexp_matches(unescaped, '[[:alnum:]]+|.', 'g') WITH ORDINALITY AS matches (token, position)
        ) AS runs, generate_series(1, cardinality(runs.tokens)) AS token_count
        WHERE runs.tokens[1] <> ' ' AND runs.tokens[token_count] <> ' '
    );
    -- The value of a partition can have any number of tokens.
    phrases := phrases || array(
        SELECT tb_private.decode_percent_escapes(value[1]) FROM regexp_matches(content, '=([^/\\]+)', 'g') AS value
    );
    phrase_keys := tb.user_keys(phrases);
    RETURN EXISTS (SELECT 1 FROM tb_private.erased_users WHERE user_key = ANY(phrase_keys))
        OR EXISTS (SELECT lower(unnest(known_values)) INTERSECT SELECT lower(unnest(phrases)))
        -- A value of over 16 tokens, or one whose quotes were not escaped.
        OR EXISTS (
            SELECT 1 FROM unnest(known_values) AS value
            WHERE (length(value) > 16 OR strpos(value, '''') > 0)
                AND (strpos(unescaped, value) > 0 OR strpos(content, value) > 0)
        );
END
$$;
