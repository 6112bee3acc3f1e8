"""The copies of views in external online stores, and the keys that have been written to each.

The parameter `keys_query` is a query with one column: each published key of the view, as text[].
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tbstore.db.connection import Connection, Transaction, acquire_write_lock, fetch_scalar

Row = tuple[Any, ...]

DECLARED_VIEW_MARKER = "tbstore/declared"  # In the declared_keys of a declared view.
_IS_ERASED = "user_key IN (SELECT user_key FROM tb_private.erased_users)"
_DETAIL_COLUMNS = "settings, key_version, repo, declared_keys"


@dataclass(frozen=True)
class ExternalCopy:
    """What is needed to reach one view in one external store again."""

    store_address: str
    project: str
    view_name: str
    store_settings: dict[str, Any] | None  # None if they contain a secret.
    key_serialization_version: int
    repo_directory: str
    declared_keys: dict[str, bool]  # Whether each join key is a user key, if the view has a tag that says so.


def upsert_copy(connection: Connection, copy: ExternalCopy) -> int:
    """Record `copy`, and return its id."""
    return fetch_scalar(
        connection,
        f"""
        INSERT INTO tb_private.external_views (address, project, feature_view, {_DETAIL_COLUMNS})
        VALUES (%s, %s, %s, %s, %s, %s, %s)
        ON CONFLICT (address, project, feature_view) DO UPDATE SET ({_DETAIL_COLUMNS}, recorded_at) =
            (excluded.settings, excluded.key_version, excluded.repo, excluded.declared_keys, excluded.recorded_at)
        RETURNING external_view_id
        """,
        [
            copy.store_address,
            copy.project,
            copy.view_name,
            None if copy.store_settings is None else json.dumps(copy.store_settings),
            copy.key_serialization_version,
            copy.repo_directory,
            json.dumps(copy.declared_keys),
        ],
    )


def can_record_copies(connection: Connection) -> bool:
    return fetch_scalar(connection, "SELECT has_table_privilege('tb_private.external_views', 'INSERT')")


def fetch_latest_copy(connection: Connection, store_address: str, project: str) -> ExternalCopy | None:
    """Return the copy of `project` in one store that was written last, and so has the current settings."""
    row = connection.execute(
        f"SELECT address, project, feature_view, {_DETAIL_COLUMNS} FROM tb_private.external_views "
        "WHERE (address, project) = (%s, %s) ORDER BY recorded_at DESC LIMIT 1",
        [store_address, project],
    ).fetchone()
    return None if row is None else ExternalCopy(*row)


def fetch_declared_keys(connection: Connection, store_address: str, project: str) -> dict[str, bool]:
    """Merge the tags of the views of `project` in one store. A key is a user key if any tag says so."""
    rows = connection.execute(
        "SELECT key, bool_or(value::boolean) FROM tb_private.external_views, jsonb_each(declared_keys) "
        "WHERE (address, project) = (%s, %s) GROUP BY key",
        [store_address, project],
    )
    return dict(rows.fetchall())


def list_item_view_copies(connection: Connection, store_address: str, project: str) -> list[Row]:
    """Return the copies in one store of the declared views that have had items as rows, in any version.

    Each has its name there, which may end with Feast's version, the view's name, and all fields that the view has had.
    """
    query = """
        SELECT e.feature_view, v.name, array_agg(DISTINCT c ->> 'name') || '{as_of}'
        FROM tb_private.external_views AS e
        JOIN tb.feature_views AS v ON e.feature_view ~ ('^' || v.name || '(_v[0-9]+)?$')
        CROSS JOIN jsonb_array_elements(v.columns) AS c
        WHERE (e.address, e.project) = (%s, %s) AND e.declared_keys ? %s
            AND v.definition::jsonb -> 'entities' = '["item"]'
            AND (v.name = e.feature_view OR e.feature_view NOT IN (SELECT name FROM tb.feature_views))
        GROUP BY 1, 2
    """
    return connection.execute(query, [store_address, project, DECLARED_VIEW_MARKER]).fetchall()


def list_pending_stores(connection: Connection) -> list[tuple[str, str]]:
    """Return the address and project of each store that has not been searched since the last erasure."""
    return connection.execute(
        "SELECT DISTINCT address, project FROM tb_private.external_views WHERE pending_item_keys <> '{}' "
        f"OR external_view_id IN (SELECT external_view_id FROM tb_private.external_keys WHERE {_IS_ERASED}) ORDER BY 1"
    ).fetchall()


def drain_pending_item_keys(transaction: Transaction, store_address: str, project: str) -> list[int]:
    """Clear the pending erasures of one store, and return the keys of their items. Needs the write lock."""
    views = "tb_private.external_views WHERE (address, project) = (%s, %s)"
    parameters = [store_address, project]
    item_keys = fetch_scalar(
        transaction, f"SELECT array(SELECT DISTINCT unnest(pending_item_keys) FROM {views})", parameters
    )
    transaction.execute(
        "UPDATE tb_private.external_views SET pending_item_keys = '{}' WHERE (address, project) = (%s, %s)", parameters
    )
    transaction.execute(
        "DELETE FROM tb_private.external_keys "
        f"WHERE {_IS_ERASED} AND external_view_id IN (SELECT external_view_id FROM {views})",
        parameters,
    )
    return item_keys


@contextmanager
def begin_copy_transaction(connection: Connection) -> Iterator[Transaction]:
    """Acquire the write lock, with planner settings for joins on the recorded keys."""
    with acquire_write_lock(connection) as transaction:
        # Keys that were just inserted have no statistics, so the planner would choose nested loops.
        transaction.execute("SET LOCAL jit = off; SET LOCAL enable_nestloop = off")
        yield transaction


def _build_recorded_keys_query(copy_id: int) -> str:
    return f"SELECT keys FROM tb_private.external_keys WHERE external_view_id = {copy_id}"


def has_recorded_keys(connection: Connection, copy_id: int) -> bool:
    return fetch_scalar(connection, f"SELECT EXISTS ({_build_recorded_keys_query(copy_id)})")


def insert_new_keys(transaction: Transaction, copy_id: int, keys_query: str, user_id_index: int | None) -> None:
    """Record the keys that are not yet recorded. `user_id_index` is the 0-based index of user_id in a key, if any."""
    user_id = "NULL" if user_id_index is None else f"keys[{user_id_index + 1}]"
    transaction.execute(
        f"INSERT INTO tb_private.external_keys SELECT {copy_id}, tb_private.compute_user_key({user_id}, salt), keys "
        f"FROM ({keys_query} EXCEPT {_build_recorded_keys_query(copy_id)}) AS new, tb_private.settings"
    )


def delete_unpublished_keys(
    transaction: Transaction, copy_id: int, keys_query: str, batch_size: int
) -> Iterator[list[list[str]]]:
    """Delete the recorded keys that are no longer published, and return them in batches.

    The rows of erased users stay, because they mark an erasure as pending.
    """
    cursor = transaction.execute(
        f"DELETE FROM tb_private.external_keys AS k WHERE external_view_id = {copy_id} "
        f"AND keys IN ({_build_recorded_keys_query(copy_id)} EXCEPT {keys_query}) "
        "AND NOT EXISTS (SELECT FROM tb_private.erased_users AS e WHERE e.user_key = k.user_key) RETURNING keys"
    )
    batches = iter(lambda: cursor.fetchmany(batch_size), [])
    return ([key for (key,) in batch] for batch in batches)


@contextmanager
def stream_recorded_rows(
    transaction: Transaction, copy_id: int, rows_query: str, batch_size: int
) -> Iterator[Iterator[list[Row]]]:
    """Open a server-side cursor for batches of the rows of `rows_query` whose column `_keys` is a recorded key."""
    with transaction.cursor("recorded_rows", binary=True) as cursor:
        cursor.execute(
            f"SELECT * FROM ({rows_query}) AS published WHERE _keys IN ({_build_recorded_keys_query(copy_id)})"
        )
        yield iter(lambda: cursor.fetchmany(batch_size), [])
