"""Lists the declared features, the user attributes and the built-in features, and finds some by name."""

import math
from collections import defaultdict
from collections.abc import Iterator

from tbstore.db.compiler.builtin_features import DECAY_HALF_LIFE, HISTORY_WINDOW
from tbstore.db.compiler.definitions import FeatureDefinition, list_keys
from tbstore.db.connection import Connection
from tbstore.db.queries.features.definitions import read_current_views
from tbstore.db.queries.features.usage import read_retired_columns
from tbstore.db.queries.features.user_attributes import read_attribute_types
from tbstore.db.queries.settings import read_settings
from tbstore.errors import TbstoreError
from tbstore.features.views.attributes import ATTRIBUTE_VIEW_NAME
from tbstore.features.views.builtin import VIEWS
from tbstore.features.views.definition import FieldType
from tbstore.features.views.documentation import ViewDocumentation
from tbstore.features.views.keywords import KEYWORD_DOCUMENTATION
from tbstore.features.views.registered import SQL_TYPES
from tbstore.features.views.users import USER_DOCUMENTATION
from tbstore.operations.feature_catalogue.entries import FeatureSummary, FeatureVersion
from tbstore.utils.validation import suggest_choice

BUILTIN_VIEWS: dict[str, ViewDocumentation] = USER_DOCUMENTATION | KEYWORD_DOCUMENTATION
OWNERS_BY_PACKED_VIEW = {view.packed_view: name for name, view in BUILTIN_VIEWS.items() if view.packed_view}
_BUILTIN_TYPES: dict[FieldType, str] = SQL_TYPES | {str: "date", list[int]: "bigint[]"}


def read_features(connection: Connection) -> list[FeatureSummary]:
    """Return every column, without its users and distribution."""
    return [*_iter_declared_features(connection), *_iter_attributes(connection), *_iter_builtin_features(connection)]


def _iter_declared_features(connection: Connection) -> Iterator[FeatureSummary]:
    versions = defaultdict(list)
    for view_name, feature_name, *version in read_retired_columns(connection):
        versions[view_name, feature_name].append(FeatureVersion(*version))
    for view in read_current_views(connection):
        for column in view.columns:
            yield FeatureSummary(
                view=view.name,
                column=column["name"],
                feature=column["feature"],
                kind="declared",
                version=view.version,
                entities=list(list_keys(view.definition["entities"])),
                data_type=column["data_type"],
                definition=column["parameters"],
                description=column["description"],
                # An earlier version of a feature can have other columns, such as spend_7d for today's spend_14d.
                earlier_versions=versions[view.name, column["feature"]],
            )


def _iter_attributes(connection: Connection) -> Iterator[FeatureSummary]:
    for name, data_type in read_attribute_types(connection).items():
        definition = {"attribute": name}
        yield FeatureSummary(ATTRIBUTE_VIEW_NAME, name, name, "attribute", None, ["user_id"], data_type, definition, "")


def _format_builtin(name: str, feature: FeatureDefinition) -> dict[str, str]:
    """Return the keys that a declared column has."""
    keys = {
        "function": feature.function,
        "window": feature.windows if isinstance(feature.windows, str) else ", ".join(feature.windows or ()),
        "column": feature.column,
        "where": feature.where,
        "half_life": feature.half_life,
        "change": name if feature.change else None,
        "expression": feature.expression,
    }
    return {key: value for key, value in keys.items() if value}


def _iter_builtin_features(connection: Connection) -> Iterator[FeatureSummary]:
    settings = read_settings(connection)
    half_life = f"{math.log(2, settings.decay):.4g}d" if settings.decay > 1 else "none"
    variables = {HISTORY_WINDOW: f"{settings.history_days}d", DECAY_HALF_LIFE: half_life}
    for view_name, documentation in BUILTIN_VIEWS.items():
        view = VIEWS[view_name]
        for name, feature in documentation.features.items():
            definition = {key: variables.get(value, value) for key, value in _format_builtin(name, feature).items()}
            data_type = _BUILTIN_TYPES[view.fields[name]]
            yield FeatureSummary(
                view_name, name, name, "built-in", None, list(view.keys), data_type, definition, feature.description
            )


def select_features(features: list[FeatureSummary], name: str) -> list[FeatureSummary]:
    """Return the columns of the view `name`, or else those of the one view that has such a column or feature."""
    view_name, _, column_name = name.replace(":", ".").rpartition(".")
    if not view_name and (matches := [f for f in features if f.view == OWNERS_BY_PACKED_VIEW.get(name, name)]):
        return matches
    view_name = OWNERS_BY_PACKED_VIEW.get(view_name, view_name)
    matches = [f for f in features if column_name in (f.column, f.feature) and view_name in ("", f.view)]
    if not matches:
        names = [f.name for f in features] if view_name else [part for f in features for part in (f.view, f.column)]
        suggestion = suggest_choice(name, dict.fromkeys(names), "names")
        raise TbstoreError(f"There is no view or feature {name!r}. {suggestion}")
    qualified_names = list(dict.fromkeys(f"{match.view}:{column_name}" for match in matches))
    if len(qualified_names) > 1:
        raise TbstoreError(f"Several views have {name!r}. Name one of: {', '.join(qualified_names)}")
    return matches
