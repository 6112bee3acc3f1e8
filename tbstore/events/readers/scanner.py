"""Scans files directly with DuckDB, and normalizes them only if the scan fails or drops rows."""

import csv
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import duckdb
from pyarrow import ArrowException

from tbstore.errors import LoadError
from tbstore.events.bad_rows import BadRows
from tbstore.events.duckdb_utils import DuckDBConnection, format_error
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.layouts import Layout, read_layout
from tbstore.events.readers.normalization import count_rows, needs_normalization, normalize_text_file
from tbstore.events.readers.text import count_lines

Result = TypeVar("Result")

SCAN_ERRORS = (
    duckdb.InvalidInputException,
    duckdb.ConversionException,
    duckdb.OutOfRangeException,
    duckdb.NotImplementedException,  # A segment of a parallel scan began inside a quoted field or among empty lines.
    ArrowException,
)


def _is_scan_complete(files: Sequence[EventFile], layout: Layout, row_count: int) -> bool:
    """Return whether the `row_count` rows that a CSV scan produced are all the rows in `files`.

    DuckDB scans a file in parallel segments, and silently drops the last one if it begins with a malformed row.
    A sequential scan is no safer: it can drop every row after an unclosed quote.
    """
    if all(file.is_normalized for file in files):
        return True
    row_count += len(files) * (layout.header_line_count > 0)
    if row_count == sum(count_lines(file.path) for file in files):
        return True
    try:  # Parsing is slower than counting lines, but handles empty lines and line breaks in quoted fields.
        return row_count == sum(count_rows(file, layout) for file in files)
    except csv.Error:
        return False


@dataclass(frozen=True)
class Scanner:
    database: DuckDBConnection
    scratch_directory: Path
    bad_rows: BadRows
    skips_totals: bool = False  # Only an event must have a time, so in other tables a total is not recognizable.
    notes: list[str] = field(default_factory=list)

    def detect_layout(
        self, file: EventFile, is_known_column: Callable[[str], bool], column_names: str | None = None
    ) -> Layout:
        """Return the layout of `file`. Normalize the file if it has lines other than one header and data rows."""
        layout = self.run_scan(
            [file], Layout(file.format), lambda: read_layout(self.database, file, is_known_column, column_names)
        )
        if not self.skips_totals:
            layout = replace(layout, time_indices=None)
        if layout.format == "csv" and needs_normalization(file, layout):
            self.normalize_files([file], layout)
        return layout

    def normalize_files(self, files: Sequence[EventFile], layout: Layout) -> None:
        for file in files:
            self.notes.extend(normalize_text_file(file, layout, self.scratch_directory, self.bad_rows))

    def run_scan(
        self,
        files: Sequence[EventFile],
        layout: Layout,
        scan_files: Callable[[], Result],
        get_row_count: Callable[[Result], int] | None = None,
    ) -> Result:
        """Call `scan_files`. If it fails or drops rows, normalize `files` and call it once more.

        `get_row_count` returns the number of rows in a result. Without it, dropped rows are not detected.
        """
        with suppress(*SCAN_ERRORS):
            result = scan_files()
            if not get_row_count or layout.format != "csv" or _is_scan_complete(files, layout, get_row_count(result)):
                return result
        self.normalize_files(files, layout)
        try:
            return scan_files()
        except SCAN_ERRORS as error:
            failed_file = next((file for file in files if str(file.path) in str(error)), files[0])
            raise LoadError(f"{failed_file.name} cannot be read: {format_error(error)}") from error
