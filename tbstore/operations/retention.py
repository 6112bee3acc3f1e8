"""Drops the months that the retention period no longer covers."""

from datetime import date

from psycopg.errors import DeadlockDetected, LockNotAvailable

from tbstore.db.connection import Connection
from tbstore.db.queries.operations.retention import drop_pruned_partitions, prune_expired_months
from tbstore.db.queries.settings import read_settings
from tbstore.utils.progress import log


def prune_history(connection: Connection) -> date | None:
    """Return the first day that is kept, or None if nothing has ever been pruned."""
    prune_expired_months(connection)
    try:
        drop_pruned_partitions(connection)
    except (LockNotAvailable, DeadlockDetected):
        log.warning("A query is reading the daily counts, so the next prune will drop the expired partitions.")
    return read_settings(connection).kept_from
