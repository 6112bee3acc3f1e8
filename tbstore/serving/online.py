"""The online store. It serves tbstore's views from the tables that a refresh publishes, with no copy.

Every read becomes a list of lookups for one `OnlineReader`. Keys and rows pass through Feast's protobufs only where a
request needs Feast, such as for on-demand views or non-text keys.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import Any, Literal

import psycopg
from feast import FeatureService, FeatureView, RepoConfig
from feast.infra.registry.base_registry import BaseRegistry
from feast.infra.supported_async_methods import SupportedAsyncMethods
from feast.online_response import OnlineResponse
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.type_map import feast_value_type_to_python_type
from starlette.concurrency import run_in_threadpool

from tbstore.db.queries.serving import feast_rows
from tbstore.errors import StaleDefinitionError, TbstoreError
from tbstore.events.pushes import push_events
from tbstore.features.online.plan import LookupRequest, LookupResult
from tbstore.features.online.reader import OnlineReader
from tbstore.serving.config import StoreConfig, open_store_connection, select_store_config
from tbstore.serving.feast_internals import FeastRow, MultiViewOnlineStore, ViewRead, get_request_context
from tbstore.serving.live_scores import is_score_request, read_online_scores
from tbstore.serving.lookups.protobufs import decode_entity_key
from tbstore.serving.lookups.requests import (
    EntityRows,
    PreparedRequestCache,
    validate_entity_rows,
)
from tbstore.serving.lookups.stored_rows import WrittenRow, write_rows
from tbstore.serving.lookups.view_lookup import FeastViewLookup, create_lookup
from tbstore.serving.pushes import is_push_view
from tbstore.serving.realtime_guard import StoredCopyGuard
from tbstore.serving.source import TIMESTAMP_FIELD, is_tbstore_view, read_current_definition, resolve_key_columns

# A user attribute with another type fails in its cast from JSON, with a DataError.
SCHEMA_ERRORS = (psycopg.ProgrammingError, psycopg.DataError, StaleDefinitionError)


class TbstoreOnlineStoreConfig(StoreConfig):
    type: Literal["tbstore.serving.online.TbstoreOnlineStore"] = "tbstore.serving.online.TbstoreOnlineStore"


class TbstoreOnlineStore(MultiViewOnlineStore):
    async_supported = SupportedAsyncMethods(read=True)

    def __init__(self) -> None:
        self._readers_by_db: dict[str, OnlineReader] = {}
        self._request_cache = PreparedRequestCache()
        self._guard = StoredCopyGuard()

    def _get_reader(self, config: RepoConfig) -> OnlineReader:
        db = select_store_config(config).db
        return self._readers_by_db.get(db) or self._readers_by_db.setdefault(db, OnlineReader(db))

    def _read_rows(self, config: RepoConfig, requests: Sequence[LookupRequest]) -> list[LookupResult]:
        if any(map(is_score_request, requests)):
            other_requests = list(filterfalse(is_score_request, requests))
            other_results = iter(self._read_rows(config, other_requests) if other_requests else ())
            db = select_store_config(config).db
            return [read_online_scores(db, r) if is_score_request(r) else next(other_results) for r in requests]
        try:
            return self._get_reader(config).read_rows(requests)
        except SCHEMA_ERRORS as error:
            _explain_error(config, requests, error)
            raise

    async def _read_rows_async(self, config: RepoConfig, requests: Sequence[LookupRequest]) -> list[LookupResult]:
        if any(map(is_score_request, requests)):  # A model would block the event loop.
            return await run_in_threadpool(self._read_rows, config, requests)
        try:
            return await self._get_reader(config).read_rows_async(requests)
        except SCHEMA_ERRORS as error:
            await run_in_threadpool(_explain_error, config, requests, error)
            raise

    def get_online_features(
        self,
        config: RepoConfig,
        features: list[str] | FeatureService,
        entity_rows: EntityRows,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        include_feature_view_version_metadata: bool = False,
    ) -> OnlineResponse:
        context = get_request_context(registry, project, features, full_feature_names)
        if not include_feature_view_version_metadata:
            request = self._request_cache.bind_request(context, entity_rows, full_feature_names)
            if request:
                return request.build_response(self._read_rows(config, request.lookup_requests))

        validate_entity_rows(entity_rows, context)
        self._guard.check_request(config, registry, context)
        if isinstance(features, FeatureService) and features.precompute_online:  # See write_precomputed_vector.
            features = copy.copy(features)
            features.precompute_online = False
        return super().get_online_features(
            config, features, entity_rows, registry, project, full_feature_names, include_feature_view_version_metadata
        )

    async def get_online_features_async(
        self,
        config: RepoConfig,
        features: list[str] | FeatureService,
        entity_rows: EntityRows,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        include_feature_view_version_metadata: bool = False,
    ) -> OnlineResponse:
        if not include_feature_view_version_metadata:
            context = get_request_context(registry, project, features, full_feature_names)
            request = self._request_cache.bind_request(context, entity_rows, full_feature_names)
            if request:
                return request.build_response(await self._read_rows_async(config, request.lookup_requests))

        # Feast's conversions and on-demand transformations would block the event loop.
        return await run_in_threadpool(
            self.get_online_features,
            config,
            features,
            entity_rows,
            registry,
            project,
            full_feature_names,
            include_feature_view_version_metadata,
        )

    def check_join_keys(self, feature_view: FeatureView, join_keys: Sequence[str]) -> None:
        resolve_key_columns(feature_view, join_keys)

    def read_views(self, config: RepoConfig, reads: Sequence[ViewRead]) -> list[list[FeastRow]]:
        lookups = [create_lookup(config.project, read.feature_view, read.fields) for read in reads]
        requests = [lookup.build_entity_request(read.entity_keys) for lookup, read in zip(lookups, reads, strict=True)]
        results = self._read_rows(config, requests)
        return [
            [(None, None) if row is None else lookup.convert_row(row) for row in rows]
            for lookup, rows in zip(lookups, results, strict=True)
        ]

    def online_read(
        self,
        config: RepoConfig,
        table: FeatureView,
        entity_keys: list[EntityKey],
        requested_features: list[str] | None = None,
    ) -> list[FeastRow]:
        fields = requested_features or [feature.name for feature in table.features]
        [rows] = self.read_views(config, [ViewRead(table, entity_keys, fields)])
        return rows

    async def online_read_async(
        self,
        config: RepoConfig,
        table: FeatureView,
        entity_keys: list[EntityKey],
        requested_features: list[str] | None = None,
    ) -> list[FeastRow]:
        return await run_in_threadpool(self.online_read, config, table, entity_keys, requested_features)

    def online_write_batch(
        self, config: RepoConfig, table: FeatureView, data: list[WrittenRow], progress: Callable[[int], Any] | None
    ) -> None:
        if is_push_view(table):
            push_events(config.online_store.db, map(_decode_event, data))
        elif is_tbstore_view(table):
            raise TbstoreError(f"{table.name} is computed from events. Load them, or push to the source `events`.")
        else:
            with open_store_connection(config.online_store) as connection:
                write_rows(connection, config.project, table, data)
        if progress:
            progress(len(data))

    async def online_write_batch_async(
        self, config: RepoConfig, table: FeatureView, data: list[WrittenRow], progress: Callable[[int], Any] | None
    ) -> None:
        await run_in_threadpool(self.online_write_batch, config, table, data, progress)

    def write_precomputed_vector(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. A feature service is read from its views, as a stored vector would be stale after a refresh."""

    def update(self, config: RepoConfig, tables_to_delete: Sequence[FeatureView], *args: Any, **kwargs: Any) -> None:
        """Delete the rows of `tables_to_delete`. New views need no DDL, as the migrations create all tables."""
        self.teardown(config, tables_to_delete)

    def teardown(self, config: RepoConfig, tables: Sequence[FeatureView], *args: Any, **kwargs: Any) -> None:
        """Delete only the rows that Feast wrote for `tables`. Events and published features are kept."""
        with open_store_connection(config.online_store) as connection:
            for feature_view in tables:
                feast_rows.delete_rows(connection, config.project, feature_view.name)


def _explain_error(config: RepoConfig, requests: Sequence[LookupRequest], error: Exception) -> None:
    """Raise an error that names the change, if `requests` failed because a declared view has changed."""
    with open_store_connection(select_store_config(config)) as connection:
        for lookup, _ in requests:
            if isinstance(lookup, FeastViewLookup):
                read_current_definition(connection, lookup.feature_view, lookup.fields)
        if isinstance(error, psycopg.DataError):  # Such as for pruned days. Leaving the block translates it.
            raise error


def _decode_event(row: WrittenRow) -> dict[str, Any]:
    entity_key, values, event_time, _ = row
    fields = {name: feast_value_type_to_python_type(value) for name, value in values.items()}
    return decode_entity_key(entity_key) | fields | {TIMESTAMP_FIELD: event_time}
