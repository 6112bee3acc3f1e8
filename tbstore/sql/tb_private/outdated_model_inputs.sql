-- The columns that an active model reads and that have since been changed or dropped. Such a model must not score.
CREATE OR REPLACE VIEW tb_private.outdated_model_inputs AS
SELECT
    campaign.name AS campaign,
    v.key AS view_name,
    c.key AS column_name
FROM tb_private.campaigns AS campaign
INNER JOIN tb_private.models AS m ON campaign.model_id = m.model_id
CROSS JOIN LATERAL jsonb_each(m.settings -> 'declared_features') AS v
CROSS JOIN LATERAL jsonb_each_text(v.value) AS c
WHERE (v.key, c.key, c.value) NOT IN (
    SELECT
        d.view_name,
        d.column_name,
        d.fingerprint
    FROM tb.feature_definitions AS d
    CROSS JOIN tb.settings AS s
    -- An interest-change column also depends on two settings, which its fingerprint does not cover.
    WHERE
        d.is_current
        AND (
            d.definition -> 'change' IS null
            OR m.settings -> 'features'
            @> jsonb_build_object('period_days', s.period_days, 'history_days', s.history_days)
        )
    UNION ALL
    SELECT
        'user_attributes',
        a.name,
        a.data_type
    FROM tb.user_attribute_types AS a
);
