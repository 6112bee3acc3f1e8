CREATE OR REPLACE VIEW tb.publications AS
SELECT
    refreshed_at,
    as_of
FROM tb_private.publications;

COMMENT ON VIEW tb.publications IS 'Each refresh, and the day that it published.';
COMMENT ON COLUMN tb.publications.refreshed_at IS 'When the refresh ran.';
