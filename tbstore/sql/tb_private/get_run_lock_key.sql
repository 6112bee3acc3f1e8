-- The key of the advisory lock that a scheduled run holds: "tbrn" in ASCII.
CREATE OR REPLACE FUNCTION tb_private.get_run_lock_key()
RETURNS bigint LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN 1952608878;
