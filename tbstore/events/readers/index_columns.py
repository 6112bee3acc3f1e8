"""Recognizes the column of row numbers that pandas and R write before the data. R gives it no cell in the header."""

import re
from collections.abc import Sequence

from tbstore.events.columns import COLUMN_NAMES_BY_ROLE, TIME_NAME_PATTERN, normalize_column_name
from tbstore.events.readers.report_rows import TIME_PATTERN

# No name, or the one that pandas, readr or Arrow gives such a column.
INDEX_NAME_PATTERN = re.compile(r"|unnamed: 0|\.\.\.1|__index_level_0__", re.IGNORECASE)

Rows = Sequence[Sequence[str]]


def _list_numbered_rows(rows: Rows) -> Rows:
    """Return the `rows` that begin with an integer, if most do. Others can be totals or malformed."""
    numbered_rows = [fields for fields in rows if fields and fields[0].strip().isdecimal()]
    return numbered_rows if 2 * len(numbered_rows) > sum(map(any, rows)) else []


def has_index_column(cells: Sequence[str], rows: Rows) -> bool:
    """Return whether the first of the header's `cells` is the unnamed index of `rows`."""
    return bool(INDEX_NAME_PATTERN.fullmatch(cells[0].strip()) and _list_numbered_rows(rows))


def is_index_cell_missing(cells: Sequence[str], rows: Rows, lines: Sequence[str]) -> bool:
    """Return whether `rows`, which are parsed from `lines`, begin with an index for which the header has no cell.

    The unnamed field could also be the last, so the times or R's quotes must confirm the shift.
    """
    rows = _list_numbered_rows(rows)
    if not rows or any(len(fields) <= len(cells) for fields in rows) or len({row[0] for row in rows}) < len(rows):
        return False
    time_names = " ".join(COLUMN_NAMES_BY_ROLE["time"]).split()
    for index, cell in enumerate(cells):
        if normalize_column_name(cell) in time_names or TIME_NAME_PATTERN.search(cell):
            has_time, next_has_time = (any(TIME_PATTERN.match(row[i]) for row in rows) for i in (index, index + 1))
            if has_time or next_has_time:
                return not has_time
    return lines[0].startswith('"1"') and any(fields[-1] for fields in rows)
