CREATE OR REPLACE VIEW tb.feature_definitions AS
SELECT
    v.name AS view_name,
    v.version,
    c.name AS column_name,
    c.feature,
    c.data_type,
    c.parameters AS definition,
    c.description,
    c.fingerprint,
    v.is_current,
    v.applied_at,
    v.retired_at
FROM tb.feature_views AS v
CROSS JOIN
    LATERAL jsonb_to_recordset(v.columns)
        AS c (name text, feature text, data_type text, parameters jsonb, description text, fingerprint text);

COMMENT ON VIEW tb.feature_definitions IS 'Each column of each version of the declared views.';
COMMENT ON COLUMN tb.feature_definitions.view_name IS 'The view''s name in the schema tb_features.';
COMMENT ON COLUMN tb.feature_definitions.version IS 'The view''s version, from 1.';
COMMENT ON COLUMN tb.feature_definitions.column_name IS 'The column, such as spend_30d.';
COMMENT ON COLUMN tb.feature_definitions.feature IS 'The declared feature that gives it, such as spend.';
COMMENT ON COLUMN tb.feature_definitions.data_type IS 'Its Postgres type.';
COMMENT ON COLUMN tb.feature_definitions.definition IS 'The feature''s keys, with this column''s window.';
COMMENT ON COLUMN tb.feature_definitions.description IS 'The feature''s description.';
COMMENT ON COLUMN tb.feature_definitions.fingerprint IS 'Changes between versions if the column''s definition does.';
COMMENT ON COLUMN tb.feature_definitions.is_current IS 'False once the version is replaced or dropped.';
COMMENT ON COLUMN tb.feature_definitions.applied_at IS 'When the version was applied.';
COMMENT ON COLUMN tb.feature_definitions.retired_at IS 'When it was replaced or dropped.';
