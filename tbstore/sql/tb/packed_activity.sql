-- No join to users, which would add half again to a bulk read.
CREATE OR REPLACE VIEW tb.packed_activity AS
SELECT
    user_key,
    last_day,
    tb_private.encode_header(pair_key, last_day, days) AS header,
    varbit_send(days) AS days,
    pair_key
FROM tb_private.activity
WHERE last_day IS NOT null;

COMMENT ON VIEW tb.packed_activity IS 'tb.activity as bytes, which string_agg can join for a bulk read.';
COMMENT ON COLUMN tb.packed_activity.last_day IS 'The last day with an event.';
COMMENT ON COLUMN tb.packed_activity.header IS
'Big-endian: pair_key in four bytes, then two each for last_day (in days from 1970) and the number of bits.';
COMMENT ON COLUMN tb.packed_activity.days IS 'The bit string, in the binary format of varbit.';
