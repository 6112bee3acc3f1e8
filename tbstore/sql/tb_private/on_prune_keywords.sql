CREATE OR REPLACE PROCEDURE tb_private.on_prune_keywords(INOUT min_kept_days integer)
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT 1 FROM tb_private.keyword_settings) THEN
        min_kept_days := greatest(min_kept_days, 64);  -- The widest window of tb.user_keywords.
    END IF;
END
$$;
