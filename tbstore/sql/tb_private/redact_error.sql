-- A message that names an erased user may also quote the rest of their row, so only its step's name is kept.
CREATE OR REPLACE FUNCTION tb_private.redact_error(message text, known_values text[])
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT tb_private.mentions_erased(substr(message, strpos(message, ': ') + 1), known_values) THEN
        RETURN message;
    END IF;
    RETURN split_part(message, ': ', 1) || ': The message is not stored, because it may name an erased user.';
END
$$;
