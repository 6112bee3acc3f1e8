-- The materialized views of tb, and their retired versions. An upgrade keeps one while a user's view reads it.
CREATE OR REPLACE VIEW tb_private.materialized_views AS
SELECT
    f.name,
    c.oid::regclass AS relation,
    n.nspname = 'tb_private' AS is_retired
FROM pg_class AS c
INNER JOIN pg_namespace AS n ON c.relnamespace = n.oid
INNER JOIN tb_private.sql_files AS f ON f.name = 'tb.' || split_part(c.relname, '_retired_', 1)
WHERE c.relkind = 'm' AND n.nspname IN ('tb', 'tb_private');
