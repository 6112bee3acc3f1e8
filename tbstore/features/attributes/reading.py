"""Reads files or a DataFrame, with the readers of a load, into one DuckDB view of text."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tbstore.db.connection import Connection
from tbstore.errors import LoadError
from tbstore.events.bad_rows import BadRows
from tbstore.events.columns import is_known_column, normalize_column_name
from tbstore.events.duckdb_utils import DuckDBConnection, fetch_scalar, quote_identifier, quote_literal
from tbstore.events.readers.files import EventFile, Paths
from tbstore.events.readers.inputs import Input
from tbstore.events.readers.layouts import Layout, add_partition_columns
from tbstore.events.readers.report_rows import TOTAL_LABEL_PATTERN
from tbstore.events.readers.scanner import Scanner
from tbstore.events.scratch import generate_scratch_path
from tbstore.features.attributes.columns import ColumnMapping, resolve_column_mapping
from tbstore.features.attributes.options import MAX_ATTRIBUTE_COUNT, AttributeOptions
from tbstore.utils.progress import log

if TYPE_CHECKING:
    from tbstore.events.readers.frames import Frame

ROW_GROUP_CELL_COUNT = 500_000


class InputTable(NamedTuple):
    """The DuckDB view `input_rows`. It has the mapped columns as trimmed text, and its rowid is in input order."""

    name: str  # For error messages.
    mapping: ColumnMapping
    scratch_directory: Path
    separator: str  # Of a CSV file.
    parquet_types: dict[str, str]  # The DuckDB type of each column that came from Parquet or a DataFrame.


def _convert_file(
    scanner: Scanner, file: EventFile, layout: Layout, columns: list[str], first_rowid: int
) -> tuple[str, range]:
    """Write `columns` of `file`, of which the first is the user, to Parquet. Return its quoted path and its rowids."""
    database = scanner.database
    path = quote_literal(generate_scratch_path(scanner.scratch_directory))
    select_list = ", ".join(
        f"trim({quote_identifier(column)}::VARCHAR) AS {get_input_identifier(column)}" for column in columns
    )
    query = f"SELECT {select_list}, row_number() OVER () + {first_rowid - 1} AS rowid FROM {layout.build_scan([file])}"
    statement = f"COPY ({query}) TO {path} (FORMAT parquet, ROW_GROUP_SIZE {ROW_GROUP_CELL_COUNT // len(columns)})"
    row_count = scanner.run_scan([file], layout, partial(fetch_scalar, database, statement), get_row_count=int)
    rowids = range(first_rowid, first_rowid + row_count)
    last_row = database.execute(f"FROM read_parquet({path}) WHERE rowid = {rowids.stop - 1}").fetchone()
    if last_row and TOTAL_LABEL_PATTERN.fullmatch(last_row[0] or "") and not all(last_row[:-1]):
        log.info("The last row of %s is a total, and is not loaded.", file.name)
        rowids = rowids[:-1]
    return path, rowids


def _create_input_view(scanner: Scanner, layouts: dict[EventFile, Layout], columns: list[str]) -> None:
    """Create input_rows over Parquet files. A DuckDB table with a hundred columns would exceed the memory limit."""
    scanner.database.execute("SET preserve_insertion_order = true")
    paths = []
    next_rowid = 0
    end_rowids = []
    for file, layout in layouts.items():
        path, rowids = _convert_file(scanner, file, layout, columns, next_rowid)
        paths.append(path)
        end_rowids.append(rowids.stop)  # That of a total row, if the file has one.
        next_rowid = rowids.stop + 1
    scan = f"read_parquet([{', '.join(paths)}])"
    scanner.database.execute(f"CREATE VIEW input_rows AS FROM {scan} WHERE NOT list_contains({end_rowids}, rowid)")


def _list_mapped_columns(mapping: ColumnMapping) -> list[str]:
    return list(dict.fromkeys(filter(None, [mapping.user, mapping.valid_from, *mapping.columns_by_name.values()])))


def read_input(
    connection: Connection,
    database: DuckDBConnection,
    scratch_directory: Path,
    users: Paths | Frame,
    options: AttributeOptions,
) -> InputTable:
    """Create input_rows from `users`. Several files must have the same columns."""
    files = Input(users).open_files(connection, scratch_directory, options.parsing)
    if not files:
        raise LoadError("The input has no rows.")
    scanner = Scanner(database, scratch_directory, BadRows(scratch_directory, hint=""))
    is_known = partial(_is_known_column, options=options)
    layouts = [add_partition_columns(scanner.detect_layout(file, is_known), file) for file in files]
    mapping = resolve_column_mapping(layouts[0], options)
    if len(mapping.columns_by_name) > MAX_ATTRIBUTE_COUNT:
        raise LoadError(
            f"The input has {len(mapping.columns_by_name)} attributes, and a store can have {MAX_ATTRIBUTE_COUNT}. "
            "Choose the columns with --attribute."
        )

    for file, layout in zip(files, layouts, strict=True):
        if set(layout.columns) != set(layouts[0].columns):
            raise LoadError(f"{files[0].name} and {file.name} have different columns. Load them separately.")
    _create_input_view(scanner, dict(zip(files, layouts, strict=True)), _list_mapped_columns(mapping))
    for note in scanner.notes:
        log.info("%s", note)

    parquet_types = {}
    if layouts[0].format == "parquet":
        schema = database.sql(f"FROM {layouts[0].build_scan(files[:1])}")
        parquet_types = dict(zip(schema.columns, map(str, schema.types), strict=True))
    name = files[0].name if len(files) == 1 else f"the {len(files)} files"
    return InputTable(name, mapping, scratch_directory, layouts[0].separator, parquet_types)


def get_input_identifier(column: str) -> str:
    """Return the quoted name in input_rows of the file's `column`, which may be named rowid."""
    return quote_identifier(f"input {column}")


def _is_known_column(cell: str, options: AttributeOptions) -> bool:
    """Return whether `cell` suggests that its line is the header."""
    return is_known_column(cell, options.parsing) or normalize_column_name(cell) in ("id", "validfrom")
