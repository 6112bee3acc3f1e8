"""Copies encoded counts into the store, inside the load's transaction."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import numpy as np

from tbstore.db.citus import is_distributed
from tbstore.db.connection import Transaction, is_owner
from tbstore.db.queries.events import counts, loads
from tbstore.errors import LoadError
from tbstore.events.binary_copy import EncodedBatch

# From this size on, filling an empty store's activity and indexing it afterwards is faster than upserts.
MIN_BULK_ROW_COUNT = 50_000
MIN_ANALYZED_FRACTION = 0.1


def write_counts(transaction: Transaction, batches: Iterator[EncodedBatch], days: set[date], row_count: int) -> None:
    """Write `batches`, whose users `stage_user_keys` has staged. `row_count` is the size of the input."""
    counts.create_staging_tables(transaction)
    # Only the owner can build indexes afterwards. On Citus, rows must be copied directly to their shards.
    can_defer_indexes = is_owner(transaction) and not is_distributed(transaction)
    detached_months = _create_partitions(transaction, days, attach=not can_defer_indexes)
    is_bulk = can_defer_indexes and row_count >= MIN_BULK_ROW_COUNT
    index_definitions = counts.drop_indexes_if_empty(transaction) if is_bulk else []

    # Freezing saves the first reader from rewriting every page. Frozen rows are visible in older snapshots,
    # so it is only for a store that was empty.
    is_first_load = bool(index_definitions)
    for batch in _prefetch_batches(batches):
        for month, column_names, rows in batch.counts:
            freeze = is_first_load and month in detached_months
            counts.copy_counts(transaction, month, column_names, rows, freeze=freeze)
        if batch.activity and batch.users:
            counts.copy_activity(transaction, batch.activity, batch.users, is_first_load=is_first_load)
        if batch.event_id_filters:
            counts.copy_event_id_filters(transaction, batch.event_id_filters)

    colliding_ids = counts.merge_activity(transaction, index_definitions)
    if colliding_ids:
        raise LoadError(
            f"The users {colliding_ids[0]!r} and {colliding_ids[1]!r} have the same 64-bit key in this store, which is "
            "very rare. Rename one of them with an expression in --user."
        )
    for month in sorted(detached_months):
        counts.attach_partition(transaction, month)
    counts.drop_staging_tables(transaction)


def _prefetch_batches(batches: Iterator[EncodedBatch]) -> Iterator[EncodedBatch]:
    """Encode the next batch while Postgres copies the current one."""
    with ThreadPoolExecutor(1) as executor:
        next_batch = executor.submit(next, batches, None)
        while batch := next_batch.result():
            next_batch = executor.submit(next, batches, None)
            yield batch


def _create_partitions(transaction: Transaction, days: set[date], *, attach: bool) -> set[np.datetime64]:
    """Create the missing partitions for `days`, and return the months that are yet to be attached."""
    months: set[np.datetime64] = {np.datetime64(day, "M") for day in days}
    missing_months = {month for month in months if not counts.has_partition(transaction, month)}
    for month in missing_months:
        counts.create_partition(transaction, month, attach=attach)
    return set() if attach else missing_months


def update_statistics(transaction: Transaction, load_id: int) -> None:
    """Analyze the tables if `load_id` is large, because autovacuum never analyzes a partitioned table."""
    if is_owner(transaction) and loads.read_load_fraction(transaction, load_id) > MIN_ANALYZED_FRACTION:
        counts.analyze_event_tables(transaction)
