"""Published scores: one array for each user, in which each campaign has a 1-based slot."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import date
from typing import TYPE_CHECKING, NamedTuple

from tbstore.db.connection import Connection, Transaction, fetch_scalar, vacuum_tables
from tbstore.errors import TrainingError

if TYPE_CHECKING:
    import numpy as np


class ScoreSlot(NamedTuple):
    campaign: str
    slot: int
    model_id: int


class Publication(NamedTuple):
    as_of: date | None
    is_outdated: bool  # Whether the counts have changed since the refresh.


def read_score_freshness(connection: Connection) -> dict[str, bool]:
    """Return, for each trained campaign, whether its scores are from its active model and the last refresh."""
    rows = connection.execute(
        """
        SELECT c.name, coalesce((s.model_id, s.refreshed_at) = (c.model_id, p.refreshed_at), false) AS is_fresh
        FROM tb_private.campaigns AS c
        CROSS JOIN tb_private.published AS p
        LEFT JOIN tb_private.score_slots AS s ON s.campaign = c.name
        WHERE c.model_id IS NOT NULL ORDER BY c.name
        """
    )
    return dict(rows.fetchall())


def read_publication(connection: Connection) -> Publication:
    [row] = connection.execute("SELECT as_of, outdated FROM tb_private.published")
    return Publication(*row)


def read_score_version(connection: Connection, campaign: str) -> tuple[int, date]:
    """Return the model id and the day of the published scores of `campaign`."""
    query = "SELECT model_id, as_of FROM tb_private.score_slots WHERE campaign = %s"
    row = connection.execute(query, [campaign]).fetchone()
    if row is None:
        raise TrainingError(f"The campaign {campaign!r} has no scores. Run `tbstore train`.")
    return row[0], row[1]


def count_slots(connection: Connection) -> int:
    """Return the length of the score arrays, which includes slots that no campaign uses any more."""
    return fetch_scalar(connection, "SELECT cardinality(scores) FROM tb_private.scores LIMIT 1") or 0


def delete_scores_and_slots(transaction: Transaction) -> None:
    transaction.execute("DELETE FROM tb_private.scores; DELETE FROM tb_private.score_slots")


def delete_slots(transaction: Transaction, campaigns: Sequence[str]) -> None:
    """Unpublish the scores of `campaigns`."""
    transaction.execute("DELETE FROM tb_private.score_slots WHERE campaign = ANY(%s)", [list(campaigns)])


def write_scores(transaction: Transaction, batches: Iterable[tuple[np.ndarray, np.ndarray]], *, append: bool) -> None:
    """Replace all score arrays, or with `append` extend the existing ones.

    Each of `batches` has user keys of shape (n_users,) and scores of shape (n_users, n_campaigns).
    """
    from tbstore.db.copy import copy_binary, encode_binary_rows

    transaction.execute("CREATE TEMPORARY TABLE new_scores (LIKE tb_private.scores)")
    if not append:
        transaction.execute("DELETE FROM tb_private.scores")
    table = "pg_temp.new_scores" if append else "tb_private.scores"
    for user_keys, scores in batches:
        copy_binary(transaction, table, encode_binary_rows([user_keys, scores]))
    transaction.execute(
        "UPDATE tb_private.scores AS s SET scores = s.scores || n.scores FROM pg_temp.new_scores AS n "
        "WHERE s.user_key = n.user_key; DROP TABLE pg_temp.new_scores; ANALYZE tb_private.scores (user_key)"
    )


def upsert_slots(transaction: Transaction, slots: Iterable[ScoreSlot]) -> None:
    """Record `slots` as scored for the current publication."""
    transaction.cursor().executemany(
        "INSERT INTO tb_private.score_slots SELECT %s, %s, %s, as_of, refreshed_at FROM tb_private.published "
        "ON CONFLICT (campaign) DO UPDATE SET slot = excluded.slot, model_id = excluded.model_id, "
        "as_of = excluded.as_of, refreshed_at = excluded.refreshed_at",
        slots,
    )


def vacuum_scores(connection: Connection) -> None:
    vacuum_tables(connection, "tb_private.scores")
