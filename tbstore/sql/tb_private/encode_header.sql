-- The header of tb.packed_activity. Days are from 1970, so 16 bits last until 2149.
CREATE OR REPLACE FUNCTION tb_private.encode_header(pair_key integer, last_day date, days varbit)
RETURNS bytea LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN int8send(pair_key::bigint << 32 | ((last_day - date '1970-01-01')::bigint << 16) | length(days));
