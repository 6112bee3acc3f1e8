"""Checks a definition against the store's columns, and expands its features into output columns."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tbstore.db.compiler.definitions import FeatureDefinition, ViewDefinition, list_keys
from tbstore.db.compiler.functions import FUNCTIONS, Function
from tbstore.db.compiler.names import NameResolver
from tbstore.db.compiler.parsing import format_feature, locate_errors
from tbstore.db.compiler.specs import (
    CHANGE_COLUMNS,
    Aggregate,
    ColumnSpec,
    EventColumn,
    Input,
    ViewSpec,
    compute_digest,
)
from tbstore.db.compiler.terms import DataType, Term, quote_literal
from tbstore.db.compiler.windows import ALL_HISTORY, NO_OFFSET, Duration, parse_duration
from tbstore.errors import DefinitionError
from tbstore.utils.ids import normalize_event_type
from tbstore.utils.validation import suggest_choice

MAX_COLUMN_COUNT = 200
MAX_VIEW_NAME_LENGTH = 40
MAX_COLUMN_NAME_LENGTH = 63
DEFAULT_K = 3
MAX_K = 100
# Feast reads two underscores as the separator between a view and a feature.
NAME_PATTERN = r"[a-z][a-z0-9]*(_[a-z0-9]+)*"
# The columns of every view, and of a request for one.
RESERVED_NAMES = (
    "user_id", "user_key", "as_of", "first_day", "day", "time", "known_at", "request_row", "event_timestamp",
    "created_timestamp",
)  # fmt: skip


def resolve_view(definition: ViewDefinition, inputs: Mapping[str, Input], zone: str) -> ViewSpec:
    """Return the spec of a `definition` from `parse_view`. `inputs` has the names that it can use."""
    return _ViewResolver(definition, inputs).resolve_view(zone)


class _ViewResolver:
    def __init__(self, definition: ViewDefinition, inputs: Mapping[str, Input]) -> None:
        self._definition = definition
        self._names = NameResolver(definition, inputs)
        self._columns: dict[str, ColumnSpec] = {}
        self._open_expressions: list[str] = []

    def resolve_view(self, zone: str) -> ViewSpec:
        definition = self._definition
        with locate_errors(definition.name):
            _check_name(definition.name, MAX_VIEW_NAME_LENGTH)
            if definition.name.endswith("_at"):
                raise DefinitionError("a view's name cannot end with _at, which names its point-in-time function")
        with locate_errors(definition.name, "entities"):
            self._check_entities()
        # An expression can refer to a later feature, so the aggregates come first.
        for name, feature in sorted(definition.features.items(), key=lambda pair: pair[1].expression is not None):
            with locate_errors(definition.name, "features", name):
                _check_name(name, MAX_COLUMN_NAME_LENGTH)
                if feature.expression is None:
                    self._add_aggregates(name, feature)
                elif name not in self._columns or self._columns[name].feature != name:
                    self._add_expression(name)
        positions = {name: position for position, name in enumerate(definition.features)}
        columns = dict(sorted(self._columns.items(), key=lambda pair: positions[pair[1].feature]))
        dependencies = frozenset(self._names.dependencies)
        return ViewSpec(
            definition, columns, self._names.used_inputs, dependencies, zone if definition.realtime else None
        )

    def _check_entities(self) -> None:
        entities = list(self._definition.entities)
        dimensions = [entity for entity in entities if entity != "user"]
        for dimension in dimensions:
            self._names.resolve_dimension(dimension)
            if dimension in RESERVED_NAMES:
                raise DefinitionError(f"the property {dimension} has a reserved name, so it cannot be an entity")
        if entities != ["item"] and (entities.count("user") != 1 or len(dimensions) > 1):
            raise DefinitionError(
                f'must be ["user"], ["item"], or "user" with one of "item", "category" and a property; got {entities}'
            )

    def _locate_errors(self, feature_name: str, key: str) -> Any:
        return locate_errors(self._definition.name, "features", feature_name, key)

    def _add_column(
        self,
        name: str,
        feature_name: str,
        data_type: DataType,
        parameters: Mapping[str, Any],
        aggregate: Aggregate | None = None,
        operands: object = None,
    ) -> None:
        _check_name(name, MAX_COLUMN_NAME_LENGTH)
        if name in self._columns:
            raise DefinitionError(f"the feature {self._columns[name].feature} also has the column {name}. Rename one")
        if name in (*RESERVED_NAMES, *list_keys(self._definition.entities)):
            raise DefinitionError(f"the column name {name} is reserved. Rename the feature")
        if len(self._columns) == MAX_COLUMN_COUNT:
            raise DefinitionError(f"a view can have at most {MAX_COLUMN_COUNT} columns. Move some to another view")
        parameters = dict(parameters)
        description = parameters.pop("description", "")
        fingerprint = compute_digest(
            list_keys(self._definition.entities), self._definition.realtime, parameters, operands
        )
        self._columns[name] = ColumnSpec(name, feature_name, data_type, parameters, fingerprint, description, aggregate)

    def _add_aggregates(self, name: str, feature: FeatureDefinition) -> None:
        function = self._resolve_function(name, feature)
        with self._locate_errors(name, "column"):
            column = self._resolve_column(feature, function)
        aggregate = Aggregate(
            feature.function or "",
            self._build_condition(name, feature, column),
            column,
            offset=self._parse_duration(name, "offset", feature.offset) or NO_OFFSET,
            half_life=self._parse_duration(name, "half_life", feature.half_life),
            k=DEFAULT_K if feature.k is None else feature.k,
        )
        data_type = function.get_result_type(aggregate)
        parameters = {key: value for key, value in format_feature(feature).items() if key not in ("windows", "change")}
        if not feature.windows:
            self._add_column(name, name, data_type, parameters, aggregate)
        for window in feature.windows or ():
            length = self._parse_duration(name, "windows", None if window == ALL_HISTORY else window)
            windowed = replace(aggregate, length=length)
            self._add_column(f"{name}_{window}", name, data_type, parameters | {"window": window}, windowed)
        for change_column in CHANGE_COLUMNS if feature.change else ():
            undecayed = replace(aggregate, half_life=None, change_column=change_column)
            change_type = function.get_result_type(undecayed) if change_column.startswith("abs") else "float8"
            change_parameters = {key: value for key, value in parameters.items() if key != "half_life"}
            self._add_column(
                f"{name}_{change_column}", name, change_type, change_parameters | {"change": change_column}, undecayed
            )

    def _resolve_function(self, name: str, feature: FeatureDefinition) -> Function:
        if feature.function is None:
            raise DefinitionError('set either function, such as function = "count", or expression')
        with self._locate_errors(name, "function"):
            if feature.function not in FUNCTIONS:
                raise DefinitionError(
                    f"there is no function {feature.function!r}. "
                    + suggest_choice(feature.function, FUNCTIONS, "functions")
                )
            if feature.function == "seconds_since_last" and not self._definition.realtime:
                raise DefinitionError("seconds_since_last needs realtime = true. Use days_since_last")
        for key in ("half_life", "change", "k"):
            if key in format_feature(feature) and key not in FUNCTIONS[feature.function].options:
                with self._locate_errors(name, key):
                    supported = ", ".join(other for other, function in FUNCTIONS.items() if key in function.options)
                    raise DefinitionError(f"{feature.function} takes no {key}. These functions do: {supported}")
        if feature.k is not None and not 1 <= feature.k <= MAX_K:
            raise DefinitionError(f"k must be from 1 to {MAX_K}; got {feature.k}")
        if feature.windows and len(set(feature.windows)) < len(feature.windows):
            raise DefinitionError(f"windows has the same window twice: {list(feature.windows)}")
        if feature.change and feature.offset:
            raise DefinitionError("change compares the latest periods, so it takes no offset. Declare two features")
        return FUNCTIONS[feature.function]

    def _resolve_column(self, feature: FeatureDefinition, function: Function) -> EventColumn | None:
        name = feature.column or ("value" if function.operand == "number" else None)
        if name is None:
            if function.operand == "value":
                raise DefinitionError(f'{feature.function} needs a column, such as column = "item"')
            return None
        column = self._names.resolve_event_column(name, needs_each_event=function.needs_each_event)
        if function.operand == "number" and column.total is None:
            raise DefinitionError(
                f"{feature.function} needs value or a measure, and {name} is not one. Load a number with --measure"
            )
        if function.operand == "value" and column.term.data_type not in ("text", "float8"):
            raise DefinitionError(f"{feature.function} needs text or a number, and {name} is a {column.term.data_type}")
        return column

    def _build_condition(self, name: str, feature: FeatureDefinition, column: EventColumn | None) -> str:
        conditions = []
        if feature.event_type:
            event_types = sorted({normalize_event_type(event_type) for event_type in feature.event_type})
            conditions.append(f"e.event_type IN ({', '.join(map(quote_literal, event_types))})")
        if feature.where is not None:
            from tbstore.db.compiler.expressions import compile_condition  # The parser is slow to import.

            with self._locate_errors(name, "where"):
                conditions.append(compile_condition(feature.where, self._names.resolve_filter_column))
        if column and column.total != "e.value":
            conditions.append(f"{column.term.sql} IS NOT NULL")
        return " AND ".join(conditions) or "true"

    def _parse_duration(self, feature_name: str, key: str, text: str | None) -> Duration | None:
        with self._locate_errors(feature_name, key):
            return None if text is None else parse_duration(text, is_realtime=self._definition.realtime)

    def _add_expression(self, name: str) -> None:
        from tbstore.db.compiler.expressions import compile_expression

        feature = self._definition.features[name]
        parameters = format_feature(feature)
        operands: dict[str, object] = {}
        with locate_errors(self._definition.name, "features", name):
            if other_keys := sorted(parameters.keys() - {"expression", "description"}):
                raise DefinitionError(
                    f"an expression takes no {other_keys[0]}. Put that in a feature that it refers to"
                )
        self._open_expressions.append(name)
        with self._locate_errors(name, "expression"):
            data_type = compile_expression(parameters["expression"], self._make_operand_resolver(operands)).data_type
            if data_type in ("date", "unknown"):
                raise DefinitionError("the result must be a number, text or a condition. Subtract a date from as_of")
        self._open_expressions.pop()
        self._add_column(name, name, data_type, parameters, operands=operands)

    def _make_operand_resolver(self, operands: dict[str, object]) -> Callable[[str], Term]:
        """Return a resolver that gives only types. It records in `operands` what each name refers to."""
        expression_names = [name for name, feature in self._definition.features.items() if feature.expression]

        def resolve_operand(name: str) -> Term:
            if name in self._open_expressions:
                cycle = [*self._open_expressions[self._open_expressions.index(name) :], name]
                hint = f". For the user attribute, write user.{name}" if len(cycle) == 2 else ""
                raise DefinitionError(f"the expressions form a cycle: {' -> '.join(cycle)}{hint}")
            if name in expression_names and name not in self._columns:
                self._add_expression(name)
            if name in self._columns:
                operands[name] = self._columns[name].fingerprint
                return Term("null", self._columns[name].data_type)
            return Term("null", self._names.resolve_context_type(name, [*self._columns, *expression_names]))

        return resolve_operand


def _check_name(name: str, max_length: int) -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name) or len(name) > max_length:
        raise DefinitionError(
            f"{name!r} is not a valid name. Use up to {max_length} lower-case letters, digits and single underscores, "
            "starting with a letter"
        )
