"""Sends the reads of real-time views to Postgres, when the repo's online store is external."""

import copy
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from feast import FeatureService, FeatureStore, FeatureView, RepoConfig
from feast.infra.online_stores.online_store import OnlineStore
from feast.infra.registry.base_registry import BaseRegistry
from feast.online_response import OnlineResponse
from starlette.concurrency import run_in_threadpool

from tbstore.serving.config import StoreConfig
from tbstore.serving.feast_internals import FeastRow, RequestContext, get_request_context, route_view_reads
from tbstore.serving.lookups.requests import EntityRows
from tbstore.serving.online import TbstoreOnlineStore
from tbstore.serving.realtime_guard import StoredCopyGuard
from tbstore.serving.source import is_realtime_view

Features = list[str] | FeatureService


class _ReadRouter:
    """Each method takes the external store's method of the same name, and then its arguments under Feast's names."""

    def __init__(self) -> None:
        self.postgres_store = TbstoreOnlineStore()
        self._guard = StoredCopyGuard()

    def get_online_features(
        self,
        read: Callable[..., OnlineResponse],
        config: RepoConfig,
        features: Features,
        entity_rows: EntityRows,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        **options: Any,
    ) -> OnlineResponse:
        context = get_request_context(registry, project, features, full_feature_names)
        self._guard.check_request(config, registry, context)
        if _has_only_realtime_views(context):
            read = self.postgres_store.get_online_features
        features = _disable_precomputation(features, context)
        return read(config, features, entity_rows, registry, project, full_feature_names, **options)

    async def get_online_features_async(
        self,
        read: Callable[..., Awaitable[OnlineResponse]],
        config: RepoConfig,
        features: Features,
        entity_rows: EntityRows,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        **options: Any,
    ) -> OnlineResponse:
        context = get_request_context(registry, project, features, full_feature_names)
        if self._guard.needs_query(config, context):
            await run_in_threadpool(self._guard.check_request, config, registry, context)
        else:
            self._guard.check_request(config, registry, context)
        if _has_only_realtime_views(context):
            read = self.postgres_store.get_online_features_async
        features = _disable_precomputation(features, context)
        return await read(config, features, entity_rows, registry, project, full_feature_names, **options)

    def online_read(
        self, read: Callable[..., list[FeastRow]], config: RepoConfig, table: FeatureView, *args: Any, **kwargs: Any
    ) -> list[FeastRow]:
        if is_realtime_view(table):
            read = self.postgres_store.online_read
        return read(config, table, *args, **kwargs)

    async def online_read_async(
        self,
        read: Callable[..., Awaitable[list[FeastRow]]],
        config: RepoConfig,
        table: FeatureView,
        *args: Any,
        **kwargs: Any,
    ) -> list[FeastRow]:
        if is_realtime_view(table):
            read = self.postgres_store.online_read_async
        return await read(config, table, *args, **kwargs)


def _has_only_realtime_views(context: RequestContext) -> bool:
    return bool(context.fields_by_view) and all(is_realtime_view(view) for view, _ in context.fields_by_view)


def _disable_precomputation(features: Features, context: RequestContext) -> Features:
    """Make a service with a real-time view read its views, instead of a stored vector."""
    is_precomputed = isinstance(features, FeatureService) and features.precompute_online
    if not (is_precomputed and any(is_realtime_view(view) for view, _ in context.fields_by_view)):
        return features
    assert isinstance(features, FeatureService)
    service = copy.copy(features)
    service.precompute_online = False
    return service


def route_online_reads(online_store: OnlineStore, config: RepoConfig) -> None:
    """Replace the read methods of an external `online_store` with ones that read real-time views from Postgres."""
    if isinstance(config.online_store, StoreConfig):
        return
    router = _ReadRouter()
    for name in ("get_online_features", "get_online_features_async", "online_read", "online_read_async"):
        setattr(online_store, name, partial(getattr(router, name), getattr(online_store, name)))
    route_view_reads(online_store, router.postgres_store, is_realtime_view)


def precompute_services(
    feast_function: Callable[..., int],
    store: FeatureStore,
    feature_service_name: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> int:
    """Write no vectors for a service with a real-time view, as no read would use them."""
    if not isinstance(store.config.offline_store, StoreConfig):
        return feast_function(store, feature_service_name, *args, **kwargs)
    realtime_names = {view.name for view in store.list_feature_views() if is_realtime_view(view)}
    vector_count = 0
    for service in store.list_feature_services():
        is_selected = service.name == feature_service_name if feature_service_name else service.precompute_online
        if is_selected and realtime_names.isdisjoint(view.name for view in service.feature_view_projections):
            vector_count += feast_function(store, service.name, *args, **kwargs)
    return vector_count
