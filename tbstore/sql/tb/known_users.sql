-- With user_key in both halves, Citus runs the union, and any filter on it, on the workers.
CREATE OR REPLACE VIEW tb.known_users AS
SELECT * FROM tb.active_users
UNION ALL
SELECT
    u.user_id,
    (SELECT p.as_of FROM tb_private.published AS p) AS as_of,
    u.first_day,
    (SELECT p.as_of FROM tb_private.published AS p) - u.first_day AS days_since_first,
    (SELECT p.as_of FROM tb_private.published AS p) - u.last_day AS days_since_last,
    0 AS active_days,
    0::bigint AS events,
    0::float8 AS value,
    0 AS interests,
    u.user_key
FROM tb_private.published_lapsed_users AS u;

COMMENT ON VIEW tb.known_users IS 'tb.user_stats with user_key, as Feast serves it.';
