-- The SQL form of tbstore.utils.ids.normalize_id, for ids that were stored as a user passed them.
CREATE OR REPLACE FUNCTION tb_private.normalize_id(raw_id text)
RETURNS text LANGUAGE sql STABLE PARALLEL SAFE
RETURN regexp_replace(
    btrim(CASE WHEN getdatabaseencoding() = 'UTF8' THEN normalize(raw_id) ELSE raw_id END, E' \t\r\n'),
    '^(-?(0|[1-9][0-9]*))[.]0$', '\1'
);
