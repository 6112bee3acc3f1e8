"""Filters what Feast writes to an external online store: a user's own views, and precomputed feature vectors.

Without the filter, the next materialization or push of such a view would bring an erased user back.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

import psycopg
from feast import FeatureView, RepoConfig
from feast.infra.online_stores.online_store import OnlineStore
from starlette.concurrency import run_in_threadpool

from tbstore.db.connection import Connection, connect_to_url, resolve_url
from tbstore.db.errors import translate_database_errors
from tbstore.db.queries.operations.privacy import begin_external_write
from tbstore.db.queries.serving import external_copies
from tbstore.errors import ExternalStoreError
from tbstore.serving.config import StoreConfig
from tbstore.serving.external_backends import check_erasable, is_erasable
from tbstore.serving.external_store import describe_copy, mark_erased_keys
from tbstore.serving.lookups.stored_rows import WrittenRow, read_declared_keys
from tbstore.utils.user_keys import select_user_keys

WRITE_METHODS = ("online_write_batch", "online_append")
PRECOMPUTED_VIEW_PREFIX = "__precomputed__"


class _WriteFilter:
    def __init__(self, db: str) -> None:
        self._db = db
        self._thread_state = threading.local()

    def _get_connection(self) -> Connection:
        """Return this thread's connection. Feast writes each precomputed vector in a separate call."""
        connection = getattr(self._thread_state, "connection", None)
        if connection:
            with suppress(psycopg.OperationalError):
                connection.execute("")
                return connection
        self._thread_state.connection = connect_to_url(resolve_url(self._db))
        return self._thread_state.connection

    def write_rows(
        self,
        write: Callable[..., None],
        config: RepoConfig,
        table: FeatureView,
        data: Sequence[WrittenRow],
        progress: Callable[[int], Any] | None = None,
    ) -> None:
        """Call `write` with the rows of `data` that have no erased user. The parameters have Feast's names."""
        if not data:
            return
        copy = describe_copy(config, table, read_declared_keys(table, data))
        has_users = bool(select_user_keys(data[0][0].join_keys, copy.declared_keys))
        is_precomputed = table.name.startswith(PRECOMPUTED_VIEW_PREFIX)
        if has_users:
            check_erasable(config)
        elif not is_erasable(config):
            write(config, table, data, progress)
            return
        with translate_database_errors():
            connection = self._get_connection()
            if not is_precomputed:  # Its views have registered the store.
                _record_copy(connection, copy)
            with begin_external_write(connection) as transaction:
                declared_keys = external_copies.fetch_declared_keys(transaction, copy.store_address, copy.project)
                entity_keys = [row[0] for row in data]
                is_erased = mark_erased_keys(transaction, declared_keys | copy.declared_keys, [], entity_keys)
                write(config, table, list(compress(data, (not flag for flag in is_erased))), progress)


def _record_copy(connection: Connection, copy: external_copies.ExternalCopy) -> None:
    if external_copies.can_record_copies(connection):
        external_copies.upsert_copy(connection, copy)
    elif not external_copies.fetch_latest_copy(connection, copy.store_address, copy.project):
        raise ExternalStoreError(
            f"Erasures would not reach {copy.store_address!r}, and this role cannot register that store. "
            "Run `feast materialize` once as the store's owner or a loader."
        )


def filter_online_writes(online_store: OnlineStore, config: RepoConfig) -> None:
    """Replace the write methods of an external `online_store` with ones that leave out erased users."""
    if isinstance(config.online_store, StoreConfig):
        return
    write_filter = _WriteFilter(config.offline_store.db)
    for method_name in WRITE_METHODS:
        write_rows = partial(write_filter.write_rows, getattr(online_store, method_name))
        setattr(online_store, method_name, write_rows)
        setattr(online_store, f"{method_name}_async", partial(run_in_threadpool, write_rows))
