"""Detects a file's columns and dialect, and builds the DuckDB SQL that scans it."""

import csv
import glob
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from tbstore.errors import LoadError
from tbstore.events.duckdb_utils import DuckDBConnection, quote_identifier, quote_literal
from tbstore.events.readers.aligned_text import Span
from tbstore.events.readers.files import EventFile, Format
from tbstore.events.readers.header import (
    MAX_CANDIDATE_ROWS,
    SPACES,
    deduplicate_column_names,
    find_duplicate_indices,
    find_header,
    find_separator,
    split_line,
)
from tbstore.events.readers.index_columns import INDEX_NAME_PATTERN, has_index_column
from tbstore.events.readers.partitions import infer_partition_type
from tbstore.events.readers.report_rows import find_time_indices
from tbstore.events.readers.text import MAX_LINE_BYTES

PATH_COLUMN = "tbstore_path"
MAX_COLUMN_COUNT = 10_000
HEADER_SAMPLE_LENGTH = 1 << 15

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class Layout:
    """The schema and dialect of a file. Files with equal layouts can share one scan."""

    format: Format
    columns: tuple[str, ...] = ()  # The file's columns, and then its partitions' keys.
    separator: str = ""  # CSV only.
    header_line_count: int = 0  # CSV only. Includes the title lines above the header.
    named_column_count: int = 0  # CSV only. Excludes the columns created by trailing separators in the header.
    types: str = ""  # Parquet only.
    decimal_keys: tuple[str, ...] = ()  # JSON Lines only: the keys with floating-point values.
    partition_types: tuple[tuple[str, str], ...] = ()  # Each key, and its DuckDB type.
    duplicate_indices: tuple[tuple[int, ...], ...] = ()  # The indices of each repeated name.
    header_cells: tuple[str, ...] = ()  # CSV only: the names in lower case, before they are made unique.
    header_spans: tuple[Span, ...] = ()  # Only for fields that are separated by spaces.
    index_column: str | None = None  # The row numbers that pandas or R added.
    has_valid_quoting: bool = False  # CSV only: tbstore wrote the file, so no quote is stray.
    # CSV only: the columns in which a total row has no time. With None, no row is a total.
    time_indices: frozenset[int] | None = field(default=None, compare=False)

    @property
    def file_columns(self) -> tuple[str, ...]:
        return self.columns[: len(self.columns) - len(self.partition_types)]

    @property
    def scan_separator(self) -> str:
        """The separator in the file that DuckDB scans. Fields that are separated by spaces are always normalized."""
        return "," if self.separator == SPACES else self.separator

    def split_line(self, line: str) -> list[str]:
        """Return the fields of one line of the original file."""
        return split_line(line, self.separator, self.header_spans, len(self.file_columns))

    def build_scan(self, files: Sequence[EventFile]) -> str:
        """Return SQL for a relation over `files`, with `columns` and PATH_COLUMN."""
        scan = self._build_file_scan(files)
        if not self.partition_types:
            return scan
        keys = [quote_identifier(key) for key, _ in self.partition_types]
        if len(files) == 1:  # Unlike a join, this preserves the row order, from which errors get their line numbers.
            values = self._build_partition_values(files[0])
            select_list = ", ".join(f"{value} AS {key}" for value, key in zip(values, keys, strict=True))
            return f"(SELECT *, {select_list} FROM {scan})"
        rows = ", ".join(
            f"({quote_literal(file.path)}, {', '.join(self._build_partition_values(file))})" for file in files
        )
        partitions = f"(VALUES {rows}) AS partitions ({PATH_COLUMN}, {', '.join(keys)})"
        return f"(FROM {scan} JOIN {partitions} USING ({PATH_COLUMN}))"

    def _build_partition_values(self, file: EventFile) -> list[str]:
        values = [(file.partitions[key], sql_type) for key, sql_type in self.partition_types]
        return [f"{'NULL' if value is None else quote_literal(value)}::{sql_type}" for value, sql_type in values]

    def _build_file_scan(self, files: Sequence[EventFile]) -> str:
        """Return SQL for a relation with `file_columns` and PATH_COLUMN.

        CSV and JSON Lines columns are all VARCHAR, so that type inference cannot convert an id to a number.
        """
        arguments = f"{_build_path_list(files)}, filename = {quote_literal(PATH_COLUMN)}"
        if self.format == "parquet":
            scan = f"read_parquet({arguments}, hive_partitioning = false)"
            if self.duplicate_indices:
                return f"(FROM {scan} AS renamed ({', '.join(map(quote_identifier, self.file_columns))}))"
            return scan
        if self.format == "jsonl":
            json_sql = "json"
            if self.decimal_keys:  # Quote numbers such as 31733645.3711323316, which would lose digits as a DOUBLE.
                keys = "|".join(re.escape(json.dumps(key, ensure_ascii=False)) for key in self.decimal_keys)
                pattern = rf"((?:{keys})\s*:\s*)(-?\d+(?:\.\d[-+\deE]*|\d{{19,}}\b))"
                json_sql = f"""regexp_replace(json, {quote_literal(pattern)}, '\\1"\\2"', 'g')"""
            structure = json.dumps(dict.fromkeys(self.file_columns, "VARCHAR"))
            return (
                f"(SELECT unnest(json_transform({json_sql}, {quote_literal(structure)})), {PATH_COLUMN} "
                f"FROM {_build_json_scan(arguments)})"
            )
        # DuckDB's auto-detection can silently skip rows, so every dialect option is explicit.
        columns = ", ".join(f"{quote_literal(column)}: 'VARCHAR'" for column in self.file_columns)
        # A normalized copy contains empty lines, on which a parallel scan can misdetect row boundaries.
        is_parallel = not any(file.is_normalized for file in files)
        return (
            f"read_csv({arguments}, columns = {{{columns}}}, delim = {quote_literal(self.scan_separator)}, "
            f"""header = {self.header_line_count > 0}, auto_detect = false, quote = '"', escape = '"', """
            f"compression = 'none', hive_partitioning = false, max_line_size = {MAX_LINE_BYTES}, "
            f"buffer_size = {4 * MAX_LINE_BYTES}, parallel = {is_parallel}, nullstr = ['', '\\N'])"
        )


def _build_path_list(files: Sequence[EventFile]) -> str:
    return "[" + ", ".join(quote_literal(glob.escape(str(file.path))) for file in files) + "]"


def _build_json_scan(arguments: str) -> str:
    return f"read_ndjson_objects({arguments}, compression = 'uncompressed', hive_partitioning = false)"


def _read_csv_layout(file: EventFile, is_known_column: Callable[[str], bool], column_names: str | None) -> Layout:
    with file.path.open(encoding="utf-8", errors="replace") as stream:
        head = stream.read(HEADER_SAMPLE_LENGTH) + stream.readline(MAX_LINE_BYTES)
    if len(head) >= MAX_LINE_BYTES and "\n" not in head:
        raise LoadError(f"{file.name}, line 1: the line is over {MAX_LINE_BYTES:,} bytes long.")
    head = head[: 8 * HEADER_SAMPLE_LENGTH]
    separator, last_line, cells, spans = find_header(head, is_known_column)
    if column_names:
        last_line = 0
        cells = column_names.split(",")
        spans = ()
        separator = find_separator(head, len(cells)) or separator
    if len(cells) > MAX_COLUMN_COUNT:
        raise LoadError(f"{file.name} has over {MAX_COLUMN_COUNT:,} columns. Check its separator and line endings.")
    named_column_count = max((position for position, cell in enumerate(cells, start=1) if cell.strip()), default=0)
    if not named_column_count:
        raise LoadError(f"{file.name} has no header: its first lines are empty.")
    layout = Layout(
        "csv",
        deduplicate_column_names(cells),
        separator,
        last_line,
        named_column_count,
        duplicate_indices=find_duplicate_indices(cells),
        header_cells=tuple(cell.strip().lower() for cell in cells),
        header_spans=spans,
        has_valid_quoting=file.has_valid_quoting,
    )
    data_lines = head.split("\n")[last_line : last_line + MAX_CANDIDATE_ROWS]
    rows = list(map(layout.split_line, data_lines))
    index_column = layout.columns[0] if has_index_column(cells, rows) else None
    return replace(layout, index_column=index_column, time_indices=find_time_indices(rows))


def _read_json_layout(database: DuckDBConnection, file: EventFile) -> Layout:
    # Scan every line, not a sample, because a key such as the price may appear only on rare events.
    [(keys, decimal_keys)] = database.execute(f"""
        SELECT
            list_distinct(flatten(list(json_keys(shape)))),
            list_distinct(flatten(list(regexp_extract_all(shape, '"([^"]*)":"DOUBLE"', 1))))
        FROM (SELECT DISTINCT json_structure(json) AS shape FROM {_build_json_scan(_build_path_list([file]))})
    """).fetchall()
    return Layout("jsonl", tuple(sorted(keys or [])), decimal_keys=tuple(sorted(decimal_keys or [])))


def _read_parquet_layout(database: DuckDBConnection, file: EventFile) -> Layout:
    import pyarrow.parquet as pq

    schema = pq.read_schema(file.path)
    duplicate_indices = find_duplicate_indices(schema.names)
    if duplicate_indices:
        columns = deduplicate_column_names(schema.names)
    else:
        scan = Layout("parquet").build_scan([file])
        columns = tuple(database.sql(f"SELECT * EXCLUDE ({quote_identifier(PATH_COLUMN)}) FROM {scan}").columns)
    index_names = (f.name for f in schema if INDEX_NAME_PATTERN.fullmatch(f.name) and pa.types.is_integer(f.type))
    return Layout(
        "parquet",
        columns,
        types=str(schema.types),
        duplicate_indices=duplicate_indices,
        index_column=next(index_names, None),
    )


def read_layout(
    database: DuckDBConnection, file: EventFile, is_known_column: Callable[[str], bool], column_names: str | None
) -> Layout:
    """Detect the layout of `file`. `column_names` is the comma-separated list for a CSV file without a header."""
    if file.format == "csv":
        return _read_csv_layout(file, is_known_column, column_names)
    return _read_json_layout(database, file) if file.format == "jsonl" else _read_parquet_layout(database, file)


def add_partition_columns(layout: Layout, file: EventFile) -> Layout:
    """Return `layout` with the partitions of `file`, except those that have the name of one of its columns."""
    file_columns = {column.strip().lower() for column in layout.columns}
    types = {key: infer_partition_type(value) for key, value in file.partitions.items() if key not in file_columns}
    return replace(layout, columns=(*layout.columns, *types), partition_types=tuple(types.items()))
