"""The steps of a refresh, which publishes one day's features."""

from datetime import date

from tbstore.db.citus import is_distributed
from tbstore.db.connection import Connection, Transaction, acquire_write_lock, fetch_scalar, is_owner, vacuum_tables


def load_pushed_events(connection: Connection) -> tuple[int, int]:
    """Load the backlog of pushed events, and return (loaded event count, duplicate count)."""
    if is_distributed(connection) and not is_owner(connection):
        # add_partition runs as the owner, and Citus lets only one role use a shard in a transaction.
        months = connection.execute("SELECT DISTINCT date_trunc('month', day)::date FROM tb_private.pushed_events")
        for (month,) in months.fetchall():
            with acquire_write_lock(connection) as transaction:
                transaction.execute("CALL tb_private.add_partition(%s)", [month])
    return connection.execute("CALL tb_private.load_pushed_events(0, 0)").fetchall()[0]


def read_pinned_day(transaction: Transaction) -> date | None:
    """Acquire the write lock first, so that no other refresh sets or ends the pin before `transaction` does."""
    transaction.execute("CALL tb_private.acquire_write_lock()")
    return fetch_scalar(transaction, "SELECT pinned_day FROM tb.settings")


def publish_day(transaction: Transaction, as_of: date | None) -> None:
    """Call tb.refresh without its first step, `load_pushed_events`, so that `transaction` writes no counts."""
    transaction.execute("SET LOCAL tbstore.pushes_loaded = true")
    transaction.execute("CALL tb.refresh(%s)", [as_of])


def mark_publication_outdated(transaction: Transaction) -> None:
    transaction.execute("UPDATE tb_private.published SET outdated = true")


def vacuum_published_tables(connection: Connection) -> None:
    vacuum_tables(
        connection,
        "tb_private.published_users",
        "tb_private.published_categories",
        "tb_private.scores",
        "tb.item_stats",
    )
