"""Compiles a column option to SQL over a file whose columns may all be VARCHAR.

`Quantity > 0` needs a number, whereas `StockCode LIKE '0%'` needs a string. Column types are therefore inferred
per expression: the most probable assignment of types under which the expression executes on a sample of the rows.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import duckdb

from tbstore.errors import LoadError
from tbstore.events.columns import find_column
from tbstore.events.duckdb_utils import fetch_scalar, format_error, quote_identifier, quote_literal
from tbstore.events.options import LoadOptions
from tbstore.events.validation import numbers
from tbstore.events.validation.presets import PRESETS
from tbstore.events.validation.relation import Column, Relation, split_path
from tbstore.utils.ids import NULL_MARKERS
from tbstore.utils.progress import log

SAMPLE_ROW_COUNT = 2000
MAX_TYPE_ASSIGNMENTS = 256  # For each number of columns that deviate from their most probable type.
# The types to which a VARCHAR column can be cast, with their descriptions for error messages.
TYPE_DESCRIPTIONS = {"VARCHAR": "text", "DOUBLE": "a number", "TIMESTAMP": "a time", "JSON": "JSON"}

# A valid file can lack these in every row, for example on a day without sales.
SPARSE_OPTIONS = ("value", "property", "measure")
PLAIN_PATH_PATTERN = r"[\w$@#. ]+"  # It has no operator, so it is not a mistyped expression.

_macro_counter = itertools.count()


@dataclass(frozen=True)
class Check:
    """A validation rule: a row is invalid if the SQL `predicate` is true.

    The error shows `column`, the value of `value_sql`, and `error_message`, in that order.
    """

    predicate: str
    column: str
    value_sql: str
    error_message: str


class PlainCastCheck(Check):
    """The check of a text column whose sample has only plain numbers. A later row may need the full parser."""


@dataclass(frozen=True)
class Expression:
    """Typed SQL, with its `label` for error messages and the `checks` that detect failed casts in it."""

    label: str
    sql: str
    type: str
    checks: list[Check] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # The labels of the columns and fields that it reads.
    amount_texts: list[str] = field(default_factory=list)  # SQL for the text that it parses as amounts.
    list_depth: int = 0  # The greatest of its columns.


def build_constant(sql: str, sql_type: str) -> Expression:
    """Return the default of an unset option. As a spec, it could name a column such as "1"."""
    return Expression(sql, f"({sql}::{sql_type})", sql_type)


def _find_column_references(node: Any) -> Iterator[dict[str, Any]]:
    """Yield the COLUMN_REF nodes under `node`, which is part of a syntax tree from json_serialize_sql."""
    if isinstance(node, dict) and node.get("class") == "COLUMN_REF":
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _find_column_references(child)


class Binder:
    """Binds column options to the columns of one scan.

    In its methods, `option` is an option's name, such as "user", and `spec` its value: a column or an SQL expression.
    """

    def __init__(
        self, relation: Relation, options: LoadOptions, file_name: str, *, separator: str = "", is_sampled: bool = True
    ) -> None:
        """`separator` is that of a CSV file. Unless `is_sampled`, all rows decide whether numbers are plain."""
        self.relation = relation
        self._database = relation.database
        self._scan = relation.build_scan()
        self._separator = separator
        self._is_sampled = is_sampled
        self._file_name = file_name
        self._decimal_style = options.decimal
        self._preset_specs = set(PRESETS.get(options.preset or "", {}).values())
        self._id_columns: set[str] = set()
        self._decimal_styles_by_sql: dict[str, str | None] = {}
        self._columns: dict[str, Expression] = {}
        for label, column in relation.columns.items():
            self._register_column(label, column)
        sample_scan = relation.build_sample_scan(SAMPLE_ROW_COUNT)
        self._database.execute(f"CREATE OR REPLACE TEMPORARY TABLE sample AS FROM {sample_scan}")

    def _register_column(self, label: str, column: Column) -> str:
        self._columns[label] = Expression(
            label, column.sql, str(column.type), columns=[label], list_depth=column.list_depth
        )
        return label

    def has_sample_match(self, predicate: str) -> bool:
        """Return whether `predicate` is true for any row of the sample."""
        return bool(fetch_scalar(self._database, f"SELECT bool_or({predicate}) FROM sample"))

    def has_nested_field(self, path: str) -> bool:
        """Return whether the sample has `path`, which later specs can then name."""
        return self._add_field(split_path(path), "sample") is not None

    def query_all_rows(self, query: str) -> list[tuple[Any, ...]]:
        """Execute `query`, which selects from the CTE `all_rows`. Each call scans the files again."""
        return self._database.execute(f"WITH all_rows AS (FROM {self._scan}) {query}").fetchall()

    def build_column_error(self, label: str, message: str) -> LoadError:
        return LoadError(f"{self._file_name}, column {label}: {message}")

    def bind_id(self, option: str, spec: str) -> Expression:
        """Bind `spec` as an id: its columns prefer VARCHAR over an inferred type, here and in later options."""
        _, referenced_columns = self._parse_spec(option, spec)
        self._id_columns.update(referenced_columns)
        expression = self.bind_expression(option, spec)
        if expression.type.endswith("]") or expression.type.startswith(("STRUCT", "MAP")):
            raise self._build_option_error(
                option, spec, "it is nested. Name one of its fields, and for a list add --unnest"
            )
        return expression

    def bind_number(self, option: str, spec: str) -> Expression:
        """Bind `spec`, and cast its result to DOUBLE."""
        expression = self.bind_expression(option, spec)
        number = self._cast_expression(expression, "DOUBLE")
        return replace(
            number,
            checks=expression.checks + number.checks,
            amount_texts=expression.amount_texts + number.amount_texts,
        )

    def bind_expression(self, option: str, spec: str) -> Expression:
        """Bind `spec` with the first assignment of column types under which it executes."""
        if spec == "NULL":
            return build_constant(spec, "VARCHAR")
        body, referenced_columns = self._parse_spec(option, spec)
        if len(referenced_columns) == 1 and body == quote_identifier(referenced_columns[0]):
            return self._columns[referenced_columns[0]]
        macro = f"option_{next(_macro_counter)}"
        parameters = ", ".join(map(quote_identifier, referenced_columns))
        error_messages = []
        for types in self._generate_type_assignments(referenced_columns):
            arguments = [self._cast_expression(self._columns[column], sql_type) for column, sql_type in types.items()]
            call = f"{macro}({', '.join(argument.sql for argument in arguments)})"
            try:
                self._database.execute(f"CREATE OR REPLACE TEMPORARY MACRO {macro}({parameters}) AS ({body}\n)")
                result_type = str(self._database.sql(f"SELECT try({call}) FROM sample").types[0])
                # If it fails on only some rows, those are reported later, with their line numbers.
                fails = f"try(({call}) IS NULL) IS NULL"
                if fetch_scalar(self._database, f"SELECT 2 * count_if({fails}) > count(*) FROM sample"):
                    self._database.execute(f"SELECT {call} FROM (FROM sample LIMIT 1)").fetchall()
            except duckdb.Error as error:
                error_messages.append(format_error(error))
                continue
            if result_type == "JSON":  # A cast to VARCHAR would keep the quotes of a JSON string.
                call = f"({call} ->> '$')"
                result_type = "VARCHAR"
            checks = [check for argument in arguments for check in argument.checks]
            if referenced_columns:
                inputs = ", ".join(f"{self._columns[column].sql}::VARCHAR" for column in referenced_columns)
                checks.append(Check(fails, spec, f"concat_ws(', ', {inputs})", "makes this expression fail"))
            amount_texts = [text for argument in arguments for text in argument.amount_texts]
            list_depth = max((argument.list_depth for argument in arguments), default=0)
            return Expression(spec, call, result_type, checks, referenced_columns, amount_texts, list_depth)
        raise self._build_option_error(option, spec, error_messages[0])

    def _parse_spec(self, option: str, spec: str) -> tuple[str, list[str]]:
        """Return the SQL for `spec` and the columns that it references. A nested field becomes a virtual column."""
        # As a whole, `spec` can be a path that is not valid SQL, such as properties.$device_id.
        if column := find_column(spec, list(self._columns)) or self._add_field(split_path(spec), "sample"):
            return quote_identifier(column), [column]
        if re.fullmatch(PLAIN_PATH_PATTERN, spec) and not self._is_compound_expression(spec):
            column = self._add_required_field(option, split_path(spec))
            if column:
                return quote_identifier(column), [column]
        try:
            duckdb.SQLExpression(spec)
        except duckdb.Error as error:
            if column := self._add_field(split_path(spec)):
                return quote_identifier(column), [column]
            cause = f"it is no column, and as an expression: {format_error(error)}"
            raise self._build_option_error(option, spec, cause) from None
        tree = self._parse_sql(spec)
        referenced_columns = []
        body = spec
        for reference in _find_column_references(tree):
            keys = reference["column_names"]
            column = self._add_required_field(option, keys)
            if column and len(keys) > 1:
                reference["column_names"] = [column]
                tree_literal = quote_literal(json.dumps(tree))
                body = fetch_scalar(self._database, f"SELECT json_deserialize_sql({tree_literal})")[len("SELECT ") :]
            column = column or find_column(keys[0], list(self._columns))  # DuckDB then names the missing field.
            if column:
                referenced_columns.append(column)
        return body, list(dict.fromkeys(referenced_columns))

    def _parse_sql(self, spec: str) -> dict[str, Any]:
        statement = quote_literal(f"SELECT {spec}")
        return json.loads(fetch_scalar(self._database, f"SELECT json_serialize_sql({statement})"))

    def _is_compound_expression(self, spec: str) -> bool:
        """Return whether `spec` is SQL such as "a.b IS NULL". DuckDB parses "a.Product ID" as a column and an alias."""
        tree = self._parse_sql(spec)
        return not tree["error"] and tree["statements"][0]["node"]["select_list"][0]["class"] != "COLUMN_REF"

    def _add_field(self, keys: list[str], table: str | None = None) -> str | None:
        """Register the field at `keys` as a column, and return its label. Return None if no row of `table` has it."""
        label = ".".join(keys)
        if column := find_column(label, list(self._columns)):
            return column
        nested_field = self.relation.find_field(keys, table)
        return self._register_column(label, nested_field) if nested_field else None

    def _add_required_field(self, option: str, keys: list[str]) -> str | None:
        """Like `_add_field`, but a JSON field that no row has is an error, unless a valid file can lack it."""
        label = ".".join(keys)
        fields = self.relation.list_fields(keys)
        if fields and label in self._preset_specs:
            return self._register_column(label, fields[0])
        column = self._add_field(keys)
        if column or not fields:
            return column
        if option not in SPARSE_OPTIONS:
            raise self._build_option_error(option, label, "no row has it. Check its spelling and letter case")
        log.warning("No row of %s has %s.", self._file_name, label)
        return self._register_column(label, fields[0])

    def _cast_expression(self, source: Expression, target_type: str) -> Expression:
        """Cast `source` to `target_type`, with a check for values that fail the cast and are not null markers."""
        cast = replace(source, type=target_type, checks=[], amount_texts=[])
        if target_type == source.type:
            return cast
        sql = f"try_cast({source.sql} AS {target_type})"
        error_message = f"is not {TYPE_DESCRIPTIONS[target_type]}"
        check_class = Check
        if (source.type, target_type) == ("VARCHAR", "DOUBLE"):
            style = self._get_decimal_style(source)
            sql = numbers.build_number_sql(source.sql, style)
            if style:
                error_message += f" with a decimal {style}"
                cast = replace(cast, amount_texts=[source.sql])
            elif self._is_sampled:
                check_class = PlainCastCheck
            error_message += ". To remove other text, use an expression such as replace(COLUMN, 'TEXT', '')"
        null_markers = ", ".join(map(quote_literal, sorted(NULL_MARKERS | {"na"})))
        predicate = (
            f"CASE WHEN {source.sql} IS NOT NULL AND {sql} IS NULL "
            f"THEN lower(trim({source.sql}::VARCHAR)) NOT IN ({null_markers}) END"
        )
        return replace(cast, sql=sql, checks=[check_class(predicate, source.label, source.sql, error_message)])

    def list_assumed_point_columns(self, number: Expression) -> list[Expression]:
        """Return the CSV columns of `number` that are read with a decimal point, although --decimal is not set."""
        if self._decimal_style or not self._separator:
            return []
        columns = [self._columns[label] for label in number.columns]
        return [column for column in columns if self._decimal_styles_by_sql.get(column.sql, "") in (None, "point")]

    def _get_decimal_style(self, column: Expression) -> str | None:
        if column.sql not in self._decimal_styles_by_sql:
            self._decimal_styles_by_sql[column.sql] = self._decimal_style or self._detect_decimal_style(column)
        return self._decimal_styles_by_sql[column.sql]

    def _detect_decimal_style(self, column: Expression) -> str | None:
        """Return "point" or "comma", or None if the numbers in `column` need no locale-specific parsing."""
        # Locales with a decimal comma separate fields with semicolons, so in such a file 1.234 may mean 1234.
        if self._separator != ";":
            table = "sample" if self._is_sampled else None
            predicates = [  # The first saves compiling the patterns of the second.
                f"{column.sql} <> '' AND try_cast({column.sql} AS DOUBLE) IS NULL",
                numbers.build_localized_number_predicate(column.sql),
            ]
            if not all(self.relation.has_match(predicate, table) for predicate in predicates):
                return None
        style_query = numbers.build_decimal_style_query(column.sql)
        [(point_count, comma_count, ambiguous_value)] = self.query_all_rows(style_query)
        if ambiguous_value and bool(point_count) == bool(comma_count):
            raise self.build_column_error(
                column.label,
                f"{ambiguous_value!r} could have decimals or thousands. Say --decimal point or --decimal comma.",
            )
        return "comma" if (comma_count or 0) > (point_count or 0) else "point"

    def _generate_type_assignments(self, columns: list[str]) -> Iterator[dict[str, str]]:
        """Yield a type for each of `columns`, ordered by how many columns deviate from their most probable type."""
        ranked_types = [self._rank_candidate_types(self._columns[column]) for column in columns]
        for deviation_count in range(len(columns) + 1):
            assignments = (
                dict(zip(columns, assignment, strict=True))
                for deviating_indices in itertools.combinations(range(len(columns)), deviation_count)
                for assignment in itertools.product(
                    *(
                        types[1:] if index in deviating_indices else types[:1]
                        for index, types in enumerate(ranked_types)
                    )
                )
            )
            yield from itertools.islice(assignments, MAX_TYPE_ASSIGNMENTS)

    def _rank_candidate_types(self, column: Expression) -> list[str]:
        """Return the types for `column`, most probable first: one to which at least half of the sample casts."""
        if column.type != "VARCHAR":
            return [column.type, "VARCHAR"]
        if column.label not in self._id_columns:
            for sql_type in ("DOUBLE", "TIMESTAMP"):
                cast_fails = self._cast_expression(column, sql_type).checks[0].predicate
                query = f"SELECT 2 * count_if({cast_fails}) <= count({column.sql}) FROM sample"
                if fetch_scalar(self._database, query) is not False:  # NULL means that no cast failed.
                    return list(dict.fromkeys([sql_type, *TYPE_DESCRIPTIONS]))
        return list(TYPE_DESCRIPTIONS)

    def _build_option_error(self, option: str, spec: str, cause: str) -> LoadError:
        return LoadError(
            f"{self._file_name}: --{option} {spec!r} does not work: {cause}\n"
            f"The file's columns are: {', '.join(self.relation.column_names)}"
        )
