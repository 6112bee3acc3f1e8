"""Applies feature definitions in one transaction."""

import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import psycopg

from tbstore.db import citus, declared_views
from tbstore.db.compiler.definitions import ViewDefinition
from tbstore.db.compiler.names import index_inputs
from tbstore.db.compiler.objects import list_column_types
from tbstore.db.compiler.parsing import format_view, locate_errors, parse_view
from tbstore.db.compiler.resolver import resolve_view
from tbstore.db.compiler.rollups import Rollup
from tbstore.db.compiler.specs import Input, ViewSpec
from tbstore.db.connection import Connection, Transaction, acquire_write_lock, is_owner, set_local
from tbstore.db.queries.features import definitions as queries
from tbstore.db.queries.features.definitions import StoredView
from tbstore.db.queries.operations.roles import read_store_owner
from tbstore.db.queries.settings import Settings, read_settings
from tbstore.errors import DefinitionError
from tbstore.features.declared.changes import ViewChange, check_consumers, compare_views
from tbstore.features.declared.limits import MAX_VIEW_COUNT, check_element_counts
from tbstore.features.views.builtin import RESERVED_VIEW_NAMES
from tbstore.utils.ids import normalize_event_type
from tbstore.utils.progress import log
from tbstore.utils.validation import read_toml, suggest_choice

Definitions = str | os.PathLike[str] | ViewDefinition | Iterable[ViewDefinition]

MAX_SWAP_ATTEMPTS = 600


def read_definitions(source: Definitions) -> tuple[list[ViewDefinition], str | None]:
    """Return the definitions of a file or of typed objects, and the file's absolute path."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not path.is_file():
            raise DefinitionError(f"There is no file {path}.")
        tables = read_toml(path)
        _check_misplaced_views(path, tables)
        if not isinstance(tables.get("views"), dict):
            raise DefinitionError(
                f"{path} has no table [views.NAME.features]. To drop all of its views, leave an empty [views] table."
            )
        return [parse_view(name, table) for name, table in tables["views"].items()], str(path.resolve())
    views: dict[str, ViewDefinition] = {}
    for view in [source] if isinstance(source, ViewDefinition) else source:
        if not isinstance(view, ViewDefinition):
            raise DefinitionError(f"definitions must be a path or ViewDefinition objects; got {view!r}.")
        if view.name in views:
            raise DefinitionError(f"views.{view.name}: two definitions have this name.")
        table = {field.name: getattr(view, field.name) for field in fields(view) if field.name != "name"}
        views[view.name] = parse_view(view.name, table)
    return list(views.values()), None


def _check_misplaced_views(path: Path, tables: Mapping[str, Any]) -> None:
    """A view under a misspelt [views] would count as removed from the file, and be dropped."""
    for key, table in tables.items():
        if key == "views" or not isinstance(table, dict):
            continue
        tables_by_path = {key: table} | {f"{key}.{name}": child for name, child in table.items()}
        for table_path, candidate in tables_by_path.items():
            if isinstance(candidate, dict) and "features" in candidate and table_path != "sources":
                name = table_path.rpartition(".")[2]
                raise DefinitionError(f"{path} has [{table_path}.features]. Did you mean [views.{name}.features]?")


def apply_definitions(
    connection: Connection,
    definitions: Sequence[ViewDefinition],
    origin: str | None,
    *,
    drop: Sequence[str] = (),
    dry_run: bool = False,
    force: bool = False,
) -> list[ViewChange]:
    """Create or change `definitions`. Drop the views `drop`, and those that the file `origin` no longer has."""
    with acquire_write_lock(connection) as transaction:
        stored_views = {view.name: view for view in queries.read_current_views(transaction)}
        declared_names = [definition.name for definition in definitions]
        for name in drop:
            if name not in stored_views or name in declared_names:
                choices = [other for other in stored_views if other not in declared_names]
                raise DefinitionError(
                    f"There is no declared view {name!r} to drop. {suggest_choice(name, choices, 'views')}"
                )
        dropped_views = [
            view
            for name, view in stored_views.items()
            if name in drop or (origin and view.origin == origin and name not in declared_names)
        ]
        view_count = len(stored_views.keys() | declared_names) - len(dropped_views)
        if view_count > MAX_VIEW_COUNT:
            raise DefinitionError(f"A store can have at most {MAX_VIEW_COUNT} declared views; this gives {view_count}.")

        changes = []
        new_versions = []
        for definition in definitions:
            stored = stored_views.get(definition.name)
            if stored and json.dumps(stored.definition) == json.dumps(format_view(definition)):
                changes.append(ViewChange(stored.name, "keep", stored.version))
                if origin and origin != stored.origin and not dry_run:
                    queries.update_origin(transaction, stored.name, origin)
                continue
            if stored and stored.origin and stored.origin != origin:
                log.warning("This replaces the view %s, which %s declared.", stored.name, stored.origin)
            spec = _resolve_definition(transaction, definition, stored, force)
            version = queries.read_next_version(transaction, spec.name)
            new_versions.append(declared_views.build_stored_view(spec, version, origin))
            changes.append(_check_change(transaction, stored, new_versions[-1], list_column_types(spec), force))
        changes += [_check_change(transaction, view, None, {}, force) for view in dropped_views]

        if (new_versions or dropped_views) and not dry_run:
            _install_changes(transaction, new_versions, [view.name for view in dropped_views])
    return changes


def _resolve_definition(
    transaction: Transaction, definition: ViewDefinition, stored: StoredView | None, force: bool
) -> ViewSpec:
    with locate_errors(definition.name):
        if definition.name in RESERVED_VIEW_NAMES:
            raise DefinitionError("a built-in view has this name. Choose another")
        if stored is None and declared_views.has_relation(transaction, definition.name):
            raise DefinitionError("the schema tb_features has another table or view of this name. Choose another")
    inputs = index_inputs([Input(*row) for row in queries.read_inputs(transaction)])
    # A name keeps its meaning when a later load adds a property with the name of a user attribute.
    inputs |= {name: Input(**item) for name, item in stored.inputs.items()} if stored else {}
    settings = read_settings(transaction)
    spec = resolve_view(definition, inputs, settings.timezone)
    if not force:
        _check_event_types(definition, queries.list_event_types(transaction), stored)
    _check_retention(spec, settings)
    return spec


def _check_event_types(definition: ViewDefinition, event_types: list[str], stored: StoredView | None) -> None:
    """An empty store accepts any type, and a new version those of the stored one."""
    stored_features: Iterable[Mapping[str, list[str]]] = stored.definition["features"].values() if stored else ()
    stored_types = [event_type for feature in stored_features for event_type in feature.get("event_type", ())]
    accepted_types = {*event_types, *map(normalize_event_type, stored_types)}
    for name, feature in definition.features.items():
        for event_type in map(normalize_event_type, feature.event_type or ()):
            if event_types and event_type not in accepted_types:
                with locate_errors(definition.name, "features", name, "event_type"):
                    raise DefinitionError(
                        f"the store has no events of the type {event_type!r}, so only --force accepts it. "
                        + suggest_choice(event_type, event_types, "event types")
                    )


def _check_retention(spec: ViewSpec, settings: Settings) -> None:
    max_days = [settings.keep_days] if settings.keep_days else []
    if settings.kept_from and settings.published_day:
        max_days.append((settings.published_day - settings.kept_from).days)
    for column in spec.columns.values():
        if column.aggregate and max_days and column.aggregate.lookback_days > min(max_days):
            with locate_errors(spec.name, "features", column.feature, "windows"):
                raise DefinitionError(
                    f"{column.name} needs {column.aggregate.lookback_days} days, and retention keeps {min(max_days)}. "
                    "Use a shorter window, or a larger keep_days"
                )


def _check_change(
    transaction: Transaction, old: StoredView | None, new: StoredView | None, column_types: dict[str, str], force: bool
) -> ViewChange:
    change = compare_views(old, new)
    if old:
        is_replaceable = declared_views.read_column_types(transaction, old.name).items() <= column_types.items()
        consumers = queries.list_consumers(transaction, old.name)
        check_consumers(change, new, consumers, is_replaceable=is_replaceable, force=force)
    return change


def _install_changes(transaction: Transaction, new_versions: list[StoredView], dropped_names: list[str]) -> None:
    owner = read_store_owner(transaction)
    if not is_owner(transaction):
        raise DefinitionError(f"Only the store's owner, {owner}, can change declared views. Nothing was changed.")
    set_local(transaction, {"role": owner})  # An erasure runs as the owner, and must be able to write the rollups.
    is_distributed = citus.is_distributed(transaction)
    citus.configure_upgrade(transaction)
    for name in dropped_names:
        queries.retire_view(transaction, name)
    for view in new_versions:
        queries.insert_version(transaction, view)
    rollups = declared_views.build_rollups(transaction, is_distributed=is_distributed)
    new_names = {view.name for view in new_versions}
    for rollup in rollups:
        if rollup.spec.name in new_names:
            check_element_counts(transaction, rollup)
    _swap_interfaces(transaction, rollups, dropped_names, is_distributed)


def _swap_interfaces(
    transaction: Transaction, rollups: list[Rollup], dropped_names: list[str], is_distributed: bool
) -> None:
    """Replacing a view waits for its slowest reader, and online reads would queue behind it. So time out, and retry."""
    set_local(transaction, {"lock_timeout": "100ms"})
    for attempt in range(MAX_SWAP_ATTEMPTS):
        try:
            with transaction.transaction():
                for name in dropped_names:
                    declared_views.drop_interface(transaction, name)
                return declared_views.install_interfaces(transaction, rollups, is_distributed=is_distributed)
        except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
            if attempt == 0:
                log.info("Waiting for queries that are reading the views...")
            time.sleep(0.5)
    raise DefinitionError("Queries kept reading the views, so nothing was changed. Try again when they have ended.")
