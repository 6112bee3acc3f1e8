-- Shifts a bit string so that it starts `later` days later, and pads it with zeros to `total` bits.
CREATE OR REPLACE FUNCTION tb_private.align_days(days varbit, later integer, total integer)
RETURNS varbit LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (days || repeat('0', total - length(days))::varbit) >> later;
