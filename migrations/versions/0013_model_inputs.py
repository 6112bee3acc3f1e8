"""What SQL needs to compute the campaign models' inputs. None of it describes a user."""

from alembic import op

revision = "0013"
down_revision = "0012"

# Citus replicates these tables to the workers, so they cannot have a foreign key to tb_private.campaigns.
STATEMENTS = [
    """
    CREATE TABLE tb_private.campaign_scopes (
        campaign text PRIMARY KEY,
        conversion_type text NOT NULL,
        items text[] NOT NULL,
        category text,
        parent_category text,
        is_exposed boolean NOT NULL
    )
    """,
    "CREATE TABLE tb_private.campaign_event_types (campaign text, event_type text, PRIMARY KEY (campaign, event_type))",
    """
    CREATE TABLE tb_private.campaign_statistics (
        campaign text,
        first_day date,  -- The day as of which they were computed.
        last_day date NOT NULL DEFAULT 'infinity',  -- The day before the campaign's next row.
        known_from timestamptz NOT NULL,
        item_statistics real[] NOT NULL,
        pair_keys integer[] NOT NULL,  -- Ascending, and parallel to the weights.
        loosely_related_weights real[] NOT NULL,
        closely_related_weights real[] NOT NULL,
        predictive_weights real[] NOT NULL,
        PRIMARY KEY (campaign, first_day)
    )
    """,
    # The planner assumes hundreds of rows in a table that has never been analyzed.
    "ANALYZE tb_private.campaign_scopes, tb_private.campaign_event_types",
    # Compression would take longer than the rest of the write.
    *(
        f"ALTER TABLE tb_private.campaign_statistics ALTER {column} SET STORAGE EXTERNAL"
        for column in ("pair_keys", "loosely_related_weights", "closely_related_weights", "predictive_weights")
    ),
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
