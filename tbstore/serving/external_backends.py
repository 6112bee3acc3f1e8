"""Deletes rows from each type of external online store that tbstore supports. Feast itself can only overwrite them.

An overwritten row still has the user's id in its key, so tbstore writes no personal data to a store of another type.
"""

import sqlite3
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from itertools import compress, islice
from pathlib import Path
from typing import Any, Protocol

from feast import FeatureView, RepoConfig
from feast.infra.key_encoding_utils import deserialize_entity_key, serialize_entity_key
from feast.infra.online_stores.helpers import compute_table_id, get_online_store_from_config
from feast.protos.feast.types.EntityKey_pb2 import EntityKey

from tbstore.db.compiler.terms import quote_identifier
from tbstore.errors import ExternalStoreError
from tbstore.serving import feast_internals

SCAN_BATCH_SIZE = 10_000

KeyMatcher = Callable[[Sequence[EntityKey]], list[bool]]


class Backend(Protocol):
    def delete_view_rows(self, feature_view: FeatureView, entity_keys: Sequence[EntityKey]) -> None:
        """Delete `entity_keys` from the current version of `feature_view`."""

    def delete_matching_keys(self, match_keys: KeyMatcher) -> None:
        """Delete the keys that `match_keys` marks from the whole project: all views, versions and feature services."""

    def delete_matching_rows(self, view_name: str, fields: Sequence[str], match_keys: KeyMatcher) -> None:
        """Delete the keys that `match_keys` marks from one view. `view_name` includes Feast's version."""

    def has_view(self, view_name: str) -> bool:
        """Return False if the store has dropped the view's table."""


def _select_matching_keys(serialized_keys: dict[bytes, bytes], match_keys: KeyMatcher) -> list[bytes]:
    """Return the stored keys whose entity key matches. `serialized_keys` maps each to its serialized entity key."""
    entity_keys = {}
    for stored_key, serialized_key in serialized_keys.items():
        try:
            entity_key = deserialize_entity_key(serialized_key)
        except (ValueError, struct.error):  # Feast did not write this key, or wrote it for another project.
            continue
        if len(entity_key.join_keys) == len(entity_key.entity_values):
            entity_keys[stored_key] = entity_key
    return list(compress(entity_keys, match_keys(list(entity_keys.values()))))


class _RedisBackend:
    """A key is an entity key followed by the project. Its hash has the fields of all views with that entity."""

    def __init__(self, config: RepoConfig) -> None:
        self._config = config
        self._client = feast_internals.get_redis_client(get_online_store_from_config(config.online_store), config)

    def delete_view_rows(self, feature_view: FeatureView, entity_keys: Sequence[EntityKey]) -> None:
        fields = feast_internals.build_redis_fields(self._config, feature_view)
        with self._client.pipeline(transaction=False) as pipeline:
            for entity_key in entity_keys:  # Redis deletes a key with its last field.
                pipeline.hdel(feast_internals.build_redis_key(self._config, entity_key), *fields)
            pipeline.execute()

    def delete_matching_keys(self, match_keys: KeyMatcher) -> None:
        for batch in self._iterate_matching_batches(match_keys):
            with self._client.pipeline(transaction=False) as pipeline:
                for redis_key in batch:
                    pipeline.delete(redis_key)
                pipeline.execute()

    def delete_matching_rows(self, view_name: str, fields: Sequence[str], match_keys: KeyMatcher) -> None:
        hash_fields = feast_internals.hash_redis_fields(view_name, fields)
        for batch in self._iterate_matching_batches(match_keys):
            with self._client.pipeline(transaction=False) as pipeline:
                for redis_key in batch:
                    if not redis_key.startswith(b"seq:"):  # That is no hash.
                        pipeline.hdel(redis_key, *hash_fields)
                pipeline.execute()

    def has_view(self, view_name: str) -> bool:
        return True

    def _iterate_matching_batches(self, match_keys: KeyMatcher) -> Iterator[list[bytes]]:
        redis_keys = self._client.scan_iter(f"*{self._config.project}", count=SCAN_BATCH_SIZE)
        while batch := list(islice(redis_keys, SCAN_BATCH_SIZE)):
            serialized_keys = {redis_key: self._extract_entity_key(redis_key) for redis_key in batch}
            yield _select_matching_keys(serialized_keys, match_keys)

    def _extract_entity_key(self, redis_key: bytes) -> bytes:
        project = self._config.project.encode()
        if redis_key.startswith(b"seq:" + project + b":"):  # A view in append mode has the prefix seq:PROJECT:VIEW:.
            redis_key = redis_key.split(b":", 3)[-1]
        return redis_key.removesuffix(project)


class _SqlBackend:
    """Each version of a view is a table named PROJECT_VIEW, with a row for each entity key and feature."""

    placeholder: str
    tables_query: str  # Returns the name of each table with Feast's columns.

    def __init__(self, config: RepoConfig) -> None:
        self._config = config

    def open_connection(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def delete_view_rows(self, feature_view: FeatureView, entity_keys: Sequence[EntityKey]) -> None:
        config = self._config
        table = compute_table_id(config.project, feature_view, config.registry.enable_online_feature_view_versioning)
        serialized_keys = [serialize_entity_key(key, config.entity_key_serialization_version) for key in entity_keys]
        with self.open_connection() as connection:
            self._delete_rows(connection, table, serialized_keys)

    def delete_matching_keys(self, match_keys: KeyMatcher) -> None:
        prefix = f"{self._config.project}_"
        self._delete_from_tables([table for table in self._list_tables() if table.startswith(prefix)], match_keys)

    def delete_matching_rows(self, view_name: str, fields: Sequence[str], match_keys: KeyMatcher) -> None:
        self._delete_from_tables([f"{self._config.project}_{view_name}"], match_keys)

    def has_view(self, view_name: str) -> bool:
        return f"{self._config.project}_{view_name}" in self._list_tables()

    def _list_tables(self) -> list[str]:
        with self.open_connection() as connection:
            return [table for (table,) in connection.execute(self.tables_query)]

    def _delete_from_tables(self, tables: list[str], match_keys: KeyMatcher) -> None:
        with self.open_connection() as connection:
            for table in tables:
                for batch in self._iterate_key_batches(connection, table):
                    matching_keys = _select_matching_keys({key: key for key in batch}, match_keys)
                    self._delete_rows(connection, table, matching_keys)

    def _iterate_key_batches(self, connection: Any, table: str) -> Iterator[list[bytes]]:
        query = (
            f"SELECT DISTINCT entity_key FROM {quote_identifier(table)} WHERE entity_key > {self.placeholder} "
            f"ORDER BY entity_key LIMIT {SCAN_BATCH_SIZE}"
        )
        last_key = b""
        while batch := [key for (key,) in connection.execute(query, [last_key])]:
            yield batch
            last_key = batch[-1]

    def _delete_rows(self, connection: Any, table: str, serialized_keys: list[bytes]) -> None:
        statement = f"DELETE FROM {quote_identifier(table)} WHERE entity_key = {self.placeholder}"
        connection.cursor().executemany(statement, [[key] for key in serialized_keys])
        connection.commit()


class _SqliteBackend(_SqlBackend):
    placeholder = "?"
    tables_query = """
    SELECT t.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c
    WHERE t.type = 'table' AND t.rootpage > 0 AND c.name IN ('entity_key', 'feature_name')
    GROUP BY t.name HAVING count(*) = 2
    """

    def open_connection(self) -> AbstractContextManager[Any]:
        path = Path(feast_internals.get_sqlite_path(self._config)).resolve()
        connection = sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)  # A missing file is an error.
        connection.execute("PRAGMA secure_delete = on")  # Otherwise the file keeps the bytes of deleted rows.
        return closing(connection)


class _PostgresBackend(_SqlBackend):
    placeholder = "%s"
    tables_query = """
    SELECT relname FROM pg_class AS c JOIN pg_attribute ON attrelid = c.oid
    WHERE relkind = 'r' AND pg_table_is_visible(c.oid) AND attname IN ('entity_key', 'feature_name')
    GROUP BY relname HAVING count(*) = 2
    """

    def open_connection(self) -> AbstractContextManager[Any]:
        return feast_internals.open_postgres_connection(self._config)


_BACKENDS_BY_CONFIG_CLASS: dict[str, Callable[[RepoConfig], Backend]] = {
    "RedisOnlineStoreConfig": _RedisBackend,
    "SqliteOnlineStoreConfig": _SqliteBackend,
    "PostgreSQLOnlineStoreConfig": _PostgresBackend,
}


def is_erasable(config: RepoConfig) -> bool:
    """Return whether an erasure can find and delete keys in the online store of `config`."""
    is_supported = type(config.online_store).__name__ in _BACKENDS_BY_CONFIG_CLASS
    return is_supported and config.entity_key_serialization_version >= 3  # Feast cannot decode earlier versions.


def check_erasable(config: RepoConfig) -> None:
    if not is_erasable(config):
        raise ExternalStoreError(
            "tbstore cannot delete keys from this online store, so erased users would stay there. Use tbstore's own, "
            "or the type redis, postgres or sqlite with entity_key_serialization_version 3; "
            f"got {config.online_store.type} with version {config.entity_key_serialization_version}."
        )


def create_backend(config: RepoConfig) -> Backend:
    check_erasable(config)
    return _BACKENDS_BY_CONFIG_CLASS[type(config.online_store).__name__](config)
