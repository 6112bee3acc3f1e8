-- Replaces the value of each load option with its salted hash. A value that is already a hash stays as it is.
-- Loads compare options in this form, so that a file is still recognized after an erasure has redacted its options.
CREATE OR REPLACE FUNCTION tb_private.hash_options(options jsonb, salt bytea)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(key, CASE
            WHEN value #>> '{}' ~ '^redacted:[0-9a-f]{64}$' THEN value #>> '{}'
            ELSE 'redacted:' || encode(sha256(salt || convert_to(value::text, 'UTF8')), 'hex')
        END), '{}')
        FROM jsonb_each(options)
    );
END
$$;
