"""Every use of a private Feast name, and every patch of Feast, with the reason why no public API replaces it.

tests/test_feast_internals.py checks these names against the installed Feast, and that no other module uses one.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import wraps
from itertools import groupby
from typing import Any, NamedTuple

import psycopg
import pyarrow as pa
from feast import FeatureService, FeatureStore, FeatureView, OnDemandFeatureView, RepoConfig, ValueType, utils
from feast.data_source import DataSource
from feast.infra.offline_stores.offline_store import RetrievalJob
from feast.infra.online_stores import helpers
from feast.infra.online_stores.online_store import OnlineStore
from feast.infra.online_stores.sqlite import SqliteOnlineStore
from feast.infra.passthrough_provider import PassthroughProvider
from feast.infra.registry.base_registry import BaseRegistry
from feast.infra.utils.postgres import connection_utils
from feast.protos.feast.core.DataSource_pb2 import DataSource as DataSourceProto
from feast.protos.feast.serving.ServingService_pb2 import GetOnlineFeaturesResponse
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from starlette.concurrency import run_in_threadpool

from tbstore.serving.config import StoreConfig

FeastRow = tuple[datetime | None, dict[str, Value] | None]  # What online_read returns for one key.
Wrapper = Callable[..., Any]  # Takes the wrapped function, followed by its arguments.


class RequestContext(NamedTuple):
    """The definitions that an online request refers to. The fields are Feast's, in its order."""

    feature_refs: list[str]
    on_demand_views: list[OnDemandFeatureView]
    join_keys_by_entity_name: dict[str, str]
    entity_types: dict[str, ValueType]
    join_keys: set[str]
    fields_by_view: list[tuple[FeatureView, list[str]]]  # The same object until Feast reloads its registry.
    output_names: frozenset[str]
    request_data_columns: set[str]
    has_keyless_view: bool


def get_request_context(
    registry: BaseRegistry, project: str, features: list[str] | FeatureService, full_feature_names: bool
) -> RequestContext:
    """Resolve and validate `features`.

    The registry's public methods parse protobufs on each call, which takes longer than a read. This function has the
    cache that Feast's generic path uses, so both paths see a changed definition at the same moment.
    """
    return RequestContext._make(utils._get_cached_request_context(registry, project, features, full_feature_names))


class ViewRead(NamedTuple):
    """The arguments of one call of `online_read`."""

    feature_view: FeatureView
    entity_keys: list[EntityKey]
    fields: list[str]


class MultiViewOnlineStore(OnlineStore):
    """An online store that gets all views of a request in one call.

    The public `online_read` is called once for each view, so a refresh could commit between two views of a request.
    The override must then do what the original does, with the same helpers: deduplicate keys and fill the response.
    """

    @abstractmethod
    def check_join_keys(self, feature_view: FeatureView, join_keys: Sequence[str]) -> None:
        """Raise an error if `join_keys` lack a key of `feature_view`."""

    @abstractmethod
    def read_views(self, config: RepoConfig, reads: Sequence[ViewRead]) -> list[list[FeastRow]]:
        """Return the result of `online_read` for each of `reads`."""

    def _read_features_per_fv(
        self,
        config: RepoConfig,
        grouped_refs: list[tuple[FeatureView, list[str]]],
        join_key_values: dict[str, list[Value]],
        entity_name_to_join_key_map: dict[str, str],
        online_features_response: GetOnlineFeaturesResponse,
        full_feature_names: bool,
        include_feature_view_version_metadata: bool,
    ) -> None:
        reads = []
        layouts = []  # For each view: the request's row indices for each distinct key, and its row count.
        for feature_view, fields in grouped_refs:
            self.check_join_keys(feature_view, list(join_key_values))
            keys, row_indices, row_count = utils._get_unique_entities(
                feature_view, join_key_values, entity_name_to_join_key_map
            )
            entity_keys = [EntityKey(join_keys=key.keys(), entity_values=key.values()) for key in keys]
            reads.append(ViewRead(feature_view, entity_keys, fields))
            layouts.append((row_indices, row_count))
        for read, (row_indices, row_count), rows in zip(reads, layouts, self.read_views(config, reads), strict=True):
            utils._populate_response_from_feature_data(
                read.fields,
                rows,
                row_indices,
                online_features_response,
                full_feature_names,
                read.feature_view,
                row_count,
                include_feature_view_version_metadata,
            )


def route_view_reads(store: OnlineStore, other_store: OnlineStore, is_routed: Callable[[FeatureView], bool]) -> None:
    """Make `store` leave the views of a request that satisfy `is_routed` to `other_store`, in the request's order.

    Redis and Postgres stores read all views of a request in these methods, with no call of the public `online_read`.
    """
    read, read_async = store._read_features_per_fv, store._read_features_per_fv_async

    def read_views(config: RepoConfig, grouped_refs: list[Any], *args: Any) -> None:
        for is_routed_group, refs in groupby(grouped_refs, lambda ref: is_routed(ref[0])):
            read_group = other_store._read_features_per_fv if is_routed_group else read
            read_group(config, list(refs), *args)

    async def read_views_async(config: RepoConfig, grouped_refs: list[Any], *args: Any) -> None:
        for is_routed_group, refs in groupby(grouped_refs, lambda ref: is_routed(ref[0])):
            if is_routed_group:
                await run_in_threadpool(other_store._read_features_per_fv, config, list(refs), *args)
            else:
                await read_async(config, list(refs), *args)

    vars(store).update(_read_features_per_fv=read_views, _read_features_per_fv_async=read_views_async)


class CustomDataSource(DataSource):
    """A source that is serialized as its class path, name and options. Feast declares `_to_proto_impl` abstract."""

    serialized_options = b""

    def _to_proto_impl(self) -> DataSourceProto:
        options = DataSourceProto.CustomSourceOptions(configuration=self.serialized_options)
        return DataSourceProto(
            name=self.name,
            custom_options=options if self.serialized_options else None,
            type=self.source_type(),
            data_source_class_type=f"{type(self).__module__}.{type(self).__name__}",
            timestamp_field=self.timestamp_field,
        )


class ArrowRetrievalJob(RetrievalJob):
    """Overriding the public `to_arrow` instead would skip Feast's on-demand views, validation and metrics."""

    @abstractmethod
    def read_table(self) -> pa.Table:
        """Return the rows, without on-demand features."""

    def _to_arrow_internal(self, timeout: int | None = None) -> pa.Table:
        return self.read_table()


def get_redis_client(redis_store: Any, config: RepoConfig) -> Any:
    """Return the client of a RedisOnlineStore. Feast has no method that lists or deletes entities, in any store."""
    return redis_store._get_client(config.online_store)


def build_redis_key(config: RepoConfig, entity_key: EntityKey) -> bytes:
    return helpers._redis_key(config.project, entity_key, config.entity_key_serialization_version)


def build_redis_fields(config: RepoConfig, feature_view: FeatureView) -> list[bytes]:
    """Return the fields that the current version of `feature_view` has in each Redis hash."""
    name = helpers.compute_versioned_name(feature_view, config.registry.enable_online_feature_view_versioning)
    return hash_redis_fields(name, [feature.name for feature in feature_view.features])


def hash_redis_fields(versioned_name: str, fields: Sequence[str]) -> list[bytes]:
    return [f"_ts:{versioned_name}".encode(), *(helpers._mmh3(f"{versioned_name}:{field}") for field in fields)]


def open_postgres_connection(config: RepoConfig) -> psycopg.Connection[Any]:
    """Connect as a PostgreSQLOnlineStore does, with its search_path."""
    return connection_utils._get_conn(config.online_store)


def get_sqlite_path(config: RepoConfig) -> str:
    return SqliteOnlineStore._get_db_path(config)


def patch_online_stores(*wrappers: Callable[[OnlineStore, RepoConfig], None]) -> None:
    """Call each of `wrappers` with the online store of each new provider, which it may modify.

    Reads, materializations, pushes and precomputed vectors use a stock online store with no call of any plug-in.
    """

    def initialize_provider(original: Callable[..., None], provider: PassthroughProvider, config: RepoConfig) -> None:
        original(provider, config)
        if isinstance(config.offline_store, StoreConfig) and provider.online_store:
            for wrap_store in wrappers:
                wrap_store(provider.online_store, config)

    _wrap_function(PassthroughProvider, "__init__", initialize_provider)


def patch_feast(
    *,
    push: Wrapper,
    push_async: Wrapper,
    precompute: Wrapper,
    get_historical_features: Wrapper,
    get_app: Wrapper,
    materialize: Wrapper,
    materialize_odfv: Wrapper,
    teardown: Wrapper,
    get_repo_contents: Wrapper,
    apply: Wrapper,
) -> None:
    """Wrap the functions whose behaviour no plug-in can change.

    Args:
        push: Wraps `FeatureStore.push`. Before a plug-in sees the frame, Feast requires exactly the view's columns,
            converts ids to text after they may have been rounded, and reads naive times as UTC.
        push_async: Wraps `FeatureStore.push_async`, which the server calls if the online store has async writes.
        precompute: Wraps `FeatureStore.precompute_feature_service`, which stores the values of any view.
        get_historical_features: Wraps `FeatureStore.get_historical_features`, which reads naive times as UTC too.
        get_app: Wraps `feature_server.get_app`, whose app answers most invalid requests with status 500.
        materialize: Wraps `FeatureStore.materialize` and `materialize_incremental`, to add a step at their end.
        materialize_odfv: Wraps `FeatureStore._materialize_odfv`, which runs before the compute engine and without it.
        teardown: Wraps `FeatureStore.teardown`, which leaves the rows of on-demand views.
        get_repo_contents: Wraps `repo_operations._get_repo_contents`, the step of `feast apply` and `feast plan` that
            has both the repo's definitions and its settings.
        apply: Wraps `FeatureStore.apply`, which replaces a registered view that has the same name, and does not
            tell the online store of a removed on-demand view.
    """
    from feast import feature_server, repo_operations

    _wrap_function(FeatureStore, "push", push)
    _wrap_function(FeatureStore, "push_async", push_async)
    _wrap_function(FeatureStore, "precompute_feature_service", precompute)
    _wrap_function(FeatureStore, "get_historical_features", get_historical_features)
    _wrap_function(feature_server, "get_app", get_app)
    _wrap_function(FeatureStore, "materialize", materialize)
    _wrap_function(FeatureStore, "materialize_incremental", materialize)
    _wrap_function(FeatureStore, "_materialize_odfv", materialize_odfv)
    _wrap_function(FeatureStore, "teardown", teardown)
    _wrap_function(repo_operations, "_get_repo_contents", get_repo_contents)
    _wrap_function(FeatureStore, "apply", apply)


def _wrap_function(owner: object, name: str, wrapper: Wrapper) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call_wrapper)
