"""Copies tbstore's views to an external online store, such as Redis, and removes lapsed and erased keys from it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from feast import FeatureView, RepoConfig
from feast.infra.online_stores.helpers import compute_versioned_name, get_online_store_from_config
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.repo_config import load_repo_config

from tbstore.db.connection import Connection, acquire_write_lock
from tbstore.db.queries.operations.privacy import find_erased_ids, find_values_with_keys
from tbstore.db.queries.serving import external_copies
from tbstore.db.queries.serving.external_copies import ExternalCopy
from tbstore.errors import ExternalStoreError
from tbstore.features.views.catalogue import read_declared_views
from tbstore.serving.declared_views import build_feature_view
from tbstore.serving.external_backends import Backend, create_backend
from tbstore.serving.lookups.protobufs import decode_entity_key, encode_feature_values, get_value_types
from tbstore.serving.lookups.stored_rows import extract_user_ids
from tbstore.serving.source import is_declared_view, read_current_definition

BATCH_SIZE = 2000
SELECT_NO_KEYS = "SELECT null::text[] WHERE false"
_SECRET_SETTING = re.compile(r"pass|secret|token|credential|private|api_?key", re.IGNORECASE)
_SECRET_SUBSTRING = re.compile(r"[,;&]?\w*(password|secret|token)=[^,;&]*|(?<=://)[^/]*@", re.IGNORECASE)
_ADDRESS_SETTING = re.compile(r"^type$|connection_string|host|port|path|ur[il]|database|schema|region|project|instance")


def _redact_secrets(settings: Any) -> Any:
    if isinstance(settings, str):
        return _SECRET_SUBSTRING.sub("", settings)
    if not isinstance(settings, dict):
        return settings
    # An empty secret stays, so that settings with no secret equal their redacted form.
    return {
        name: None if value and _SECRET_SETTING.search(name) else _redact_secrets(value)
        for name, value in settings.items()
    }


def format_store_address(config: RepoConfig) -> str:
    """Return the text that identifies the online store, such as `redis localhost:6379`."""
    settings = _redact_secrets(config.online_store.model_dump(mode="json"))
    return " ".join(str(value) for name, value in settings.items() if value and _ADDRESS_SETTING.search(name))


class _ViewWriter:
    """Writes the rows of one view to an external store."""

    def __init__(
        self, connection: Connection, config: RepoConfig, feature_view: FeatureView, former_fields: Iterable[str]
    ) -> None:
        self._null_values = {field: Value() for field in former_fields}
        self.fields = [feature.name for feature in feature_view.features]
        self.view = read_current_definition(connection, feature_view, self.fields)
        self._config = config
        self._feature_view = feature_view
        self._backend = create_backend(config)
        self._online_store = get_online_store_from_config(config.online_store)

    def write_rows(self, rows: Iterable[tuple[Any, ...]]) -> None:
        """Write `rows`, each of which has the fields and then the list of its key values."""
        value_types = get_value_types(self.view, self.fields)
        self._write_batch([(self._encode_key(row[-1]), encode_feature_values(value_types, row)) for row in rows])

    def delete_rows(self, keys: Iterable[Sequence[str]]) -> None:
        # A key of another length is from a version of the view with other entities, which Feast no longer reads.
        entity_keys = [self._encode_key(key) for key in keys if len(key) == len(self.view.keys)]
        self._backend.delete_view_rows(self._feature_view, entity_keys)

    def _encode_key(self, key: Sequence[str]) -> EntityKey:
        return EntityKey(join_keys=self.view.keys, entity_values=[Value(string_val=value) for value in key])

    def _write_batch(self, rows: list[tuple[EntityKey, dict[str, Value]]]) -> None:
        # Feast's stores skip a row that is not newer than the stored one, so the event time is the time of writing.
        now = datetime.now(UTC)
        batch: list[Any] = [(key, self._null_values | values, now, None) for key, values in rows]
        self._online_store.online_write_batch(self._config, self._feature_view, batch, None)


def describe_copy(config: RepoConfig, feature_view: FeatureView, declared_keys: dict[str, bool]) -> ExternalCopy:
    settings = config.online_store.model_dump(mode="json")
    return ExternalCopy(
        store_address=format_store_address(config),
        project=config.project,
        view_name=feature_view.name,
        store_settings=settings if settings == _redact_secrets(settings) else None,
        key_serialization_version=config.entity_key_serialization_version,
        repo_directory=str(Path(config.repo_path or ".").resolve()),
        declared_keys=declared_keys,
    )


def _qualify_dimension(key: str) -> str:
    """Return the entry of declared_keys for `key` beside user_id. In a user's own view, `key` alone can be a person."""
    return f"user_id/{key}"


def _extract_user_ids(entity_key: EntityKey, declared_keys: Mapping[str, bool]) -> list[str]:
    """Leave out the property in a key of a declared view, whose value can equal an erased user's id by chance."""
    names = entity_key.join_keys
    if len(names) == 2 and "user_id" in names:
        dimensions = {name: False for name in names if _qualify_dimension(name) in declared_keys}
        declared_keys = {**dimensions, **declared_keys}
    return extract_user_ids(entity_key, declared_keys)


def has_copied_rows(connection: Connection, config: RepoConfig, feature_view: FeatureView) -> bool:
    copy_id = external_copies.upsert_copy(connection, describe_copy(config, feature_view, {}))
    return external_copies.has_recorded_keys(connection, copy_id)


def copy_view(
    connection: Connection, config: RepoConfig, feature_view: FeatureView, former_fields: Iterable[str] = ()
) -> None:
    """Write the published rows of `feature_view` to the online store of `config`, and delete its lapsed keys there.

    Those of `former_fields` that the view no longer has are overwritten with nulls. A real-time view is read
    from Postgres, so this only deletes the rows that it had as a batch view.
    """
    writer = _ViewWriter(connection, config, feature_view, former_fields)
    view = writer.view
    copy = describe_copy(config, feature_view, {})
    if is_declared_view(feature_view):  # An erasure must find each of Feast's versions of the view.
        name = compute_versioned_name(feature_view, config.registry.enable_online_feature_view_versioning)
        markers = [external_copies.DECLARED_VIEW_MARKER, *map(_qualify_dimension, view.keys[1:])]
        copy = replace(copy, view_name=name, declared_keys=dict.fromkeys(markers, False))
    copy_id = external_copies.upsert_copy(connection, copy)
    if view.is_realtime:
        with external_copies.begin_copy_transaction(connection) as transaction:
            for keys in external_copies.delete_unpublished_keys(transaction, copy_id, SELECT_NO_KEYS, BATCH_SIZE):
                writer.delete_rows(keys)
        return
    key_array = f"ARRAY[{', '.join(f'r.{key}' for key in view.keys)}]"
    from_clause = f"FROM ({view.build_published_keys_query()}) AS r {view.build_online_joins()}"
    keys_query = f"SELECT {key_array} AS keys {from_clause}"
    rows_query = f"SELECT {view.build_select_list(writer.fields)}, {key_array} AS _keys {from_clause}"
    user_id_index = view.keys.index("user_id") if "user_id" in view.keys else None

    # Commit the keys before writing any row, so that an erasure also finds the rows of a copy that failed.
    with external_copies.begin_copy_transaction(connection) as transaction:
        external_copies.insert_new_keys(transaction, copy_id, keys_query, user_id_index)
    # Hold the write lock so that an erasure cannot commit between reading a row and writing it.
    with external_copies.begin_copy_transaction(connection) as transaction:
        for keys in external_copies.delete_unpublished_keys(transaction, copy_id, keys_query, BATCH_SIZE):
            writer.delete_rows(keys)
        with external_copies.stream_recorded_rows(transaction, copy_id, rows_query, BATCH_SIZE) as batches:
            for rows in batches:
                writer.write_rows(rows)


def _load_copy_config(copy: ExternalCopy) -> RepoConfig:
    """Return the configuration of `copy`. Settings with a secret were not recorded, and are read from the repo."""
    repo_directory = Path(copy.repo_directory)
    if copy.store_settings is None:
        config = load_repo_config(repo_directory, repo_directory / "feature_store.yaml")
        if (format_store_address(config), config.project) != (copy.store_address, copy.project):
            raise ExternalStoreError(f"the repo in {repo_directory} now has a different online_store or project")
        return config
    return RepoConfig(
        project=copy.project,
        registry="unused",
        online_store=copy.store_settings,
        entity_key_serialization_version=copy.key_serialization_version,
        repo_path=repo_directory,
    )


def mark_erased_keys(
    connection: Connection, declared_keys: Mapping[str, bool], item_keys: list[int], entity_keys: Sequence[EntityKey]
) -> list[bool]:
    """Return whether each of `entity_keys` has an erased user, or a keyword whose salted hash is in `item_keys`."""
    ids_by_row = [_extract_user_ids(entity_key, declared_keys) for entity_key in entity_keys]
    erased_ids = find_erased_ids(connection, set(chain(*ids_by_row)))
    is_erased = [not erased_ids.isdisjoint(user_ids) for user_ids in ids_by_row]
    if not item_keys:
        return is_erased
    # Keys with `item` are left to _update_item_views. A user's own view of items is a catalogue, and stays.
    keywords = [decode_entity_key(entity_key).get("keyword") for entity_key in entity_keys]
    erased_keywords = find_values_with_keys(connection, set(map(str, filter(None, keywords))), item_keys)
    return [has_user or keyword in erased_keywords for has_user, keyword in zip(is_erased, keywords, strict=True)]


def _mark_erased_items(connection: Connection, item_keys: list[int], entity_keys: Sequence[EntityKey]) -> list[bool]:
    items = [key.entity_values[0].string_val if key.join_keys == ["item"] else "" for key in entity_keys]
    erased_items = find_values_with_keys(connection, set(items) - {""}, item_keys)
    return [item in erased_items for item in items]


def _mark_all_items(entity_keys: Sequence[EntityKey]) -> list[bool]:
    return [key.join_keys == ["item"] for key in entity_keys]


def _update_item_views(connection: Connection, config: RepoConfig, backend: Backend, item_keys: list[int]) -> None:
    """Copy the declared views of items again. A value such as an item's last order can be an erased user's."""
    current_views = read_declared_views(connection)
    copies = external_copies.list_item_view_copies(connection, format_store_address(config), config.project)
    for stored_name, view_name, fields in copies:
        if not backend.has_view(stored_name):
            continue
        view = current_views.get(view_name)
        if view is None or view.is_realtime or view.keys != ("item",):
            backend.delete_matching_rows(stored_name, fields, _mark_all_items)
            continue
        if item_keys:
            backend.delete_matching_rows(stored_name, fields, partial(_mark_erased_items, connection, item_keys))
        feature_view = build_feature_view(view)
        feature_view.name = stored_name
        copy_view(connection, config, feature_view, fields)


def _delete_erased_keys(connection: Connection, store_address: str, project: str) -> None:
    """Search all keys of `project`, because Feast also writes keys that tbstore has not recorded."""
    # If the store is unreachable, the rollback keeps the erasure pending for the next attempt.
    with acquire_write_lock(connection) as transaction:
        item_keys = external_copies.drain_pending_item_keys(transaction, store_address, project)
        declared_keys = external_copies.fetch_declared_keys(transaction, store_address, project)
        copy = external_copies.fetch_latest_copy(transaction, store_address, project)
        if copy:  # Otherwise the store has just been unregistered.
            config = _load_copy_config(copy)
            backend = create_backend(config)
            backend.delete_matching_keys(partial(mark_erased_keys, transaction, declared_keys, item_keys))
            _update_item_views(transaction, config, backend, item_keys)


def finish_erasures(connection: Connection) -> list[str]:
    """Delete erased users and items from every external store, and return a message for each store that failed."""
    errors_by_address: dict[str, str] = {}
    for address, project in external_copies.list_pending_stores(connection):
        if address in errors_by_address:
            continue
        try:
            _delete_erased_keys(connection, address, project)
        except Exception as error:  # Each store's client has its own exception types.
            first_line = _redact_secrets(str(error)).partition("\n")[0]
            errors_by_address[address] = f"{type(error).__name__}: {first_line}"
    return [
        f"deleting from {address!r} failed ({cause}). Run it again when that store is reachable. "
        f"If the store no longer exists, run: tbstore feast forget {address!r}"
        for address, cause in errors_by_address.items()
    ]
