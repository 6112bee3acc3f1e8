CREATE OR REPLACE FUNCTION tb_private.compute_user_key(user_id text, salt bytea)
RETURNS bigint LANGUAGE sql STABLE PARALLEL SAFE
RETURN ('x' || encode(substr(sha256(salt || convert_to(user_id, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint;
