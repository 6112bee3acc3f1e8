"""Handles quotes that do not follow RFC 4180: bare quotes in logs, and quotes escaped with a backslash."""

import csv
import re
from collections.abc import Sequence

from tbstore.events.readers.report_rows import TIME_PATTERN

# Values rarely contain these separators, so many programs write them with no quoting at all.
UNQUOTED_SEPARATORS = "\t|\x01"
MIN_UNDATED_COLUMN_COUNT = 3
TIME_SHAPE_LENGTH = 5  # The three parts of a date, and their separators.
QUOTED_FIELD_PATTERN = re.compile(r'"((?:[^"]|"")*)"')


def _find_time_shape(field: str) -> str | None:
    """Return the notation of the date in `field`, such as "0-0-0" or "a 0 0". "Apt 2" and other text give None."""
    if not TIME_PATTERN.match(field):
        return None
    if digits := re.match(r"\s*\d{8,}", field):
        return re.sub(r"\d", "0", digits[0])
    shape = re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", field))
    return shape[:TIME_SHAPE_LENGTH] if shape.count("0") > 1 else None


def _is_like_row(fields: Sequence[str], first_fields: Sequence[str], column_count: int) -> bool:
    """A line of prose can have a row's number of commas, but it has spaces after them, and no time in its column."""
    if len(fields) < column_count:
        return False
    # Count from both ends, because another field of either line can contain the separator.
    shapes = {index: _find_time_shape(first_fields[index]) for index in range(-column_count, column_count)}
    if any(shapes.values()):
        return any(shape and shape == _find_time_shape(fields[index]) for index, shape in shapes.items())
    has_spaces = any(field.startswith(" ") for field in fields)
    return len(fields) == len(first_fields) == column_count >= MIN_UNDATED_COLUMN_COUNT and not has_spaces


def has_merged_rows(lines: Sequence[str], separator: str, column_count: int) -> bool:
    """Return whether `lines`, which parse as one row, are several rows between two bare quotes."""
    first_fields, *later_rows = (line.split(separator) for line in lines)
    if len(first_fields) < column_count:
        return False
    if separator in UNQUOTED_SEPARATORS:
        return any(len(fields) == column_count > 1 for fields in later_rows)
    later_rows = [fields for fields in later_rows if "".join(fields).strip()]
    row_count = sum(_is_like_row(fields, first_fields, column_count) for fields in later_rows)
    return 2 * row_count > len(later_rows)


def _unquote_field(field: str) -> str:
    match = QUOTED_FIELD_PATTERN.fullmatch(field)
    return match[1].replace('""', '"') if match else field


def parse_nonstandard_line(line: str, separator: str, column_count: int) -> list[str] | None:
    """Return the `column_count` fields of a `line` that is not valid CSV, or None if no other convention fits."""
    line = line.rstrip("\n")
    if '\\"' in line or f"\\{separator}" in line:  # As Spark and MySQL write.
        # Keep the backslash of \N, \t and the like.
        escaped_line = re.sub(
            r"\\(.)", lambda match: match[0] if match[1] in f'\\"{separator}' else "\\" + match[0], line
        )
        try:
            [fields] = csv.reader([escaped_line], delimiter=separator, escapechar="\\", doublequote=False, strict=True)
        except csv.Error:
            fields = []
        if len(fields) == column_count:
            return fields
    fields = line.split(separator)
    if separator in UNQUOTED_SEPARATORS and len(fields) == column_count:
        return list(map(_unquote_field, fields))
    return None
