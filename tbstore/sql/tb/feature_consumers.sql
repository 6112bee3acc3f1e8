-- A model lists the columns that it reads in its settings, as {"declared_features": {VIEW: {COLUMN: FINGERPRINT}}}.
CREATE OR REPLACE VIEW tb.feature_consumers AS
SELECT
    v.key AS view_name,
    c.key AS column_name,
    'model' AS kind,
    campaign.name,
    c.value #>> '{}' AS fingerprint
FROM tb_private.campaigns AS campaign
INNER JOIN tb_private.models AS m ON campaign.model_id = m.model_id
CROSS JOIN LATERAL jsonb_each(m.settings -> 'declared_features') AS v
CROSS JOIN LATERAL jsonb_each(v.value) AS c
UNION
-- A dependency on a function, or on a whole row, has no column.
SELECT
    used.view_name,
    a.attname::text,
    'sql',
    coalesce(r.ev_class::regclass::text, pg_describe_object(d.classid, d.objid, 0)),
    null
FROM (
    SELECT
        'pg_class'::regclass AS classid,
        oid,
        relname::text AS view_name
    FROM pg_class
    WHERE relnamespace = 'tb_features'::regnamespace
    UNION ALL
    SELECT
        'pg_proc'::regclass,
        oid,
        left(proname, -3)
    FROM pg_proc
    WHERE pronamespace = 'tb_features'::regnamespace
) AS used
INNER JOIN pg_depend AS d ON used.classid = d.refclassid AND used.oid = d.refobjid AND d.deptype = 'n'
LEFT JOIN pg_rewrite AS r ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
LEFT JOIN pg_attribute AS a
    ON used.classid = 'pg_class'::regclass AND used.oid = a.attrelid AND d.refobjsubid = a.attnum
WHERE r.ev_class IS DISTINCT FROM used.oid;

COMMENT ON VIEW tb.feature_consumers IS 'The models, and the SQL views and functions, that read declared features.';
COMMENT ON COLUMN tb.feature_consumers.view_name IS 'The declared view.';
COMMENT ON COLUMN tb.feature_consumers.column_name IS 'Its column; null if the consumer can read any.';
COMMENT ON COLUMN tb.feature_consumers.kind IS 'model or sql.';
COMMENT ON COLUMN tb.feature_consumers.name IS 'The name of the model''s campaign, or of the SQL object.';
COMMENT ON COLUMN tb.feature_consumers.fingerprint IS 'For a model, that of the column when it was trained.';
