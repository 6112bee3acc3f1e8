"""Updates the settings, and runs the refresh that publishes a day's features."""

from collections.abc import Callable
from datetime import date

from tbstore.db.citus import is_distributed
from tbstore.db.connection import Connection, Transaction, acquire_write_lock, begin_transaction, is_owner
from tbstore.db.queries.features.definitions import read_current_views
from tbstore.db.queries.features.publication import (
    load_pushed_events,
    mark_publication_outdated,
    publish_day,
    read_pinned_day,
    vacuum_published_tables,
)
from tbstore.db.queries.settings import Settings, apply_settings, has_events, read_settings, write_settings
from tbstore.errors import TbstoreError
from tbstore.utils.days import parse_zone
from tbstore.utils.progress import log, track_progress


def require_published_day(connection: Connection) -> date:
    published_day = read_settings(connection).published_day
    if published_day is None:
        raise TbstoreError("No day is published yet. Run `tbstore refresh` first.")
    return published_day


def update_settings(
    connection: Connection,
    timezone: str | None,
    decay: float | None,
    period_days: int | None,
    history_days: int | None,
    keep_days: int | None,
) -> Settings:
    """Change the settings that are not None, and return those in effect."""
    with acquire_write_lock(connection) as transaction:
        current = read_settings(transaction)
        timezone = current.timezone if timezone is None else parse_zone(timezone).key
        if timezone != current.timezone and has_events(transaction):
            raise TbstoreError(
                f"Cannot set timezone={timezone!r}: this store has events counted in {current.timezone}, "
                "so its time zone is fixed. Load the files into a new store to use another time zone."
            )
        if timezone != current.timezone and any(
            view.definition["realtime"] for view in read_current_views(transaction)
        ):
            raise TbstoreError(
                f"Cannot set timezone={timezone!r}: the real-time views count days in {current.timezone}. "
                "Drop them, set the time zone, and apply them again."
            )
        update = write_settings(
            transaction,
            current,
            timezone=timezone,
            decay=decay,
            period_days=period_days,
            history_days=history_days,
            keep_days=keep_days,
        )
        if update.keep_days is not None and update.keep_days < update.history_days:
            raise TbstoreError(
                f"keep_days must cover the {update.history_days} days of history_days, or be 0 to keep everything; "
                f"got keep_days={update.keep_days}."
            )
        if current.published_day is None:
            apply_settings(transaction)
        elif update.has_new_parameters:
            mark_publication_outdated(transaction)
            log.info("The new settings take effect at the next refresh.")
    return read_settings(connection)


def refresh_features(
    connection: Connection,
    as_of: date | None,
    before_commit: Callable[[Transaction], object] | None,
    *,
    keep_pin: bool = False,
) -> date | None:
    """Publish the features as of `as_of`, and return the published day, or None if every load has been unloaded.

    What `before_commit` writes is published with the features, in the same transaction. On Citus that needs the owner.
    With `keep_pin`, a day that an earlier `as_of` has pinned is the default for `as_of`.
    """
    # `before_commit` reads on other connections, which see only committed counts. So the transaction must not add any.
    load_pushed_events(connection)
    # tb.refresh runs as the owner, and Citus lets only one role use a shard in a transaction.
    is_atomic = is_owner(connection) or not is_distributed(connection)
    with begin_transaction(connection) as transaction:
        if keep_pin and as_of is None:
            as_of = read_pinned_day(transaction)
            if as_of:
                log.warning("The published day stays pinned to %s. `tbstore refresh` without --as-of ends that.", as_of)
        with track_progress("Refreshing"):
            publish_day(transaction, as_of)
        if before_commit and is_atomic:
            before_commit(transaction)
        published_day = read_settings(transaction).published_day
    if before_commit and not is_atomic:
        with acquire_write_lock(connection) as transaction:
            before_commit(transaction)
    vacuum_published_tables(connection)
    return published_day
