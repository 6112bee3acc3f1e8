"""Settings, the load ledger, daily counts, activity and the published day."""

from alembic import op

revision = "0001"
down_revision = None

SETTINGS = """
CREATE SCHEMA IF NOT EXISTS tb;
CREATE SCHEMA IF NOT EXISTS tb_feast;
-- The functions of tb run with their caller's rights and call helpers here. No table here is granted.
GRANT USAGE ON SCHEMA tb_private TO PUBLIC;

CREATE TABLE tb_private.settings (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    timezone text NOT NULL DEFAULT 'UTC',
    decay float8 NOT NULL DEFAULT 1.1,
    period_days integer NOT NULL DEFAULT 28,
    history_days integer NOT NULL DEFAULT 56,
    keep_days integer,
    kept_from date,
    salt bytea NOT NULL DEFAULT uuid_send(gen_random_uuid())
);
INSERT INTO tb_private.settings DEFAULT VALUES;

-- The settings in force. tb_private.pin_settings rewrites these, and says why they are functions.
CREATE FUNCTION tb_private.decay() RETURNS float8 STABLE PARALLEL SAFE RETURN '1.1'::float8;
CREATE FUNCTION tb_private.period_days() RETURNS integer STABLE PARALLEL SAFE RETURN 28;
CREATE FUNCTION tb_private.history_days() RETURNS integer STABLE PARALLEL SAFE RETURN 56;

CREATE TABLE tb_private.sql_files (name text PRIMARY KEY, digest text NOT NULL, release text NOT NULL);
"""

LEDGER = """
CREATE TABLE tb_private.sources (
    source text PRIMARY KEY,
    scheduled boolean NOT NULL DEFAULT false,
    declared_complete date
);

CREATE TABLE tb_private.loads (
    load_id integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    source text NOT NULL REFERENCES tb_private.sources,
    loaded_at timestamptz NOT NULL,
    loaded_on date NOT NULL,
    on_overlap text NOT NULL CHECK (on_overlap IN ('stop', 'add', 'replace'))
);

CREATE TABLE tb_private.load_files (
    load_id integer NOT NULL REFERENCES tb_private.loads ON DELETE CASCADE,
    file_number integer NOT NULL,
    name text NOT NULL,
    digest text NOT NULL,
    bytes bigint NOT NULL,
    options jsonb NOT NULL,
    replaced_by integer[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (load_id, file_number)
);

CREATE TABLE tb_private.load_days (
    load_id integer NOT NULL,
    file_number integer NOT NULL,
    event_type text NOT NULL,
    day date NOT NULL,
    events bigint NOT NULL,
    PRIMARY KEY (load_id, file_number, event_type, day),
    FOREIGN KEY (load_id, file_number) REFERENCES tb_private.load_files ON DELETE CASCADE
);
"""

# Ids keep the database's collation: with another, a filter on a function's result could not use an index.
# The large tables have no foreign keys, which would cost more than the rest of a load together.
EVENTS = """
CREATE TABLE tb_private.pairs (
    pair_key integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    event_type text NOT NULL,
    item text NOT NULL,
    UNIQUE (item, event_type)
);

-- In both bit strings the first bit is last_day, and each further bit is one day earlier.
-- A day's load may update a large share of the users, and the spare room lets it do so in place.
CREATE TABLE tb_private.users (
    user_key bigint PRIMARY KEY,
    first_day date NOT NULL,
    last_day date NOT NULL,
    user_id text NOT NULL,
    days varbit NOT NULL
) WITH (fillfactor = 70);
-- Not unique: a sharded table can only enforce uniqueness together with user_key.
CREATE INDEX users_by_id ON tb_private.users (user_id);

-- The spare room lets a day's load update rows in place, with no index writes.
CREATE TABLE tb_private.activity (
    user_key bigint NOT NULL,
    pair_key integer NOT NULL,
    last_day date NOT NULL,
    days varbit NOT NULL
) WITH (fillfactor = 90);
CREATE UNIQUE INDEX activity_by_user ON tb_private.activity (user_key, pair_key);
CREATE INDEX activity_by_pair ON tb_private.activity (pair_key);

-- One row for each user, pair, day and load. A load adds the monthly partitions that it needs.
CREATE TABLE tb_private.counts (
    user_key bigint NOT NULL,
    last_event_at timestamptz NOT NULL,
    value float8 NOT NULL,
    pair_key integer NOT NULL,
    day date NOT NULL,
    events integer NOT NULL,
    load_id integer NOT NULL
) PARTITION BY RANGE (day);
-- Single columns, because a B-tree stores a repeated key once.
CREATE INDEX counts_by_user ON tb_private.counts (user_key);
CREATE INDEX counts_by_pair ON tb_private.counts (pair_key);
"""

PUBLISHED = """
CREATE TABLE tb_private.published (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    as_of date,
    refreshed_at timestamptz,
    last_load_id integer NOT NULL DEFAULT 0,
    outdated boolean NOT NULL DEFAULT false
);
INSERT INTO tb_private.published DEFAULT VALUES;

-- Uncompressed and kept in its page where it fits, so that an online read is one index look-up.
CREATE TABLE tb_private.published_users (
    user_key bigint PRIMARY KEY,
    user_id text NOT NULL,
    as_of date NOT NULL,
    first_day date NOT NULL,
    days_since_first integer NOT NULL,
    days_since_last integer NOT NULL,
    active_days integer NOT NULL,
    events bigint NOT NULL,
    value float8 NOT NULL,
    interests integer NOT NULL,
    pair_key integer[],
    event_type text[],
    item text[],
    frequency integer[],
    intensity float8[],
    recency integer[],
    abs_long integer[],
    abs_short integer[],
    rel_long_pos float8[],
    rel_long_neg float8[],
    rel_short_pos float8[],
    rel_short_neg float8[]
) WITH (toast_tuple_target = 8160);
CREATE INDEX published_users_by_id ON tb_private.published_users (user_id);
"""
ARRAYS = """pair_key event_type item frequency intensity recency abs_long abs_short
rel_long_pos rel_long_neg rel_short_pos rel_short_neg"""


def upgrade() -> None:
    for script in (SETTINGS, LEDGER, EVENTS, PUBLISHED):
        op.execute(script)
    for column in ARRAYS.split():
        op.execute(f"ALTER TABLE tb_private.published_users ALTER {column} SET STORAGE EXTERNAL")
