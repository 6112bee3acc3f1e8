"""A program that writes a workbook's sheets as CSV files, and prints their names and paths as JSON.

calamine allocates every cell between a sheet's corners, and aborts its process if that fails. It therefore runs in
this child process, under a memory limit.
"""

import csv
import json
import resource
import sys
from contextlib import suppress
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

ALL_SHEETS = "*"
MAX_EXACT_DIGITS = 15
MAX_COLUMN_COUNT = 2000
# Marks a formula error, so that validation can reject it and still accept literal text such as "#N/A".
ERROR_CELL_PREFIX = "<error cell "
DISTANT_CELL_HINT = "Delete any stray cell far from the table (Ctrl+End selects the last), or save the sheet as CSV"


def _convert_cell(value: object) -> object:
    if isinstance(value, CellError):
        return f"{ERROR_CELL_PREFIX}{value.value}>"
    if not isinstance(value, float):
        return value
    if abs(value) >= 10**MAX_EXACT_DIGITS:  # Use scientific notation, which id validation rejects as rounded.
        return f"{value:.{MAX_EXACT_DIGITS}E}"
    return int(value) if value.is_integer() else value


def _write_sheet(sheet: CalamineSheet, csv_path: Path) -> None:
    if sheet.width > MAX_COLUMN_COUNT:
        sys.exit(f"the sheet {sheet.name} spans over {MAX_COLUMN_COUNT:,} columns. {DISTANT_CELL_HINT}")
    with csv_path.open("w", encoding="utf-8", newline="") as output:
        rows = sheet.iter_rows(preserve_errors=True)
        csv.writer(output, quoting=csv.QUOTE_ALL).writerows(map(_convert_cell, row) for row in rows)


def export_sheets(path: Path, output_directory: Path, sheet_name: str) -> dict[str, str | None]:
    """Return the CSV path of each sheet with data that was read, or None for one that `sheet_name` does not select.

    An empty `sheet_name` selects the first such sheet.
    """
    with path.open("rb") as stream:
        workbook = CalamineWorkbook.from_filelike(stream)
    paths_by_title: dict[str, str | None] = {}
    for index, title in enumerate([sheet_name] if sheet_name in workbook.sheet_names else workbook.sheet_names):
        sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
        if sheet.width > 1:  # A single column is assumed to be notes.
            is_selected = sheet_name in (ALL_SHEETS, title) or not (sheet_name or paths_by_title)
            csv_path = output_directory / str(index)
            paths_by_title[title] = str(csv_path) if is_selected else None
            if is_selected:
                _write_sheet(sheet, csv_path)
    return paths_by_title


def run_export(path: str, output_directory: str, sheet_name: str, max_memory_bytes: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would be a copy of personal data.
    with suppress(ValueError, OSError):  # The inherited limit is lower, or the system has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (int(max_memory_bytes), int(max_memory_bytes)))
    try:
        json.dump(export_sheets(Path(path), Path(output_directory), sheet_name), sys.stdout)
    except (CalamineError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    run_export(*sys.argv[1:])
