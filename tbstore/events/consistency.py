"""The checks that compare a load or a push with the whole store, because features add up all sources."""

from collections.abc import Collection

from tbstore.db.connection import Connection, Transaction
from tbstore.db.queries.events import consistency, keys
from tbstore.events.options import LoadOptions
from tbstore.events.validation import currencies
from tbstore.events.validation.placeholders import (
    MIN_ROW_COUNT_RATIO,
    MIN_SOLE_SENTINEL_ROW_COUNT,
    NO_PLACEHOLDERS,
    SentinelCounts,
    find_dominant_sentinel,
)


def check_store_currency(connection: Connection, labels: Collection[str], hint: str) -> None:
    """Raise LoadError unless one currency fits `labels` and the stored values."""
    stored = consistency.read_currencies(connection)
    sources = sorted({source for source, label in stored if label not in labels})
    hint = f"The earlier values are in the source {' and '.join(map(repr, sources))}. {hint}"
    currencies.check_single_currency({*labels, *(label for _, label in stored)}, "With this input, the store", hint)


def register_push_currencies(transaction: Transaction, labels: set[str], hint: str) -> None:
    """Check and record `labels`. Only the first push in a currency takes the lock, and reads the loads' currencies."""
    if labels and not labels <= consistency.read_push_currencies(transaction):
        consistency.lock_currencies(transaction)
        check_store_currency(transaction, labels, hint)
        consistency.insert_push_currencies(transaction, sorted(labels))


def find_placeholder_id(connection: Connection, counts: SentinelCounts) -> str | None:
    """Describe the id in `counts` that is likely to mean "no user", judging by the input and the stored events."""
    if not counts.row_counts:
        return None
    declared_ids = LoadOptions(placeholder_ids=consistency.read_placeholder_ids(connection)).placeholder_id_set
    if listed_ids := sorted(declared_ids & counts.row_counts.keys()):
        return f"An earlier load listed the user id {listed_ids[0]!r} as a placeholder."
    if NO_PLACEHOLDERS in declared_ids:
        return None
    return find_dominant_sentinel(counts) or _find_accumulated_sentinel(connection, counts)


def _find_accumulated_sentinel(connection: Connection, counts: SentinelCounts) -> str | None:
    """Small inputs can each look plausible, and still add up to a user with far more events than any other."""
    user_keys = keys.fetch_user_keys(connection, list(counts.row_counts), keys.read_salt(connection))[0].tolist()
    for (user_id, row_count), user_key in zip(counts.row_counts.items(), user_keys, strict=True):
        event_count = row_count + consistency.count_user_events(connection, user_key)
        # The stored events that the input's most active user would need, to have a comparable total.
        min_other_count = event_count // MIN_ROW_COUNT_RATIO + 1 - counts.max_other_count
        if event_count < MIN_SOLE_SENTINEL_ROW_COUNT or min_other_count <= 0:
            continue
        if not consistency.has_other_user_with_events(connection, user_keys, min_other_count):
            return (
                f"With the stored events, the user id {user_id!r} has {event_count:,}: "
                f"{MIN_ROW_COUNT_RATIO} times those of any other user."
            )
    return None
