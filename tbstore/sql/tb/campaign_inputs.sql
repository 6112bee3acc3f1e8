-- noqa: disable=all
{% set compiler = import_compiler("model_input_sql") %}
CREATE OR REPLACE VIEW tb.campaign_inputs AS
SELECT
    f.user_id, f.campaign, (SELECT day FROM tb.published_day) AS as_of,
    f.statistics_day, f.{{ compiler.INPUT_LABELS | join(", f.") }}, f.user_key
-- In a lateral call, a join on user_id would not filter the users before their inputs are computed.
-- Nor would it with a further join here, which would exceed from_collapse_limit.
FROM {{ inlined.tb.campaign_inputs_at("published.day") }} AS f;

COMMENT ON VIEW tb.campaign_inputs IS
'The built-in model inputs of each known user in each scored campaign. They are computed at the read.';
COMMENT ON COLUMN tb.campaign_inputs.campaign IS 'The campaign''s name.';
COMMENT ON COLUMN tb.campaign_inputs.statistics_day IS
'The day of the item statistics in use. If it is null, so are the inputs of popularity and of related items.';
{{ compiler.build_comments("tb.campaign_inputs", compiler.INPUT_LABELS, "Input: ") }}
