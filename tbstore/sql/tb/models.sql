CREATE OR REPLACE VIEW tb.models AS
SELECT
    kind,
    name,
    version,
    trained_at,
    settings,
    figures,
    parameters,
    (settings ->> 'known_at')::timestamptz AS known_at
FROM tb_private.models;

COMMENT ON VIEW tb.models IS 'Every version of every model, as plain data.';
COMMENT ON COLUMN tb.models.kind IS 'The kind of model, such as campaign or keywords.';
COMMENT ON COLUMN tb.models.name IS 'The name of the campaign, or of the shared model.';
COMMENT ON COLUMN tb.models.version IS 'Counts from 1 for each name.';
COMMENT ON COLUMN tb.models.trained_at IS 'When it was stored.';
COMMENT ON COLUMN tb.models.settings IS 'Its training options.';
COMMENT ON COLUMN tb.models.figures IS 'Its evaluation metrics.';
COMMENT ON COLUMN tb.models.parameters IS 'Its fitted parameters.';
COMMENT ON COLUMN tb.models.known_at IS 'The known_at that gives the counts that it was trained on.';
