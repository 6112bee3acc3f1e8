"""User attributes: the rows that were loaded, and the history that is derived from them."""

from alembic import op

revision = "0012"
down_revision = "0011"

STATEMENTS = [
    # The checks matter: a loader can write this table, and the owner's procedure builds a view from it.
    """
    CREATE TABLE tb_private.user_attribute_types (
        name text PRIMARY KEY CHECK (name ~ '^[a-z][a-z0-9_]{0,62}$'),
        data_type text NOT NULL CHECK (data_type IN ('text', 'float8', 'boolean', 'date')),
        position integer NOT NULL
    )
    """,
    """
    CREATE TABLE tb_private.user_attribute_loads (
        load_id integer PRIMARY KEY,
        loaded_at timestamptz NOT NULL,
        first_day date NOT NULL,  -- With valid_at, it applies to the load's rows that have no first_day.
        valid_at timestamptz,
        attribute_names text[] NOT NULL,
        users bigint NOT NULL,
        changed_users bigint NOT NULL,
        unloaded_at timestamptz
    )
    """,
    # A row that several loads contain is stored once. The spare room lets a repeated snapshot update it in place.
    """
    CREATE TABLE tb_private.user_attribute_rows (
        user_key bigint NOT NULL,
        checksum bigint,  -- Of the user and the next three columns. Null once an attribute has been dropped from it.
        valid_at timestamptz,  -- Null unless valid_from had a time of day.
        first_day date,
        attributes jsonb NOT NULL,  -- A JSON null removes the value.
        first_load_id integer NOT NULL,
        load_bits varbit NOT NULL  -- Bit n, from 0, is set if the load first_load_id + n contains the row.
    ) WITH (fillfactor = 70)
    """,
    "CREATE INDEX user_attribute_rows_by_user ON tb_private.user_attribute_rows (user_key)",
    """
    CREATE TABLE tb_private.user_attribute_history (
        user_key bigint NOT NULL,
        first_day date NOT NULL,
        last_day date NOT NULL,
        added_in integer NOT NULL,  -- It and removed_in are ids in tb_private.changes.
        removed_in integer,
        user_id text NOT NULL,
        attributes jsonb NOT NULL
    )
    """,
    "CREATE INDEX user_attribute_history_by_user ON tb_private.user_attribute_history (user_key)",
    "CREATE INDEX user_attribute_history_by_id ON tb_private.user_attribute_history (user_id)",
    # No query filters on these as a whole, and the planner's samples would be copies of personal data.
    "ALTER TABLE tb_private.user_attribute_rows ALTER attributes SET STATISTICS 0",
    "ALTER TABLE tb_private.user_attribute_history ALTER attributes SET STATISTICS 0",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
