"""The wrappers of Feast's apply, push, retrieval, materialization and server. `feast_internals.patch_feast` says why.

Each calls the original function unchanged in a repo whose offline store is not tbstore's.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

import pandas as pd
from fastapi import FastAPI, HTTPException, Request
from fastapi.encoders import jsonable_encoder
from feast import FeatureStore, OnDemandFeatureView, PushSource
from feast.data_source import PushMode
from feast.errors import FeatureNameCollisionError, RequestDataNotFoundInEntityRowsException
from feast.infra.offline_stores.offline_store import RetrievalJob
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tbstore.db.connection import fetch_scalar
from tbstore.db.database import Database
from tbstore.errors import LoadError
from tbstore.events.summaries import PushSummary
from tbstore.serving.config import StoreConfig, open_store_connection
from tbstore.serving.declared_views import apply_objects, complete_repo_contents
from tbstore.serving.external_reads import precompute_services, route_online_reads
from tbstore.serving.external_writes import filter_online_writes
from tbstore.serving.feast_internals import patch_feast, patch_online_stores
from tbstore.serving.pushes import is_push_view

NAIVE_COLUMNS_ATTRIBUTE = "tbstore_naive_columns"  # In entity_df.attrs: the columns that Feast has localized to UTC.
MAX_PUSH_BODY_BYTES = 16 * 2**20  # Parsing a body blocks the server's other requests.
LARGE_BODY_MESSAGE = f"The body is over the limit of {MAX_PUSH_BODY_BYTES // 2**20} MiB. Nothing was pushed. Split it."
REQUEST_PATHS = ("/push", "/get-online-features", "/write-to-online-store")
# Feast raises the built-in types for a request that it cannot parse. Database errors have other types.
INVALID_REQUEST_ERRORS = (
    LoadError,
    FeatureNameCollisionError,
    RequestDataNotFoundInEntityRowsException,
    ValueError,
    KeyError,
    TypeError,
    AssertionError,
)


@dataclass
class _PushContext:
    """Carries a push's option from the HTTP middleware to the push, and its summary back."""

    skips_bad_rows: bool
    summary: PushSummary | None = None


_http_push_context: ContextVar[_PushContext | None] = ContextVar("http_push_context", default=None)
_DeferredView = tuple[OnDemandFeatureView, datetime]  # A view and the end of its date range.
_deferred_views: ContextVar[list[_DeferredView] | None] = ContextVar("deferred_views", default=None)


def _is_event_push(store: FeatureStore, push_source_name: str, allow_registry_cache: bool) -> bool:
    feature_views = [
        view
        for view in store.list_feature_views(allow_registry_cache)
        if isinstance(view.stream_source, PushSource) and view.stream_source.name == push_source_name
    ]
    has_store = isinstance(store.config.offline_store, StoreConfig)
    return has_store and bool(feature_views) and all(map(is_push_view, feature_views))


async def _push_frame_async(
    feast_push: Callable[..., Awaitable[Any]],
    store: FeatureStore,
    push_source_name: str,
    df: pd.DataFrame,
    allow_registry_cache: bool = True,
    to: PushMode = PushMode.ONLINE,
    **kwargs: Any,
) -> PushSummary | None:
    if _is_event_push(store, push_source_name, allow_registry_cache):
        return await run_in_threadpool(store.push, push_source_name, df, allow_registry_cache, to, **kwargs)
    return await feast_push(store, push_source_name, df, allow_registry_cache, to, **kwargs)


def _push_frame(
    feast_push: Callable[..., Any],
    store: FeatureStore,
    push_source_name: str,
    df: pd.DataFrame,
    allow_registry_cache: bool = True,
    to: PushMode = PushMode.ONLINE,
    *args: Any,
    bad_rows: bool = False,
    **kwargs: Any,
) -> PushSummary | None:
    """Pass `df` unmodified to `push_events`, if `push_source_name` is tbstore's push source."""
    from tbstore.events.pushes import push_events

    if not _is_event_push(store, push_source_name, allow_registry_cache):
        return feast_push(store, push_source_name, df, allow_registry_cache, to, *args, **kwargs)
    context = _http_push_context.get() or _PushContext(bad_rows)
    context.summary = push_events(store.config.offline_store.db, df, bad_rows=context.skips_bad_rows)
    return context.summary


def _get_historical_features(
    feast_function: Callable[..., RetrievalJob], store: FeatureStore, entity_df: Any = None, *args: Any, **kwargs: Any
) -> RetrievalJob:
    """Record which columns of `entity_df` have no time zone, before Feast localizes them to UTC."""
    if isinstance(entity_df, pd.DataFrame) and isinstance(store.config.offline_store, StoreConfig):
        entity_df = entity_df.copy(deep=False)
        naive_columns = [name for name, dtype in entity_df.dtypes.items() if pd.api.types.is_datetime64_dtype(dtype)]
        entity_df.attrs = {NAIVE_COLUMNS_ATTRIBUTE: naive_columns}
    return feast_function(store, entity_df, *args, **kwargs)


def _defer_on_demand_view(
    feast_function: Callable[..., None],
    store: FeatureStore,
    feature_view: OnDemandFeatureView,
    start_date: datetime,
    end_date: datetime,
    *args: Any,
    **kwargs: Any,
) -> None:
    deferred_views = _deferred_views.get()
    if deferred_views is None:
        feast_function(store, feature_view, start_date, end_date, *args, **kwargs)
    else:
        deferred_views.append((feature_view, end_date))


def _materialize_views(feast_function: Callable[..., None], store: FeatureStore, *args: Any, **kwargs: Any) -> None:
    """Materialize the stored on-demand views last, so that they are computed from the newly published day."""
    if not isinstance(store.config.offline_store, StoreConfig):
        return feast_function(store, *args, **kwargs)
    from tbstore.serving.on_demand import has_tbstore_source, materialize_on_demand_view
    from tbstore.targeting.api import refresh_features_and_scores

    previous_refresh_time = _read_refresh_time(store.config.offline_store)
    deferred_views: list[_DeferredView] = []
    token = _deferred_views.set(deferred_views)
    try:
        feast_function(store, *args, **kwargs)
    finally:
        _deferred_views.reset(token)
    needs_refresh = any(has_tbstore_source(store, view) for view, _ in deferred_views)
    # The engine has not refreshed if no tbstore view was selected.
    if needs_refresh and _read_refresh_time(store.config.offline_store) == previous_refresh_time:
        refresh_features_and_scores(Database(store.config.offline_store.db), keep_pin=True)
    for view, end_time in deferred_views:
        materialize_on_demand_view(store, view, end_time)
    return None


def _apply_objects(feast_apply: Callable[..., None], store: FeatureStore, *args: Any, **kwargs: Any) -> None:
    """Delete the rows of the on-demand views that are removed, or are no longer stored."""
    if not isinstance(store.config.offline_store, StoreConfig):
        return feast_apply(store, *args, **kwargs)
    from tbstore.serving.on_demand import delete_view_rows, list_stored_views

    previous_views = list_stored_views(store)
    apply_objects(feast_apply, store, *args, **kwargs)
    if previous_views:
        kept_names = {view.name for view in list_stored_views(store)}
        delete_view_rows(store, [view for view in previous_views if view.name not in kept_names])
    return None


def _tear_down_store(feast_teardown: Callable[..., None], store: FeatureStore) -> None:
    if not isinstance(store.config.offline_store, StoreConfig):
        return feast_teardown(store)
    from tbstore.serving.on_demand import delete_view_rows, list_stored_views

    views = list_stored_views(store)
    feast_teardown(store)
    return delete_view_rows(store, views)


def _read_refresh_time(config: StoreConfig) -> datetime | None:
    with open_store_connection(config) as connection:
        return fetch_scalar(connection, "SELECT refreshed_at FROM tb.settings")


@dataclass
class _PushSummaryMiddleware:
    """Limits a push's body, reads `?bad_rows=true`, and replaces Feast's empty response body with the summary."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] != "/push":
            return await self.app(scope, receive, send)
        request = Request(scope)
        context = _PushContext(request.query_params.get("bad_rows") == "true")
        _http_push_context.set(context)
        declared_bytes = int(request.headers.get("content-length", 0))
        received_bytes = 0

        async def receive_limited() -> Message:
            nonlocal received_bytes
            if declared_bytes <= MAX_PUSH_BODY_BYTES:
                message = await receive()
                received_bytes += len(message.get("body", b""))  # A chunked request declares no length.
                if received_bytes <= MAX_PUSH_BODY_BYTES:
                    return message
            raise HTTPException(413, LARGE_BODY_MESSAGE)

        async def send_summary(message: Message) -> None:
            if context.summary is None:
                await send(message)
            elif message["type"] == "http.response.start":
                content = asdict(context.summary) | {"bad_rows": [row._asdict() for row in context.summary.bad_rows]}
                await JSONResponse(jsonable_encoder(content), message["status"])(scope, receive, send)

        return await self.app(scope, receive_limited, send_summary)


async def _reject_request(request: Request, error: Exception) -> JSONResponse:
    if request.url.path not in REQUEST_PATHS:
        raise error
    return JSONResponse({"detail": f"The request is invalid: {error}"}, 400)


def _create_app(feast_get_app: Callable[..., FastAPI], store: FeatureStore, *args: Any, **kwargs: Any) -> FastAPI:
    app = feast_get_app(store, *args, **kwargs)
    if isinstance(store.config.offline_store, StoreConfig):
        app.add_middleware(_PushSummaryMiddleware)
        for error_type in INVALID_REQUEST_ERRORS:
            app.add_exception_handler(error_type, _reject_request)
    return app


def install_hooks() -> None:
    patch_online_stores(filter_online_writes, route_online_reads)
    patch_feast(
        push=_push_frame,
        push_async=_push_frame_async,
        precompute=precompute_services,
        get_historical_features=_get_historical_features,
        get_app=_create_app,
        materialize=_materialize_views,
        materialize_odfv=_defer_on_demand_view,
        apply=_apply_objects,
        teardown=_tear_down_store,
        get_repo_contents=complete_repo_contents,
    )
