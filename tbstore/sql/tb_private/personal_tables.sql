-- Every table with personal data has a user_key, so erasure and export cover new tables automatically.
CREATE OR REPLACE VIEW tb_private.personal_tables AS
SELECT c.relname::text AS name
FROM pg_class AS c
INNER JOIN pg_namespace AS n ON c.relnamespace = n.oid
INNER JOIN pg_attribute AS a ON c.oid = a.attrelid
WHERE n.nspname = 'tb_private' AND c.relkind IN ('r', 'p') AND NOT c.relispartition AND a.attname = 'user_key';
