"""The two steps of pruning. They commit separately, because only the second can be blocked by a reader."""

from tbstore.db.connection import Connection


def prune_expired_months(connection: Connection) -> None:
    """Advance `kept_from` past the months that `keep_days` no longer covers."""
    connection.execute("CALL tb_private.prune_history()")


def drop_pruned_partitions(connection: Connection) -> None:
    """Drop the partitions before `kept_from`. Raise LockNotAvailable or DeadlockDetected if a query reads them."""
    connection.execute("CALL tb_private.drop_pruned_partitions()")
