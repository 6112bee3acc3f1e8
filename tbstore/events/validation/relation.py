"""The rows that column options refer to: a scan's columns, their nested fields, and derived columns."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from duckdb.sqltypes import VARCHAR, DuckDBPyType

from tbstore.errors import LoadError
from tbstore.events.columns import find_column
from tbstore.events.duckdb_utils import DuckDBConnection, quote_identifier, quote_literal

INTERNAL_PREFIX = "tb_"
MAX_KEY_GROUPINGS = 32
MAX_PATH_LENGTH = 64
MAX_LIST_DEPTH = 16
LIST_TYPES = ("list", "array")
LIST_SAMPLE_ROW_COUNT = 100
JSON_ARRAY_PATTERN = r"""'^\s*\[\s*[-\d"{\[\]]'"""


@dataclass(frozen=True)
class Column:
    sql: str
    type: DuckDBPyType
    list_depth: int = 0  # The number of unnested lists that it is inside.
    is_sparse: bool = False  # In JSON or a map, where the schema does not tell whether any row has it.


def split_path(path: str) -> list[str]:
    """Split `path` at the dots outside double quotes."""
    return next(csv.reader([" ".join(path.splitlines()).strip()], delimiter="."), [])


def build_json_field_sql(json_sql: str, keys: Sequence[str]) -> str:
    """Return SQL for the text at `keys`. Unlike a JSONPath, a JSON Pointer (RFC 6901) can hold any key."""
    pointer = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
    return f"try(json_extract_string({json_sql}, {quote_literal(pointer)}))"


def _generate_key_groupings(keys: Sequence[str]) -> Iterator[list[str]]:
    """Yield each way to join neighbouring `keys` with dots, starting with `keys` itself."""
    if not keys:
        yield []
    for length in range(1, len(keys) + 1):
        for remaining_keys in _generate_key_groupings(keys[length:]):
            yield [".".join(keys[:length]), *remaining_keys]


def _generate_fields(column: Column, keys: Sequence[str]) -> Iterator[Column]:
    """Yield each field of `column` that `keys` can mean. A field's name can itself contain dots."""
    if not keys:
        yield column
    elif column.type.id == "varchar":
        for grouping in islice(_generate_key_groupings(keys), MAX_KEY_GROUPINGS):
            yield Column(build_json_field_sql(column.sql, grouping), VARCHAR, column.list_depth, is_sparse=True)
    elif column.type.id in ("struct", "map"):
        child_types: dict[str, Any] = dict(column.type.children)
        for length in range(1, len(keys) + 1):
            key = ".".join(keys[:length])
            if column.type.id == "map":
                child_sql = f"{column.sql}[{quote_literal(key)}]"
                child = replace(column, sql=child_sql, type=child_types["value"], is_sparse=True)
            elif name := find_column(key, list(child_types)):
                child = replace(column, sql=f"{column.sql}[{quote_literal(name)}]", type=child_types[name])
            else:
                continue
            yield from _generate_fields(child, keys[length:])


class Relation:
    """A scan, wrapped in one subquery for each step that adds columns.

    Every name that the loader adds starts with INTERNAL_PREFIX, so the scan's columns with that prefix are renamed.
    """

    def __init__(self, database: DuckDBConnection, scan: str, column_names: Sequence[str]) -> None:
        self.database = database
        self.column_names = tuple(column_names)
        # For each unnested list, SQL that distinguishes its elements. A preset can add more.
        self.line_keys: list[str] = []
        self.filter_sql = "true"  # False for the rows that a preset leaves out.
        self.utc_columns: set[str] = set()  # Their times are in UTC, although their DuckDB type has no zone.
        self._scan = scan
        self._select_lists: list[str] = []
        self._derived_count = 0
        self._new_names = {
            name: f"{INTERNAL_PREFIX}column_{name}" for name in column_names if name.lower().startswith(INTERNAL_PREFIX)
        }
        schema = database.sql(f"FROM {scan}")
        types = dict(zip(schema.columns, schema.types, strict=True))
        self.columns = {name: Column(self.get_identifier(name), types[name]) for name in column_names}

    def get_identifier(self, column_name: str) -> str:
        return quote_identifier(self._new_names.get(column_name, column_name))

    def build_scan(self, scan: str | None = None, *, with_row_numbers: bool = False) -> str:
        """Return SQL for the relation, over `scan` if given. The row numbers are in tb_row."""
        scan = scan or self._scan
        renames = ", ".join(f"{quote_identifier(name)} AS {self.get_identifier(name)}" for name in self._new_names)
        select_lists = [f"* RENAME ({renames})"] if renames else []
        if with_row_numbers:
            select_lists.append("*, row_number() OVER () AS tb_row")
        for select_list in select_lists + self._select_lists:
            scan = f"(SELECT {select_list} FROM {scan})"
        return scan

    def build_sample_scan(self, row_count: int) -> str:
        """Limit the input as well as the output, because a window function reads all of its input."""
        return f"(FROM {self.build_scan(f'(FROM {self._scan} LIMIT {row_count})')} LIMIT {row_count})"

    def has_match(self, predicate: str, table: str | None = None) -> bool:
        query = f"SELECT 1 FROM {table or self.build_scan()} WHERE {predicate} LIMIT 1"
        return bool(self.database.execute(query).fetchall())

    def list_fields(self, keys: Sequence[str]) -> list[Column]:
        """Return what the path `keys` can mean according to the schema, the most deeply nested reading first."""
        if len(keys) > MAX_PATH_LENGTH:
            return []
        for length in range(len(keys), 0, -1):
            if label := find_column(".".join(keys[:length]), list(self.columns)):
                return list(islice(_generate_fields(self.columns[label], keys[length:]), MAX_KEY_GROUPINGS))
        return []

    def find_field(self, keys: Sequence[str], table: str | None = None) -> Column | None:
        """Return the field at `keys`, or None if no row has it. `table` limits the rows that are searched."""
        fields = self.list_fields(keys)
        if not fields:
            return None
        candidates = fields[:1]
        if dotted_fields := [field.sql for field in fields[1:] if field.type == fields[1].type]:
            candidates.append(replace(fields[1], sql=f"coalesce({', '.join(dotted_fields)})"))
        for field in candidates:
            if not field.is_sparse or self.has_match(f"{field.sql} IS NOT NULL", table):
                return field
        return None

    def add_columns(self, sql_by_label: dict[str, str], list_depth: int = 0) -> None:
        """Add columns that options can name by their labels. Each hides an earlier column with its label."""
        identifiers = [f"tb_derived_{self._derived_count + index}" for index in range(len(sql_by_label))]
        self._derived_count += len(identifiers)
        aliases = (f"{sql} AS {name}" for sql, name in zip(sql_by_label.values(), identifiers, strict=True))
        self._select_lists.append(", ".join(["*", *aliases]))
        types = self.database.sql(f"SELECT {', '.join(identifiers)} FROM {self.build_scan()}").types
        for label, identifier, column_type in zip(sql_by_label, identifiers, types, strict=True):
            self.columns[label] = Column(identifier, column_type, list_depth)

    def unnest_list(self, label: str, list_sql: str) -> None:
        """Make a row for each element of `list_sql`, which becomes the column `label`. An empty list gives one row."""
        list_label = f"{INTERNAL_PREFIX}list:{label}"
        position_label = f"{INTERNAL_PREFIX}position:{label}"
        self.add_columns({list_label: list_sql})
        elements = self.columns.pop(list_label).sql
        positions = f"unnest(range(greatest(len({elements}), 1)))"  # The shorter unnest is padded with nulls.
        self.add_columns({label: f"unnest({elements})", position_label: positions}, len(self.line_keys) + 1)
        self.line_keys.append(self.columns.pop(position_label).sql)

    def unnest_path(self, path: str) -> None:
        """Unnest the list at `path`, and every list on the way to it."""
        keys = [path] if find_column(path, list(self.columns)) else split_path(path)
        for length in range(1, len(keys)):
            self._unnest_while_list(keys[:length])
        column = self.find_field(keys)
        if column is None or column.type.id not in ("varchar", *LIST_TYPES):
            raise LoadError(f"There is no list {path} to unnest. The columns are: {', '.join(self.column_names)}")
        self.unnest_list(self._get_label(keys), build_list_sql(column))
        self._unnest_while_list(keys)

    def _get_label(self, keys: Sequence[str]) -> str:
        return find_column(".".join(keys), list(self.columns)) or ".".join(keys)

    def _unnest_while_list(self, keys: Sequence[str]) -> None:
        column = self.find_field(keys)
        while column and len(self.line_keys) < MAX_LIST_DEPTH and self._is_list(column):
            self.unnest_list(self._get_label(keys), build_list_sql(column))
            column = self.columns[self._get_label(keys)]

    def _is_list(self, column: Column) -> bool:
        if column.type.id != "varchar":
            return column.type.id in LIST_TYPES
        text = f"{column.sql}::VARCHAR"
        first_rows = f"(FROM {self.build_scan()} WHERE {text} <> '' LIMIT {LIST_SAMPLE_ROW_COUNT})"
        return self.has_match(f"regexp_matches({text}, {JSON_ARRAY_PATTERN})", first_rows)


def build_list_sql(column: Column) -> str:
    """Return SQL for `column` as a list. In JSON, a value that is not an array is a list of one element."""
    if column.type.id != "varchar":
        return column.sql
    text = f"{column.sql}::VARCHAR"
    return f"CASE WHEN starts_with(ltrim({text}), '[') THEN ({text} ->> '$[*]') ELSE [{text}] END"
