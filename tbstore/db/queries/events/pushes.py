"""The table of pushed events, where they are pending until a refresh loads their day."""

import json
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from tbstore.db.connection import Connection, Transaction, fetch_scalar
from tbstore.db.copy import copy_binary, fetch_columns
from tbstore.db.queries.events.loads import read_attribute_kinds
from tbstore.db.snapshot import format_array_literal

IDENTITY_COLUMNS = ("user_key", "event_id", "pair_hash")  # Together they identify a pushed event.
# For one user. It is compared with an estimate whose standard error is 5%, so 2,000,000 are always accepted.
MAX_PENDING_EVENTS = 3_000_000
MAX_CLOCK_SKEW = timedelta(minutes=1)  # An event that is at most this far in the future gets the time of its arrival.

_PUSH_CONTEXT = "SELECT salt, (SELECT coalesce(max(change_id), 0) FROM tb_private.changes) FROM tb_private.settings"
# Only the users in the sample can be over the limit, and it is far smaller than a large push.
_USERS_OVER_LIMIT = """
SELECT ~inverted_key FROM (
    SELECT DISTINCT ~user_key AS inverted_key FROM tb_private.pushed_events
    WHERE (event_id # pair_hash) & 8191 = 0 AND events > 0 OFFSET 0
) AS sampled WHERE tb_private.estimate_pending_events(~inverted_key) >= %s
"""
_PENDING_EVENTS = """
SELECT pending.* FROM unnest({user_keys}, {event_ids}) AS input (user_key, event_id), LATERAL (
    SELECT user_key, event_id, pair_hash FROM tb_private.pushed_events
    WHERE (user_key, event_id) = (input.user_key, input.event_id) OFFSET 0
) AS pending
"""


class PushSettings(NamedTuple):
    """What the validation of a push depends on."""

    timezone: str
    kept_from: date | None
    attribute_kinds: dict[str, str]


class PushContext(NamedTuple):
    started_at: datetime  # By the database's clock.
    salt: bytes
    change_id: int  # The latest change that the push's deduplication can see.


def read_push_settings(connection: Connection) -> PushSettings:
    [(timezone, kept_from)] = connection.execute("SELECT timezone, kept_from FROM tb_private.settings")
    return PushSettings(timezone, kept_from, read_attribute_kinds(connection))


def begin_push(transaction: Transaction) -> PushContext:
    """Block erasures until the commit. After this, a statement that waits for a lock raises LockNotAvailable."""
    [(_, started_at)] = transaction.execute("SELECT tb_private.begin_push(), clock_timestamp()")
    return PushContext(started_at, *transaction.execute(_PUSH_CONTEXT).fetchall()[0])


def finish_push(transaction: Transaction, *, accepted: int, skipped: int, deduplicated: int) -> None:
    transaction.execute("SELECT tb_private.finish_push(%s, %s, %s)", [accepted, skipped, deduplicated])


def insert_small_push(
    connection: Connection, records: list[dict[str, Any]], settings: PushSettings, currencies: list[str]
) -> int | None:
    """Store `records` in a transaction of their own. Return how many were new, or None if the function declined."""
    expected_settings = json.dumps(settings._asdict() | {"currencies": currencies}, default=str)
    arguments = [json.dumps(records, ensure_ascii=False), expected_settings, MAX_PENDING_EVENTS, MAX_CLOCK_SKEW]
    return fetch_scalar(connection, "SELECT tb_private.insert_small_push(%s, %s, %s, %s)", arguments)


def find_users_over_limit(transaction: Transaction) -> list[int]:
    """Return the keys of the users who have MAX_PENDING_EVENTS."""
    with transaction.transaction(force_rollback=True):
        transaction.execute("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
        return [user_key for (user_key,) in transaction.execute(_USERS_OVER_LIMIT, [MAX_PENDING_EVENTS])]


def find_pending_events(
    transaction: Transaction, user_keys: np.ndarray, event_ids: np.ndarray
) -> dict[str, np.ndarray]:
    """Return IDENTITY_COLUMNS of the pending events that match `user_keys` and `event_ids`, both (n_events,)."""
    # The table's statistics are often those of the empty table that a refresh left.
    transaction.execute("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
    query = _PENDING_EVENTS.format(
        user_keys=format_array_literal(user_keys, "bigint"), event_ids=format_array_literal(event_ids, "bigint")
    )
    return fetch_columns(transaction, query, dict.fromkeys(IDENTITY_COLUMNS, "i8"))


def copy_pushed_events(transaction: Transaction, column_names: list[str], rows: memoryview) -> None:
    """Insert `rows`, which are in binary COPY format. Raise UniqueViolation if one is already pending."""
    copy_binary(transaction, f"tb_private.pushed_events ({', '.join(column_names)})", rows)
