-- noqa: disable=all
{% set compiler = import_compiler("model_input_sql") %}
CREATE OR REPLACE VIEW tb.campaign_event_inputs AS
SELECT
    f.user_id, f.campaign, f.event_type, (SELECT day FROM tb.published_day) AS as_of,
    f.{{ compiler.EVENT_INPUT_LABELS | join(", f.") }}, f.user_key
-- In a lateral call, a join on user_id would not filter the users before their inputs are computed.
FROM {{ inlined.tb.campaign_event_inputs_at("published.day") }} AS f;

COMMENT ON VIEW tb.campaign_event_inputs IS
'The built-in model inputs that a campaign has for each of up to five event types. They are computed at the read.';
COMMENT ON COLUMN tb.campaign_event_inputs.campaign IS 'The campaign''s name.';
{{ compiler.build_comments("tb.campaign_event_inputs", compiler.EVENT_INPUT_LABELS, "Input: event_type ") }}
