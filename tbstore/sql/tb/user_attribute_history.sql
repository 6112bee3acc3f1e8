-- The planner removes an outer join whose column is not read.
CREATE OR REPLACE VIEW tb.user_attribute_history AS
SELECT
    h.user_key,
    h.user_id,
    h.first_day,
    h.last_day,
    added.committed_at AS known_from,
    removed.committed_at AS known_until,
    h.attributes
FROM tb_private.user_attribute_history AS h
LEFT JOIN tb_private.changes AS added ON h.added_in = added.change_id
LEFT JOIN tb_private.changes AS removed ON h.removed_in = removed.change_id;

COMMENT ON VIEW tb.user_attribute_history IS
'Each version of each user''s attributes. The rows that are known at one time do not overlap for a user.';
COMMENT ON COLUMN tb.user_attribute_history.first_day IS 'The first day as of which the values hold.';
COMMENT ON COLUMN tb.user_attribute_history.last_day IS 'The last such day, or infinity.';
COMMENT ON COLUMN tb.user_attribute_history.known_from IS 'When the load or unload that added the row committed.';
COMMENT ON COLUMN tb.user_attribute_history.known_until IS 'When the row was superseded; null if it is current.';
COMMENT ON COLUMN tb.user_attribute_history.attributes IS 'All of the user''s values that are not null, by name.';
