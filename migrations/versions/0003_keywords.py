"""Keyword events, the graph and ads, published keyword counts, profiles and their evaluation."""

from alembic import op

revision = "0003"
down_revision = "0002"

MARKET = """
-- Empty until keyword events are named.
CREATE TABLE tb_private.keyword_settings (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    search_event text NOT NULL,
    click_event text NOT NULL,
    impression_event text,
    conversion_event text,
    build_options jsonb NOT NULL DEFAULT '{}',  -- Those of the last build.
    graph_searches_before date,  -- Null unless the graph was built from searches.
    -- A running service compares this to learn that the vocabulary, the graph or the ads have changed.
    changed_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

CREATE TABLE tb_private.keyword_vocabulary (keyword text PRIMARY KEY);

CREATE TABLE tb_private.keyword_edges (
    context text,
    keyword text,
    built boolean NOT NULL DEFAULT false,  -- A loaded edge adds to the vocabulary, and a built one depends on it.
    PRIMARY KEY (context, keyword)
);

CREATE TABLE tb_private.keyword_ads (ad text, keyword text, increment float8 NOT NULL, PRIMARY KEY (keyword, ad));
"""

PUBLISHED = """
CREATE TABLE tb_private.published_keyword_users (
    user_key bigint PRIMARY KEY,
    as_of date NOT NULL,
    searches bigint NOT NULL,
    impressions bigint NOT NULL,
    clicks bigint NOT NULL,
    click_rate float8 NOT NULL
);

CREATE TABLE tb_private.published_user_keywords (
    user_key bigint,
    keyword text,
    as_of date NOT NULL,
    recency integer NOT NULL,
    searches bigint[] NOT NULL,
    impressions bigint[] NOT NULL,
    clicks bigint[] NOT NULL,
    PRIMARY KEY (user_key, keyword)
);

-- One row for each user, best keyword first, so that an online read is one look-up.
CREATE TABLE tb_private.keyword_profiles (
    user_key bigint PRIMARY KEY,
    as_of date NOT NULL,
    keywords text[] NOT NULL,
    gains float8[] NOT NULL
);

CREATE TABLE tb_private.keyword_evaluation (
    place integer PRIMARY KEY,
    method text NOT NULL,
    learner text,
    profile_size integer NOT NULL,
    cache_size integer,
    matched_share float8 NOT NULL,
    of_server_side float8,
    difference float8 NOT NULL,
    margin float8 NOT NULL,
    p_value float8 NOT NULL,
    revenue_gain float8 NOT NULL,
    headline boolean NOT NULL,
    first_day date NOT NULL,
    last_day date NOT NULL,
    users integer NOT NULL,
    clicks bigint NOT NULL,
    increment float8 NOT NULL
);
"""


def upgrade() -> None:
    op.execute(MARKET)
    op.execute(PUBLISHED)
