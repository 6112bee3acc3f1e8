"""Recognizes the rows that reports and database clients add to the data: totals, rules and row counts."""

import re
from collections.abc import Iterable, Sequence

# A date with separators or a month's name, a compact date, or a Unix time.
TIME_PATTERN = re.compile(r"\s*(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}(?!\d)|[A-Za-z]{3,9},? \d\d?\b|\d{8})")
TOTAL_LABEL = (
    "(?:(?:grand|sub|sous|report|overall|daily)[- ]?)?"
    "(?:total g[eé]n[eé]ral|total[es]?|totaal|totalt|sum|summe|gesamt(?:summe|ergebnis)?|ergebnis|итого|合计|合計)"
)
# Excel's subtotals end in the label: "ann Total".
TOTAL_LABEL_PATTERN = re.compile(rf"{TOTAL_LABEL}\b|.* {TOTAL_LABEL}:?$", re.IGNORECASE)
# The rule under a header, the row count of psql and sqlcmd, and the end marker of Postgres's COPY.
DECORATION_PATTERN = re.compile(r"[-=+| ]*[-=]{3}[-=+| ]*|\(\d+ rows?( affected)?\)|\\\.")


def find_time_indices(rows: Iterable[Sequence[str]]) -> frozenset[int]:
    """Return the indices of the columns in which any of `rows`, other than a total, has a time."""
    data_rows = (fields for fields in rows if not _has_total_label(fields))
    return frozenset(index for fields in data_rows for index, field in enumerate(fields) if TIME_PATTERN.match(field))


def _has_total_label(fields: Sequence[str]) -> bool:
    return bool(TOTAL_LABEL_PATTERN.match(next(filter(None, map(str.strip, fields)), "")))


def is_total_row(fields: Sequence[str], time_indices: frozenset[int] | None, column_count: int) -> bool:
    """Return whether `fields` begin with a label such as "Total", and have no time where other rows have one."""
    if time_indices is None or not _has_total_label(fields):
        return False
    is_complete = len(fields) == column_count and all(map(str.strip, fields))
    if not time_indices:  # The time comes from a partition or an expression, so only the label can tell.
        return not is_complete and TOTAL_LABEL_PATTERN.fullmatch(fields[0].strip(" :")) is not None
    time_fields = [field for index, field in enumerate(fields) if index in time_indices]
    has_label_as_time = any(map(TOTAL_LABEL_PATTERN.match, time_fields))
    # A complete row of an item named "Total" with an invalid time is a bad row.
    return not any(map(TIME_PATTERN.match, time_fields)) and (has_label_as_time or not is_complete)


def is_decoration(fields: Sequence[str]) -> bool:
    return bool(DECORATION_PATTERN.fullmatch("".join(fields).strip()))
