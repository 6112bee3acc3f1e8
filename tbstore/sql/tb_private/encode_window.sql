-- The bit string of one active day in the window before as_of. Its first bit is as_of, which is never set.
CREATE OR REPLACE FUNCTION tb_private.encode_window(day date, as_of date, history_days integer)
RETURNS bit LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN ('1' || repeat('0', history_days))::"bit" >> (as_of - day);
