CREATE OR REPLACE PROCEDURE tb_private.on_refresh_keywords(new_day date)
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    CALL tb_private.delete_orphan_keyword_edges();
    IF NOT EXISTS (SELECT 1 FROM tb_private.keyword_settings) THEN
        RETURN;
    END IF;
    DELETE FROM tb_private.published_keyword_users;
    DELETE FROM tb_private.published_user_keywords;
    -- EXECUTE plans with the day as a constant.
    EXECUTE $sql$ INSERT INTO tb_private.published_keyword_users
        SELECT user_key, $1, searches, impressions, clicks, click_rate
        FROM {{ tb.keyword_user_stats_at("$1") }} AS f $sql$
        USING new_day;
    EXECUTE $sql$ INSERT INTO tb_private.published_user_keywords
        SELECT user_key, keyword, $1, recency, searches, impressions, clicks
        FROM {{ tb.user_keywords_at("$1") }} AS f $sql$
        USING new_day;
    ANALYZE tb_private.published_keyword_users (user_key), tb_private.published_user_keywords (user_key, keyword);
    CALL tb_private.refresh_materialized_view('tb.keyword_stats');
    CALL tb_private.refresh_materialized_view('tb.keyword_lift');
END
$$;
