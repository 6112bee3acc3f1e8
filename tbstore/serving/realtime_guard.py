"""Refuses to serve a stored copy of a real-time view: its rows in an external store, or a stored on-demand view.

The registry does not tell that a view has become real-time since the last `feast apply`, so this asks Postgres.
"""

import time
from collections.abc import Collection, Iterable

import psycopg
from feast import OnDemandFeatureView, RepoConfig
from feast.base_feature_view import BaseFeatureView
from feast.infra.registry.base_registry import BaseRegistry

from tbstore.errors import StaleDefinitionError, TbstoreError
from tbstore.features.online.plan import KeyColumns, Row, Statement
from tbstore.features.online.reader import OnlineReader
from tbstore.features.views.builtin import VIEWS
from tbstore.serving.config import StoreConfig, select_store_config
from tbstore.serving.feast_internals import RequestContext
from tbstore.serving.source import is_declared_view, is_realtime_view
from tbstore.utils.progress import log

CHECK_INTERVAL_SECONDS = 0.1
RETRY_INTERVAL_SECONDS = 30
SELECT_REALTIME_NAMES = b"SELECT array(SELECT name FROM tb.feature_views WHERE is_current AND is_realtime)"


def list_stored_source_names(feature_view: BaseFeatureView) -> list[str]:
    """Return the sources of a stored on-demand view that are or may become real-time."""
    if not (isinstance(feature_view, OnDemandFeatureView) and feature_view.write_to_online_store):
        return []
    names = [projection.name for projection in feature_view.source_feature_view_projections.values()]
    return [name for name in names if name not in VIEWS or VIEWS[name].is_realtime]


def check_stored_sources(feature_views: Iterable[BaseFeatureView], realtime_names: Collection[str]) -> None:
    for feature_view in feature_views:
        for name in list_stored_source_names(feature_view):
            if name in realtime_names:
                raise TbstoreError(
                    f"{feature_view.name} has write_to_online_store=True, so it would serve stale values of the "
                    f"real-time view {name}. Set write_to_online_store=False, and run `feast apply`."
                )


class _RealtimeNamesLookup:
    """A lookup with one key, whose row has the names of all real-time views."""

    is_sharded_by_user = False

    def build_statement(self, keys: KeyColumns, user_keys: list[int] | None) -> Statement:
        return SELECT_REALTIME_NAMES, []

    def get_published_day(self, row: Row) -> None:
        return None


class StoredCopyGuard:
    """Checks the requests of one online store against the real-time views, whose names it caches briefly."""

    def __init__(self) -> None:
        self._reader: OnlineReader | None = None
        self._realtime_names: list[str] = []
        self._expires_at = 0.0

    def needs_query(self, config: RepoConfig, context: RequestContext) -> bool:
        """Return whether `check_request` would wait for Postgres."""
        return time.monotonic() >= self._expires_at and bool(_list_copied_names(config, context))

    def check_request(self, config: RepoConfig, registry: BaseRegistry, context: RequestContext) -> None:
        """Raise an error if the request would get stored values of a real-time view."""
        copied_names = _list_copied_names(config, context)
        if not copied_names:
            return
        check_stored_sources((view for view, _ in context.fields_by_view), copied_names & VIEWS.keys())
        for name in sorted(copied_names.intersection(self._read_realtime_names(config))):
            # A user's own view keeps its name until `feast apply` reports the collision.
            if is_declared_view(registry.get_any_feature_view(name, config.project, allow_cache=True)):
                check_stored_sources((view for view, _ in context.fields_by_view), [name])
                raise StaleDefinitionError(f"The view {name} is now real-time")

    def _read_realtime_names(self, config: RepoConfig) -> list[str]:
        started_at = time.monotonic()
        if started_at < self._expires_at:
            return self._realtime_names
        self._reader = self._reader or OnlineReader(select_store_config(config).db)
        try:
            [[row]] = self._reader.read_rows([(_RealtimeNamesLookup(), [[None]])])
        except (psycopg.OperationalError, TbstoreError) as error:  # An external store serves without Postgres.
            log.warning("Cannot check whether a stored view has become real-time: %s", error)
            self._expires_at = time.monotonic() + RETRY_INTERVAL_SECONDS
        else:
            self._realtime_names = row[0] if row else []
            self._expires_at = started_at + CHECK_INTERVAL_SECONDS
        return self._realtime_names


def _list_copied_names(config: RepoConfig, context: RequestContext) -> set[str]:
    """Return the views, possibly declared, of which the request reads stored values."""
    has_external_store = not isinstance(config.online_store, StoreConfig)
    names = set()
    for feature_view, _ in context.fields_by_view:
        names.update(list_stored_source_names(feature_view))
        if has_external_store and is_declared_view(feature_view) and not is_realtime_view(feature_view):
            names.add(feature_view.name)
    return names
