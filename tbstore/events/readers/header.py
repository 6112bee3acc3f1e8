"""Detects a CSV file's separator and its header row, which may follow title rows."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tbstore.events.readers import aligned_text
from tbstore.events.readers.index_columns import is_index_cell_missing

SEPARATORS = ",;\t|\x01"  # The last is Hive's default.
SPACES = " "
MAX_CANDIDATE_ROWS = 40


class Header(NamedTuple):
    separator: str
    last_line: int  # The 1-based line on which the header ends, or 0 if the file has no header.
    cells: list[str]
    spans: tuple[aligned_text.Span, ...] = ()  # The positions of the cells, if they are separated by spaces.


def _parse_candidate_rows(head: str, separator: str) -> Iterator[Header]:
    reader = csv.reader(io.StringIO(head, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in itertools.islice(reader, MAX_CANDIDATE_ROWS):
        yield Header(separator, reader.line_num, cells)


def split_line(line: str, separator: str, spans: Sequence[aligned_text.Span], column_count: int) -> list[str]:
    if separator == SPACES:
        return aligned_text.split_line(line, spans, column_count)
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])


def _add_index_cell(header: Header, lines: Sequence[str]) -> Header:
    """Return `header` with an empty first cell, if the `lines` below it begin with an index that it does not name."""
    data_lines = [line for line in lines[header.last_line :] if line.strip()]
    rows = [split_line(line, header.separator, header.spans, len(header.cells) + 1) for line in data_lines]
    return (
        header._replace(cells=["", *header.cells]) if is_index_cell_missing(header.cells, rows, data_lines) else header
    )


def _count_nonempty_cells(row: Header) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _infer_header_from_width(head: str, separator: str) -> tuple[int, Header]:
    """Return a score for `separator`, and the first row with over half the maximum number of non-empty cells.

    The score is the number of rows with the same cell count as that row, or 0 if it has at most one cell.
    """
    rows = list(_parse_candidate_rows(head, separator))
    max_width = max(map(_count_nonempty_cells, rows))
    header = next((row for row in rows if 2 * _count_nonempty_cells(row) > max_width), rows[0])
    score = sum(len(row.cells) == len(header.cells) > 1 for row in rows)
    return score, header


def _has_known_columns(row: Header, is_known_column: Callable[[str], bool]) -> bool:
    return len({cell for cell in row.cells if is_known_column(cell)}) >= 2


def _find_aligned_header(head: str, is_known_column: Callable[[str], bool]) -> Header | None:
    """Return the line with known column names, separated by spaces, that fits most of the lines below it."""
    lines = head.split("\n")[:MAX_CANDIDATE_ROWS]
    best_header = None
    best_score = (-1, 0)
    for line_number, line in enumerate(lines, start=1):
        # In a tie, names that contain spaces take precedence, as "User ID" would otherwise be two columns.
        for pattern in (aligned_text.PHRASE_PATTERN, aligned_text.WORD_PATTERN):
            spans = tuple(aligned_text.find_spans(pattern, line))
            header = Header(SPACES, line_number, aligned_text.extract_fields(line, spans), spans)
            if any(separator in line for separator in SEPARATORS) or not _has_known_columns(header, is_known_column):
                continue
            header = _add_index_cell(header, lines)
            column_count = len(header.cells)
            rows = [aligned_text.split_line(row, spans, column_count) for row in lines[line_number:] if row.strip()]
            fitting_count = sum(len(row) == column_count for row in rows)
            score = (fitting_count, sum(map(is_known_column, header.cells)))
            if 2 * fitting_count >= len(rows) and score > best_score:
                best_header = header
                best_score = score
    return best_header


def find_header(head: str, is_known_column: Callable[[str], bool]) -> Header:
    """Return the first row of `head` with at least two known column names, or else infer it from the row widths."""
    lines = head.split("\n")[:MAX_CANDIDATE_ROWS]
    for rows in itertools.zip_longest(*(_parse_candidate_rows(head, separator) for separator in SEPARATORS)):
        for row in filter(None, rows):
            if _has_known_columns(row, is_known_column):
                return _add_index_cell(row, lines)
    candidates = [_infer_header_from_width(head, separator) for separator in SEPARATORS]
    _, header = max(candidates, key=lambda candidate: (candidate[0], len(candidate[1].cells)))
    return _find_aligned_header(head, is_known_column) or _add_index_cell(header, lines)


def find_separator(head: str, column_count: int) -> str | None:
    """Return the separator that gives the most lines `column_count` fields, for a file with no header."""
    lines = head.split("\n")[:MAX_CANDIDATE_ROWS]
    scores = {
        separator: sum(len(row.cells) == column_count for row in _parse_candidate_rows(head, separator))
        for separator in SEPARATORS
    }
    if not any(scores.values()):
        scores[SPACES] = sum(len(aligned_text.split_line(line, (), column_count)) == column_count for line in lines)
    return max(scores, key=scores.__getitem__) if any(scores.values()) else None


def find_duplicate_indices(cells: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """Return the indices of each name that `cells` have more than once, ignoring case."""
    indices_by_name: dict[str, list[int]] = {}
    for index, cell in enumerate(cells):
        indices_by_name.setdefault(cell.strip().lower(), []).append(index)
    return tuple(tuple(indices) for name, indices in indices_by_name.items() if name and len(indices) > 1)


def deduplicate_column_names(cells: Sequence[str]) -> tuple[str, ...]:
    """Return a name for each of `cells`. Empty and repeated names, ignoring case, get their position as a suffix."""
    columns_by_lowercase: dict[str, str] = {}
    for position, cell in enumerate(cells, start=1):
        column = cell.strip() or f"column{position}"
        while column.lower() in columns_by_lowercase:
            column = f"{column}_{position}"
        columns_by_lowercase[column.lower()] = column
    return tuple(columns_by_lowercase.values())
