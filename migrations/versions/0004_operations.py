"""Scheduled runs, erasure, pushed events, and what Feast keeps here and elsewhere."""

from alembic import op

revision = "0004"
down_revision = "0003"

RUNS = """
CREATE TABLE tb_private.runs (
    run_id integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished_at timestamptz,
    published_day date,
    events bigint NOT NULL DEFAULT 0,
    steps text[] NOT NULL DEFAULT '{}',
    errors text[] NOT NULL DEFAULT '{}'
);

-- Files that a run has dealt with, so that the next need not read them to know.
CREATE TABLE tb_private.seen_files (
    source text NOT NULL,
    path text NOT NULL,
    bytes bigint NOT NULL,
    modified_ns bigint NOT NULL,
    PRIMARY KEY (source, path)
);
"""

PEOPLE = """
-- The salted key is all that stays of an erased person.
CREATE TABLE tb_private.erased_users (
    user_key bigint PRIMARY KEY,
    erased_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    opted_out boolean NOT NULL
);

-- They wait here for the first refresh after their day has ended.
CREATE TABLE tb_private.pushed_events (
    user_key bigint NOT NULL,
    happened_at timestamptz NOT NULL,
    value float8 NOT NULL,
    events integer NOT NULL,
    user_id text NOT NULL,
    event_type text NOT NULL,
    item text NOT NULL,
    -- Of the fields that make two pushed events the same, which are too long for one index entry.
    fingerprint uuid NOT NULL,
    PRIMARY KEY (user_key, fingerprint)
);
"""

FEAST = """
-- The online rows of a user's own feature views. user_key is set where a view has the key user_id.
CREATE TABLE tb_private.feast_rows (
    project text NOT NULL,
    feature_view text NOT NULL,
    entity_key bytea NOT NULL,
    user_key bigint,
    event_at timestamptz NOT NULL,
    written_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    features bytea NOT NULL,
    PRIMARY KEY (project, feature_view, entity_key)
);
CREATE INDEX feast_rows_by_user ON tb_private.feast_rows (user_key);

-- Each of tbstore's views that has been copied to another online store. Settings with a password are not kept.
CREATE TABLE tb_private.outside_views (
    outside_id integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    place text NOT NULL,
    project text NOT NULL,
    feature_view text NOT NULL,
    settings jsonb,
    key_version integer NOT NULL,
    repo text NOT NULL,
    definition bytea NOT NULL,
    UNIQUE (place, project, feature_view)
);

-- The keys that may have values there. A key is entered before it is written, and leaves once it is blank.
CREATE TABLE tb_private.outside_keys (
    outside_id integer NOT NULL,
    user_key bigint,
    keys text[] NOT NULL
);
CREATE INDEX outside_keys_by_user ON tb_private.outside_keys (user_key);
"""

# The planner would keep samples of these ids, which outlive the rows when a table becomes empty.
UNSAMPLED = """
ALTER TABLE tb_private.pushed_events ALTER user_id SET STATISTICS 0, ALTER item SET STATISTICS 0;
ALTER TABLE tb_private.feast_rows ALTER entity_key SET STATISTICS 0, ALTER features SET STATISTICS 0;
ALTER TABLE tb_private.outside_keys ALTER keys SET STATISTICS 0;
"""


def upgrade() -> None:
    for script in (RUNS, PEOPLE, FEAST, UNSAMPLED):
        op.execute(script)
