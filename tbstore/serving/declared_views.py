"""Adds a store's declared views and user attributes to a Feast repo, whose features.py has only the built-in views."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any

from feast import Entity, FeatureStore, FeatureView, RepoConfig, ValueType
from feast.base_feature_view import BaseFeatureView
from feast.errors import FeastError
from feast.repo_config import load_repo_config
from feast.repo_contents import RepoContents

from tbstore.db.database import Database
from tbstore.errors import TbstoreError
from tbstore.features.views.catalogue import read_declared_views
from tbstore.features.views.definition import View
from tbstore.serving.config import StoreConfig
from tbstore.serving.realtime_guard import check_stored_sources
from tbstore.serving.source import DeclaredSource, is_declared_view
from tbstore.utils.progress import log

ENTITY_DESCRIPTION = "A key of tbstore's declared views"

# Set while `feast apply` imports the repo. Its options can select other settings than those beside features.py.
_applied_config: ContextVar[RepoConfig | None] = ContextVar("applied_config", default=None)


def _read_store_views(config: RepoConfig) -> dict[str, View]:
    if not isinstance(config.offline_store, StoreConfig):
        return {}
    with Database(config.offline_store.db).open_connection() as connection:
        return read_declared_views(connection)


def _build_entity(key: str, name: str | None = None) -> Entity:
    name = name or ("user" if key == "user_id" else key)
    return Entity(name=name, join_keys=[key], value_type=ValueType.STRING, description=ENTITY_DESCRIPTION)


def build_feature_view(view: View) -> FeatureView:
    source = DeclaredSource.from_view(view)
    return FeatureView(
        name=view.name,
        entities=[_build_entity(key) for key in view.keys],
        source=source,
        schema=source.fields(),
        ttl=timedelta(0),
        description=view.description,
    )


class ModuleExports:
    """Gives features.py the declared views and their entities as attributes (PEP 562).

    They are read on first use, so importing only built-in views needs no connection.
    """

    def __init__(self, namespace: dict[str, Any], repo_settings: Path) -> None:
        self._namespace = namespace
        self._repo_settings = repo_settings.absolute()
        # Feast reports a duplicate if two files have equal objects that are not identical.
        self._objects_by_db: dict[str, dict[str, FeatureView | Entity]] = {}

    def install_accessors(self) -> None:
        self._namespace.setdefault("__getattr__", self.get_attribute)
        self._namespace.setdefault("__dir__", self.list_attributes)

    def list_attributes(self) -> list[str]:
        return sorted({*self._namespace, *self._load_objects()})

    def get_attribute(self, name: str) -> Any:
        if name == "__all__":
            return [attribute for attribute in self.list_attributes() if not attribute.startswith("_")]
        objects = {} if name.startswith("_") else self._load_objects(name)
        if name not in objects:
            raise AttributeError(f"{name!r} is not defined in features.py, and is no declared view of its store.")
        return objects[name]

    def _load_objects(self, requested_name: str | None = None) -> dict[str, FeatureView | Entity]:
        try:
            config = _applied_config.get() or load_repo_config(self._repo_settings.parent, self._repo_settings)
            objects = self._objects_by_db.setdefault(getattr(config.offline_store, "db", ""), {})
            views = {} if requested_name in objects else _read_store_views(config)
        except (TbstoreError, FeastError) as error:
            if _applied_config.get():
                raise
            log.warning("features.py has no declared views: %s", error)  # hasattr() and dir() must not fail.
            return {}
        for name, view in views.items():
            objects.setdefault(name, build_feature_view(view))
        for key in {key for view in views.values() for key in view.keys} - {"user_id"}:
            objects.setdefault(key, _build_entity(key))
        return objects


def _check_own_views(feature_views: Sequence[BaseFeatureView], declared_views: Mapping[str, View]) -> None:
    check_stored_sources(feature_views, [name for name, view in declared_views.items() if view.is_realtime])
    for feature_view in feature_views:
        name = feature_view.name.lower()  # Feast compares names without case.
        if name in declared_views and not is_declared_view(feature_view):
            raise TbstoreError(
                f"Your Feast view {feature_view.name!r} has the name of the store's declared view {name!r}. "
                f"Rename one of them. To use the declared view, write: from features import {name}"
            )


def _register_entity(repo: RepoContents, key: str) -> str:
    """Return the name of an entity with the text join key `key`, and add one to `repo` if it has none."""
    entity = _build_entity(key)
    namesakes = [other for other in repo.entities if other.name == entity.name]
    if any((other.join_key, other.value_type) != (key, ValueType.STRING) for other in namesakes):
        entity = _build_entity(key, f"tbstore_{key}")
    if all(other.name != entity.name for other in repo.entities):
        repo.entities.append(entity)
    return entity.name


def complete_repo_contents(
    parse_repo: Callable[..., RepoContents],
    repo_path: Path,
    project_name: str | None = None,
    repo_config: RepoConfig | None = None,
) -> RepoContents:
    """Return the repo's definitions with exactly the store's current views, whatever its modules have imported."""
    if repo_config is None or not isinstance(repo_config.offline_store, StoreConfig):
        return parse_repo(repo_path, project_name, repo_config)
    token = _applied_config.set(repo_config)
    try:
        repo = parse_repo(repo_path, project_name, repo_config)
    finally:
        _applied_config.reset(token)
    views = _read_store_views(repo_config)
    other_views = [*repo.on_demand_feature_views, *repo.stream_feature_views, *repo.label_views]
    _check_own_views([*repo.feature_views, *other_views], views)

    imported_views = {view.name: view for view in repo.feature_views if is_declared_view(view)}
    repo.feature_views[:] = [view for view in repo.feature_views if not is_declared_view(view)]
    repo.data_sources[:] = [source for source in repo.data_sources if not isinstance(source, DeclaredSource)]
    repo.entities[:] = [entity for entity in repo.entities if entity.description != ENTITY_DESCRIPTION]
    for name, view in views.items():
        feature_view = build_feature_view(view)
        if name in imported_views and imported_views[name].batch_source == feature_view.batch_source:
            feature_view = imported_views[name]  # A user's file may have set its options, such as online = False.
        feature_view.entities = [_register_entity(repo, key) for key in view.keys]
        assert feature_view.batch_source is not None
        repo.feature_views.append(feature_view)
        repo.data_sources.append(feature_view.batch_source)
    return repo


def apply_objects(feast_apply: Callable[..., Any], store: FeatureStore, objects: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse a user's view that would replace a declared view in the registry, or store a real-time one."""
    objects = list(objects) if isinstance(objects, Iterable) else [objects]
    feature_views = [item for item in objects if isinstance(item, BaseFeatureView)]
    if feature_views:
        _check_own_views(feature_views, _read_store_views(store.config))
    return feast_apply(store, objects, *args, **kwargs)
