"""Erasing users, and exporting all that is stored about one."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tbstore.db.citus import analyze_copied_pairs
from tbstore.db.compiler.definitions import FEATURE_SCHEMA, list_keys
from tbstore.db.connection import (
    Connection,
    acquire_write_lock,
    begin_transaction,
    fetch_records,
    fetch_scalar,
    set_store_formats,
)
from tbstore.db.queries.features.definitions import read_current_views
from tbstore.db.queries.operations.privacy import (
    delete_external_store,
    delete_saved_file,
    has_pending_erasures,
    insert_pending_erasures,
    list_external_store_addresses,
    list_personal_tables,
    read_erased_users,
    read_salt_fingerprint,
    read_user_rows,
    wait_for_external_writes,
)
from tbstore.errors import ExternalStoreError, TbstoreError
from tbstore.operations.erasure_list import ErasureList, read_erasure_list, write_erasure_list
from tbstore.utils.ids import normalize_user_id


def parse_user_ids(users: object) -> list[str]:
    """Return the distinct, normalized ids of `users`, which is one id or an iterable of ids."""
    # Iterating over these yields byte values or columns, so the wrong users would be erased, irreversibly.
    if isinstance(users, bytes | bytearray) or hasattr(users, "columns"):
        raise TbstoreError(
            f"users must be an id or an iterable of ids, such as one column of a table; got {type(users).__name__}."
        )
    raw_ids = users if isinstance(users, Iterable) and not isinstance(users, str) else [users]
    user_ids = []
    for raw_id in raw_ids:
        user_id = normalize_user_id(raw_id)
        if user_id is None or "\0" in user_id:
            raise TbstoreError(f"{raw_id!r} is not a valid user id. Nothing was changed.")
        user_ids.append(user_id)
    return list(dict.fromkeys(user_ids))


def erase_users(connection: Connection, user_ids: list[str], *, opted_out: bool) -> int:
    """Erase `user_ids`, and exclude them from later loads. Return how many of them had events."""
    # Before the transaction: Citus cannot analyze, as the owner, shards that another role has read in it.
    known_count = fetch_scalar(connection, "SELECT count(*) FROM tb.users WHERE user_id = ANY(%s)", [user_ids])
    with acquire_write_lock(connection) as transaction:
        transaction.execute("CALL tb.erase(%s, %s)", [user_ids, opted_out])
    _finish_erasure(connection)
    return known_count


def export_erasure_list(connection: Connection, path: str | os.PathLike[str]) -> int:
    """Write the salted keys of all erased users to `path`, and return their number."""
    users = read_erased_users(connection)
    write_erasure_list(Path(path), ErasureList(salt_fingerprint=read_salt_fingerprint(connection), users=users))
    return len(users)


def apply_erasure_list(connection: Connection, path: str | os.PathLike[str]) -> int:
    """Erase the users of the list at `path`. Return how many of them the store had not erased yet."""
    erasure_list = read_erasure_list(Path(path))
    with acquire_write_lock(connection) as transaction:
        if erasure_list.salt_fingerprint != read_salt_fingerprint(transaction):
            raise TbstoreError(
                f"{path} is from a store with another salt, so its keys match no user here. Nothing was changed. "
                "Apply it to a restored backup of that store, or erase the users by id."
            )
        new_count = insert_pending_erasures(transaction, erasure_list.users)
        transaction.execute("CALL tb.erase('{}')")
    _finish_erasure(connection)
    return new_count


def _finish_erasure(connection: Connection) -> None:
    analyze_copied_pairs(connection)  # The planner's statistics contain samples of items.
    finish_erasures(connection)


def finish_erasures(connection: Connection) -> None:
    """Propagate pending erasures to external online stores and saved files. Feast is imported only if there are any."""
    if not has_pending_erasures(connection):
        return
    from tbstore.serving import external_store
    from tbstore.serving.historical import saved_datasets

    wait_for_external_writes(connection)
    failures = external_store.finish_erasures(connection) + saved_datasets.finish_erasures(connection)
    if failures:
        raise ExternalStoreError("\n".join(f"The erasure is NOT complete: {failure}" for failure in failures))


def unregister_external_store(connection: Connection, address: str) -> None:
    """Stop tracking the online store, or the saved file, at `address`."""
    with acquire_write_lock(connection) as transaction:
        if delete_saved_file(transaction, address):
            return
        addresses = list_external_store_addresses(transaction)
        if address not in addresses:
            choices = ", ".join(map(repr, addresses)) or "none"
            raise TbstoreError(f"No view was materialized to {address!r}. The external online stores are: {choices}")
        delete_external_store(transaction, address)


def export_user(connection: Connection, user_id: str) -> dict[str, Any]:
    """Return `user_id` and its rows by table name, as JSON types. Scores are by campaign, and features by view."""
    export: dict[str, Any] = {"user_id": user_id}
    with begin_transaction(connection) as transaction:
        transaction.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        set_store_formats(transaction, local=True)
        user_key = fetch_scalar(transaction, "SELECT unnest(tb.user_keys(%s))", [[user_id]])
        for table in list_personal_tables(transaction):
            if rows := read_user_rows(transaction, table, user_key):
                export[table] = rows
        if "scores" in export:
            query = "SELECT campaign, score FROM tb.scores WHERE user_id = %s"
            export["scores"] = fetch_records(transaction, query, [user_id])
        if rows_by_view := _read_declared_rows(transaction, user_id):
            export["declared_views"] = rows_by_view
    return export


def _read_declared_rows(connection: Connection, user_id: str) -> dict[str, list[dict[str, Any]]]:
    """Return the user's published or real-time rows of each declared view that has any."""
    rows_by_view = {}
    for view in read_current_views(connection):
        keys = list_keys(view.definition["entities"])
        if "user_id" in keys:
            order = ", ".join(f"v.{key}" for key in keys)
            query = f"SELECT to_json(v.*) FROM {FEATURE_SCHEMA}.{view.name} AS v WHERE user_id = %s ORDER BY {order}"
            if rows := [row for (row,) in connection.execute(query, [user_id])]:
                rows_by_view[view.name] = rows
    return rows_by_view
