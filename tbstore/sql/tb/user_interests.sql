CREATE OR REPLACE VIEW tb.user_interests AS
SELECT
    user_id,
    as_of,
    event_type,
    item,
    frequency,
    intensity,
    recency,
    abs_long,
    abs_short,
    rel_long_pos,
    rel_long_neg,
    rel_short_pos,
    rel_short_neg,
    pair_key,
    user_key
FROM tb_private.published_users
WHERE interests > 0;

COMMENT ON VIEW tb.user_interests IS
'Each active user''s features as parallel arrays, highest intensity first, as of the last refresh.';
