"""The catalogue, models, campaigns, scores and audiences."""

from alembic import op

revision = "0002"
down_revision = "0001"

MODELS = """
-- `kind` says who uses a model, such as 'campaign'. A name's highest version is the one in use.
CREATE TABLE tb_private.models (
    model_id integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    kind text NOT NULL,
    name text NOT NULL,
    version integer NOT NULL,
    trained_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    settings jsonb NOT NULL,
    figures jsonb NOT NULL,
    parameters json NOT NULL,
    UNIQUE (kind, name, version)
);
"""

CATALOGUE = """
CREATE TABLE tb_private.items (item text PRIMARY KEY, name text, levels text[] NOT NULL);

-- A loaded tree: each node with the names on its path from the root.
CREATE TABLE tb_private.tree_nodes (node text PRIMARY KEY, levels text[] NOT NULL);

-- Derived from the two above whenever either changes: an item's name, and each category that holds it.
CREATE TABLE tb_private.item_names (item text PRIMARY KEY, name text, category text);
CREATE TABLE tb_private.item_categories (
    item text NOT NULL,
    category text NOT NULL,
    depth integer NOT NULL,
    PRIMARY KEY (item, category)
);
CREATE INDEX item_categories_by_category ON tb_private.item_categories (category);

CREATE TABLE tb_private.published_categories (
    user_key bigint PRIMARY KEY,
    user_id text NOT NULL,
    as_of date NOT NULL,
    event_type text[] NOT NULL,
    category text[] NOT NULL,
    frequency integer[] NOT NULL,
    intensity float8[] NOT NULL,
    recency integer[] NOT NULL,
    abs_long integer[] NOT NULL,
    abs_short integer[] NOT NULL,
    rel_long_pos float8[] NOT NULL,
    rel_long_neg float8[] NOT NULL,
    rel_short_pos float8[] NOT NULL,
    rel_short_neg float8[] NOT NULL
) WITH (toast_tuple_target = 8160);
CREATE INDEX published_categories_by_id ON tb_private.published_categories (user_id);
"""

CAMPAIGNS = """
-- No items and no category means any item.
CREATE TABLE tb_private.campaigns (
    name text PRIMARY KEY,
    event_type text NOT NULL,
    items text[] NOT NULL,
    category text,
    window_days integer NOT NULL,
    exposure_type text,
    exposure_items text[] NOT NULL,
    model_id integer REFERENCES tb_private.models
);

-- One row for each user, not for each user and campaign: 200 campaigns would make that 200 times the rows.
CREATE TABLE tb_private.scores (
    user_key bigint PRIMARY KEY,
    scores float8[] NOT NULL
) WITH (toast_tuple_target = 8160);
ALTER TABLE tb_private.scores ALTER scores SET STORAGE EXTERNAL;

-- Where in those arrays each campaign stands, and the refresh whose data was scored.
CREATE TABLE tb_private.score_slots (
    campaign text PRIMARY KEY REFERENCES tb_private.campaigns ON DELETE CASCADE,
    slot integer NOT NULL,
    model_id integer NOT NULL REFERENCES tb_private.models,
    as_of date NOT NULL,
    refreshed_at timestamptz NOT NULL
);

-- An audience keeps its campaign's definition, so that it can be measured after the campaign has changed.
CREATE TABLE tb_private.audiences (
    audience_id integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    campaign text NOT NULL,
    model_id integer NOT NULL REFERENCES tb_private.models,
    as_of date NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    options jsonb NOT NULL,
    definition jsonb NOT NULL
);

CREATE TABLE tb_private.audience_members (
    user_key bigint NOT NULL,
    score float8 NOT NULL,
    expected_value float8 NOT NULL,
    audience_id integer NOT NULL,
    rank integer NOT NULL,
    holdout boolean NOT NULL,
    PRIMARY KEY (audience_id, user_key)
);

CREATE TABLE tb_private.studies (
    study_id integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    run_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    settings jsonb NOT NULL,
    findings json NOT NULL
);
"""


def upgrade() -> None:
    for script in (MODELS, CATALOGUE, CAMPAIGNS):
        op.execute(script)
