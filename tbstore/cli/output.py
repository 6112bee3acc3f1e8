"""Prints rows as a table, CSV or JSON."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from types import NoneType
from typing import Any

import click

from tbstore.cli.root import Callback
from tbstore.utils.spreadsheet import escape_csv_formula

_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def add_format_option(command: Callback) -> Callback:
    choice = click.Choice(["table", "csv", "json"])
    return click.option("--format", "output_format", type=choice, default="table", help="The output format.")(command)


def _to_json_value(value: Any) -> Any:
    """Convert `value` to a type that JSON has. NaN and infinities become None."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else _to_json_value(float(value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, dict):
        return {key: _to_json_value(element) for key, element in value.items()}
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return escape_csv_formula(value)
    return _JSON_ENCODER.encode(value) if isinstance(value, (list, dict, bool)) else value


def _format_table_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if 1e4 <= abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, list):
        return ", ".join(map(_format_table_cell, value))
    if isinstance(value, str):  # An id must not inject terminal escape sequences.
        return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], value)
    return "" if value is None else str(_format_csv_cell(value))


def _print_table(columns: Sequence[str], rows: list[list[Any]]) -> None:
    header, *body = [list(map(_format_table_cell, row)) for row in [list(columns), *rows]]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    is_numeric = [all(type(row[index]) in (int, float, NoneType) for row in rows) for index in range(len(columns))]
    separator = ["-" * width for width in widths]
    for cells in [header, separator, *body]:
        padded_cells = [
            cell.rjust(width) if align_right else cell.ljust(width)
            for cell, width, align_right in zip(cells, widths, is_numeric, strict=True)
        ]
        print("  ".join(padded_cells).rstrip())


def _print_csv(columns: Sequence[str], rows: Iterable[list[Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(escape_csv_formula, columns))
    writer.writerows(map(_format_csv_cell, row) for row in rows)


def _print_json(columns: Sequence[str], rows: Iterable[list[Any]]) -> None:
    # A column name can repeat, as in `select a.*, b.*`, and an object would keep only its last value.
    keys = [f"{name}_{index + 1}" if name in columns[:index] else name for index, name in enumerate(columns)]
    lines = (_JSON_ENCODER.encode(dict(zip(keys, row, strict=True))) for row in rows)
    sys.stdout.write("[" + next(lines, ""))
    sys.stdout.writelines(",\n " + line for line in lines)
    print("]")


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[Any]], output_format: str) -> None:
    """Print `rows` as "table", "csv" or "json". CSV and JSON are streamed."""
    json_rows = (list(map(_to_json_value, row)) for row in rows)
    if output_format == "json":
        _print_json(columns, json_rows)
    elif columns and output_format == "csv":
        _print_csv(columns, json_rows)
    elif columns:
        _print_table(columns, list(json_rows))


def print_records(records: Sequence[Mapping[str, Any]], output_format: str) -> None:
    columns = list(records[0]) if records else []
    print_rows(columns, (list(record.values()) for record in records), output_format)


def print_record(record: Mapping[str, Any], output_format: str) -> None:
    """Print one wide row. The table format has a line for each column."""
    if output_format == "table":
        width = max(map(len, record))
        for name, value in record.items():
            label = name.replace("_", " ")
            cell = _format_table_cell(_to_json_value(value)) or "-"
            print(f"{label:{width}}  {cell}")
    else:
        print_records([record], output_format)
