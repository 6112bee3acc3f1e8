"""Published users with no event in the history window."""

from alembic import op

revision = "0005"
down_revision = "0004"

LAPSED = """
-- Nothing here changes from one day to the next, so a refresh writes only the users who lapse or return.
CREATE TABLE tb_private.published_lapsed_users (
    user_key bigint PRIMARY KEY,
    user_id text NOT NULL,
    first_day date NOT NULL,
    last_day date NOT NULL
);
CREATE INDEX published_lapsed_users_by_id ON tb_private.published_lapsed_users (user_id);
"""


def upgrade() -> None:
    op.execute(LAPSED)
