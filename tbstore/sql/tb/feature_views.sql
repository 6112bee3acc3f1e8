CREATE OR REPLACE VIEW tb.feature_views AS
SELECT
    name,
    version,
    retired_at IS null AS is_current,
    (definition ->> 'realtime')::boolean AS is_realtime,
    definition,
    inputs,
    columns,
    origin,
    applied_at,
    retired_at,
    rollup_name
FROM tb_private.view_definitions;

COMMENT ON VIEW tb.feature_views IS 'Each version of each declared view. tb.feature_definitions has its columns.';
COMMENT ON COLUMN tb.feature_views.name IS 'The view''s name in the schema tb_features.';
COMMENT ON COLUMN tb.feature_views.version IS 'Counts from 1 for each name.';
COMMENT ON COLUMN tb.feature_views.is_current IS 'False once the version is replaced or dropped.';
COMMENT ON COLUMN tb.feature_views.is_realtime IS 'Whether its windows end at the moment of the read.';
COMMENT ON COLUMN tb.feature_views.definition IS 'Its table in the TOML file.';
COMMENT ON COLUMN tb.feature_views.inputs IS 'The properties, measures and user attributes that it uses.';
COMMENT ON COLUMN tb.feature_views.columns IS 'The name, type and definition of each column.';
COMMENT ON COLUMN tb.feature_views.origin IS 'The file that declared it; null if Python objects did.';
COMMENT ON COLUMN tb.feature_views.applied_at IS 'When the version was applied.';
COMMENT ON COLUMN tb.feature_views.retired_at IS 'When it was replaced or dropped.';
COMMENT ON COLUMN tb.feature_views.rollup_name IS 'Its table in the schema tb_rollups.';
