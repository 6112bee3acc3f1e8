"""The definitions of declared feature views, and what their rollups and pushes need."""

from alembic import op

revision = "0011"
down_revision = "0010"

# Citus sends the whole query string of an ALTER TABLE to the workers, so each statement is executed separately.
STATEMENTS = [
    "CREATE TABLE tb_private.push_currencies (label text PRIMARY KEY)",
    "CREATE SCHEMA IF NOT EXISTS tb_features",
    "CREATE SCHEMA IF NOT EXISTS tb_rollups",
    """
    CREATE TABLE tb_private.view_definitions (
        name text NOT NULL,
        version integer NOT NULL,
        definition json NOT NULL,  -- Not jsonb, which would reorder the features.
        inputs jsonb NOT NULL,  -- What each name in the definition referred to when it was applied.
        columns jsonb NOT NULL,
        origin text,  -- The file that declared the view.
        applied_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        retired_at timestamptz,
        -- The rest describes the installed objects, which an upgrade can replace.
        digest text NOT NULL,
        rollup_name text NOT NULL,
        rollup_dependencies text[] NOT NULL,
        is_by_user boolean NOT NULL,
        lookback_days integer NOT NULL,
        PRIMARY KEY (name, version)
    )
    """,
    "CREATE UNIQUE INDEX current_view_definitions ON tb_private.view_definitions (name) WHERE retired_at IS NULL",
    # Whether the open change has added, superseded or restored counts of the segment.
    "ALTER TABLE tb_private.segments ADD is_changed boolean NOT NULL DEFAULT false",
    "ALTER TABLE tb_private.segments ALTER is_changed SET DEFAULT true",
    # The times that order a row's events, where they differ in value or attributes and event_times is null.
    "ALTER TABLE tb_private.counts ADD event_sequence timestamptz[]",
    # The checksum of those events, if the row has no details_checksum.
    "ALTER TABLE tb_private.counts ADD sequence_checksum bigint",
    # Whether a later load has the event's id, so that a real-time view must not count it again.
    "ALTER TABLE tb_private.pushed_events ADD is_duplicate boolean NOT NULL DEFAULT false",
    # With statistics, one user who has most of the rows would make the planner scan them all for every user.
    "ALTER TABLE tb_private.pushed_events ALTER user_id SET STATISTICS 0, ALTER item SET STATISTICS 0",
    "ALTER TABLE tb_private.pushed_events SET (vacuum_truncate = false)",
    # For estimate_pending_events. Its key is an expression, so that no plan can prefer the primary key.
    "CREATE INDEX pushed_events_sample ON tb_private.pushed_events ((~user_key)) "
    "WHERE (event_id # pair_hash) & 8191 = 0",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
