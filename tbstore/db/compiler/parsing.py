"""Converts definitions between typed objects and the tables of a TOML file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any

from tbstore.db.compiler.definitions import FeatureDefinition, ViewDefinition
from tbstore.errors import DefinitionError
from tbstore.utils.validation import check_keys

FEATURE_KEYS = [field.name for field in fields(FeatureDefinition)]
VIEW_KEYS = [field.name for field in fields(ViewDefinition) if field.name != "name"]
EXAMPLES_BY_KEY: dict[str, object] = {
    "entities": ("user",),
    "realtime": True,
    "description": "Spend, net of returns",
    "function": "count",
    "event_type": ("purchase",),
    "column": "value",
    "where": "device = 'app'",
    "windows": ("30d",),
    "offset": "30d",
    "half_life": "14d",
    "change": True,
    "k": 3,
    "expression": "spend_30d / orders_30d",
}
TYPE_LABELS = {str: "text", bool: "a boolean", int: "an integer", tuple: "a list of one or more texts"}


@contextmanager
def locate_errors(*path: str) -> Iterator[None]:
    """Prefix an error with the TOML key `views.PATH`, unless it already has one."""
    try:
        yield
    except (DefinitionError, ValueError) as error:
        if str(error).startswith("views."):
            raise
        raise DefinitionError(f"views.{'.'.join(map(str, path))}: {error}") from None


def parse_view(name: str, table: object) -> ViewDefinition:
    """Return the definition in `table`, with its types checked, and with tuples for all lists."""
    with locate_errors(name):
        options = _parse_table(table, VIEW_KEYS)
        feature_tables = options.get("features")
        if not isinstance(feature_tables, Mapping) or not feature_tables:
            raise ValueError(f"the view has no features. Declare them under [views.{name}.features]")
        features = {}
        for feature_name, feature_table in feature_tables.items():
            with locate_errors(name, "features", feature_name):
                features[feature_name] = FeatureDefinition(**_parse_table(feature_table, FEATURE_KEYS))
        del options["features"]
        return ViewDefinition(name, features, **options)


def format_view(definition: ViewDefinition) -> dict[str, Any]:
    """Return the table that `parse_view` reads."""
    features = {name: format_feature(feature) for name, feature in definition.features.items()}
    return {key: getattr(definition, key) for key in VIEW_KEYS} | {"features": features}


def format_feature(feature: FeatureDefinition) -> dict[str, Any]:
    """Return the keys of `feature` that are not at their defaults."""
    defaults = asdict(FeatureDefinition())
    return {key: value for key, value in asdict(feature).items() if value != defaults[key]}


def _parse_table(table: object, valid_keys: list[str]) -> dict[str, Any]:
    if isinstance(table, FeatureDefinition):
        table = format_feature(table)
    if not isinstance(table, Mapping):
        raise ValueError(f"expected a table with keys such as {valid_keys[0]}; got {table!r}")
    check_keys(table, valid_keys)
    return {key: value if key == "features" else _parse_value(key, value) for key, value in table.items()}


def _parse_value(key: str, value: object) -> object:
    """Check that `value` has the type of the key's example. Nothing is coerced, so "no" or `true` is not a number."""
    example = EXAMPLES_BY_KEY[key]
    elements = list(value) if isinstance(example, tuple) and isinstance(value, list | tuple) else [value]
    element_type = str if isinstance(example, tuple) else type(example)
    if not elements or not all(_has_type(element, element_type) for element in elements):
        raise ValueError(f"{key} must be {TYPE_LABELS[type(example)]}, such as {json.dumps(example)}; got {value!r}")
    if any("\0" in str(element) for element in elements):
        raise ValueError(f"{key} cannot contain a NUL character")
    return tuple(elements) if isinstance(example, tuple) else value


def _has_type(value: object, expected_type: type) -> bool:
    return isinstance(value, expected_type) and isinstance(value, bool) == (expected_type is bool)
