"""Splits lines whose fields are separated by spaces, as in fixed-width reports and printed tables."""

import re
from collections.abc import Sequence

Span = tuple[int, int]

_DATE_AND_TIME = r"\d[-\d/.]{5,9} \d\d?:\d\d\S*(?: (?:[AP]M|UTC|GMT|[-+]\d\d:?\d\d)(?!\S))?"
WORD_PATTERN = re.compile(rf'"[^"]*"(?!\S)|{_DATE_AND_TIME}|\S+')
PHRASE_PATTERN = re.compile(r"\S+(?: \S+)*")  # Ends at two spaces.


def find_spans(pattern: re.Pattern[str], line: str) -> list[Span]:
    return [match.span() for match in pattern.finditer(line)]


def extract_fields(line: str, spans: Sequence[Span]) -> list[str]:
    fields = (line[start:end] for start, end in spans)
    return [field[1:-1] if len(field) > 1 and field[0] == field[-1] == '"' else field for field in fields]


def _align_words(words: Sequence[Span], header_spans: Sequence[Span]) -> list[Span] | None:
    """Return the span of the cell under each header name, or None unless each is flush with an edge of its name."""
    cells: dict[int, Span] = {}
    pending_start = None  # Of the words before a right-aligned name.
    previous_end = -2
    index = 0
    for start, end in words:
        indices = [i for i, (left, right) in enumerate(header_spans) if start < right and end > left]
        if len(indices) > 1:
            return None
        if indices:
            [index] = indices
            first_start = start if pending_start is None else pending_start
            cells[index] = (cells[index][0] if index in cells else first_start, end)
            pending_start = None
        elif pending_start is None and start == previous_end + 1 and cells[index][0] == header_spans[index][0]:
            cells[index] = (cells[index][0], end)
        elif pending_start is None:
            pending_start = start
        previous_end = end
    is_flush = all(start == header_spans[i][0] or end == header_spans[i][1] for i, (start, end) in cells.items())
    if pending_start is not None or not is_flush:
        return None
    return [cells.get(index, (0, 0)) for index in range(len(header_spans))]


def split_line(line: str, header_spans: Sequence[Span], column_count: int) -> list[str]:
    """Return the fields of `line`. If their number is not `column_count`, the line is malformed.

    Only positions can identify empty cells and values with spaces, so they take precedence in a padded line.
    """
    words = find_spans(WORD_PATTERN, line)
    if header_spans and ("  " in line or len(words) > column_count):
        # An unnamed index column, as pandas and R print, must not become a part of the first field.
        has_index = re.match(r"\d+ ", line[: header_spans[0][0] + 1])
        if has_index and (cells := _align_words(words[1:], header_spans)) and cells[0] != (0, 0):
            return extract_fields(line, [words[0], *cells])
        cells = _align_words(words, header_spans)
        if cells and ("  " in line or (0, 0) not in cells):
            return extract_fields(line, cells)
    phrases = find_spans(PHRASE_PATTERN, line)
    return extract_fields(line, phrases if len(phrases) == column_count else words)
