"""Whether the published day was chosen with as_of."""

from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.execute("ALTER TABLE tb_private.published ADD is_pinned boolean NOT NULL DEFAULT false")
