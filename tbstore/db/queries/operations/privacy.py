"""Queries for erasing and exporting a user's data."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

from psycopg import sql

from tbstore.db.connection import Connection, Transaction, begin_transaction, fetch_scalar

# Surrogate keys and checksums, which mean nothing outside the store.
INTERNAL_COLUMNS = [
    "user_key",
    "pair_key",
    "segment_id",
    "details_checksum",
    "sequence_checksum",
    "checked_change_id",
    "pair_hash",
    "entity_key",
    "other_user_keys",
    "is_pending",
]
USER_ROWS = """
SELECT (coalesce(to_jsonb(p), '{{}}') || jsonb_strip_nulls(row_json)) - %s::text[]
FROM (SELECT to_jsonb(t) AS row_json FROM tb_private.{} AS t WHERE t.user_key = %s) AS user_rows
LEFT JOIN tb_private.pairs AS p
    ON p.pair_key = (CASE WHEN jsonb_typeof(row_json -> 'pair_key') = 'number' THEN row_json -> 'pair_key' END)::integer
ORDER BY 1
"""


EXTERNAL_WRITE_LOCK_KEY = int.from_bytes(b"tberase")
# An index lookup for each id, however many users are erased.
_ERASED_POSITIONS = """
SELECT position FROM unnest(tb.user_keys(%b::text[])) WITH ORDINALITY AS input (key, position)
WHERE EXISTS (SELECT FROM tb_private.erased_users WHERE user_key = key)
"""
_MATCHING_POSITIONS = """
SELECT position FROM unnest(tb.user_keys(%b::text[])) WITH ORDINALITY AS input (key, position)
WHERE key IN (SELECT unnest(%b::bigint[]))
"""
_HAS_PENDING_ERASURES = """
SELECT (SELECT unfinished_erasures > 0 FROM tb.backlog)
    OR EXISTS (SELECT FROM tb_private.external_views WHERE pending_item_keys <> '{}')
    OR EXISTS (SELECT FROM tb_private.saved_files WHERE pending_user_keys || pending_item_keys <> '{}')
"""


class ErasedUser(NamedTuple):
    user_key: int
    erased_at: datetime
    opted_out: bool


def read_erased_users(connection: Connection) -> list[ErasedUser]:
    query = "SELECT user_key, erased_at, opted_out FROM tb_private.erased_users ORDER BY erased_at, user_key"
    return [ErasedUser(*row) for row in connection.execute(query)]


def insert_pending_erasures(transaction: Transaction, users: list[ErasedUser]) -> int:
    """Add `users` for the next call of tb.erase to delete. Return how many of them were not yet erased."""
    return transaction.execute(
        "INSERT INTO tb_private.erased_users (user_key, erased_at, opted_out, is_pending) "
        "SELECT *, true FROM unnest(%s::bigint[], %s::timestamptz[], %s::boolean[]) ON CONFLICT DO NOTHING",
        [[getattr(user, field) for user in users] for field in ErasedUser._fields],
    ).rowcount


def read_salt_fingerprint(connection: Connection) -> str:
    """Return a hash that is equal for stores with equal user keys, and from which no key can be computed."""
    return fetch_scalar(connection, "SELECT encode(sha256(sha256(salt)), 'hex') FROM tb_private.settings")


def find_erased_ids(connection: Connection, user_ids: Collection[str]) -> set[str]:
    """Return those of the normalized `user_ids` that have been erased."""
    candidates = [user_id for user_id in user_ids if "\0" not in user_id]
    return {candidates[position - 1] for (position,) in connection.execute(_ERASED_POSITIONS, [candidates])}


def find_values_with_keys(connection: Connection, values: Collection[str], keys: list[int]) -> set[str]:
    """Return those of `values`, which are ids or items, whose salted hash is one of `keys`."""
    if not keys:
        return set()
    candidates = [value for value in values if "\0" not in value]
    return {candidates[position - 1] for (position,) in connection.execute(_MATCHING_POSITIONS, [candidates, keys])}


@contextmanager
def begin_external_write(connection: Connection) -> Iterator[Transaction]:
    """Begin a transaction in which to check ids against erased_users, and then write their rows outside the store."""
    with begin_transaction(connection) as transaction:
        transaction.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        transaction.execute("SELECT pg_advisory_xact_lock_shared(%s)", [EXTERNAL_WRITE_LOCK_KEY])
        yield transaction


def wait_for_external_writes(connection: Connection) -> None:
    """Wait for the writes that may have checked erased_users before the last erasure committed."""
    connection.execute("SELECT pg_advisory_xact_lock(%s)", [EXTERNAL_WRITE_LOCK_KEY])


def has_pending_erasures(connection: Connection) -> bool:
    """Return whether an external online store or a saved file has not been searched since the last erasure."""
    return fetch_scalar(connection, _HAS_PENDING_ERASURES)


def insert_saved_file(connection: Connection, path: str) -> None:
    connection.execute("INSERT INTO tb_private.saved_files (path) VALUES (%s) ON CONFLICT DO NOTHING", [path])


def list_pending_files(connection: Connection) -> list[str]:
    query = "SELECT path FROM tb_private.saved_files WHERE pending_user_keys || pending_item_keys <> '{}' ORDER BY 1"
    return [path for (path,) in connection.execute(query)]


def drain_pending_file_keys(transaction: Transaction, path: str) -> tuple[list[int], list[int]]:
    """Return the user keys and item keys to delete from the file at `path`, and clear them. Needs the write lock."""
    query = "SELECT pending_user_keys, pending_item_keys FROM tb_private.saved_files WHERE path = %s"
    user_keys, item_keys = transaction.execute(query, [path]).fetchone() or ([], [])
    transaction.execute(
        "UPDATE tb_private.saved_files SET pending_user_keys = '{}', pending_item_keys = '{}' WHERE path = %s", [path]
    )
    return user_keys, item_keys


def delete_saved_file(connection: Connection, path: str) -> bool:
    """Delete the record of the file at `path`, and return whether there was one."""
    return connection.execute("DELETE FROM tb_private.saved_files WHERE path = %s", [path]).rowcount > 0


def list_personal_tables(connection: Connection) -> list[str]:
    """Return the names of the private tables that have a user_key column."""
    return [name for (name,) in connection.execute("SELECT name FROM tb_private.personal_tables ORDER BY 1")]


def read_user_rows(connection: Connection, table: str, user_key: int) -> list[dict[str, Any]]:
    """Return the user's rows of `table` as JSON objects, with event_type and item instead of a pair_key."""
    query = sql.SQL(USER_ROWS).format(sql.Identifier(table))
    return [row for (row,) in connection.execute(query, [INTERNAL_COLUMNS, user_key])]


def list_external_store_addresses(connection: Connection) -> list[str]:
    """Return the external online stores that erasures must reach."""
    return [address for (address,) in connection.execute("SELECT DISTINCT address FROM tb_private.external_views")]


def delete_external_store(transaction: Transaction, address: str) -> None:
    """Delete the record of the views and keys that were materialized to `address`."""
    transaction.execute(
        "WITH deleted AS (DELETE FROM tb_private.external_views WHERE address = %s RETURNING external_view_id) "
        "DELETE FROM tb_private.external_keys WHERE external_view_id IN (SELECT external_view_id FROM deleted)",
        [address],
    )
