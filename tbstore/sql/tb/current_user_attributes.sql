-- What is valid from today counts as of tomorrow, so that is the day with the current values.
-- The colon keeps AT TIME ZONE from reading a name such as CET as a fixed offset.
CREATE OR REPLACE VIEW tb.current_user_attributes AS
SELECT
    h.user_id,
    clock.today AS as_of,
    h.attributes,
    h.user_key
FROM tb_private.user_attribute_history AS h
CROSS JOIN (SELECT (now() AT TIME ZONE (':' || s.timezone))::date AS today FROM tb_private.settings AS s) AS clock
WHERE h.removed_in IS null AND clock.today + 1 BETWEEN h.first_day AND h.last_day;

COMMENT ON VIEW tb.current_user_attributes IS 'tb.user_attributes as JSON and with user_key, as Feast serves it.';
COMMENT ON COLUMN tb.current_user_attributes.as_of IS 'Today. What is valid from today is included.';
COMMENT ON COLUMN tb.current_user_attributes.attributes IS 'All of the user''s values that are not null, by name.';
