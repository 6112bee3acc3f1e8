CREATE OR REPLACE VIEW tb.keyword_ads AS
SELECT
    ad,
    keyword,
    increment
FROM tb_private.keyword_ads;

COMMENT ON VIEW tb.keyword_ads IS 'The keywords that each ad bids on.';
COMMENT ON COLUMN tb.keyword_ads.ad IS 'The ad''s id, as text.';
COMMENT ON COLUMN tb.keyword_ads.keyword IS 'A keyword that it bids on.';
COMMENT ON COLUMN tb.keyword_ads.increment IS 'What it adds to its bid, or takes off, if a profile has the keyword.';
