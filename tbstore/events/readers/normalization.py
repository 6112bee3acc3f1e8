"""The slower, error-tolerant parser that rewrites text files which DuckDB cannot scan directly."""

import csv
import json
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from tbstore.errors import LoadError
from tbstore.events.bad_rows import BadRows
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.header import SPACES
from tbstore.events.readers.layouts import Layout
from tbstore.events.readers.quoting import has_merged_rows, parse_nonstandard_line
from tbstore.events.readers.report_rows import is_decoration, is_total_row
from tbstore.events.readers.text import (
    MAX_JSON_RECORD_BYTES,
    MAX_LINE_BYTES,
    convert_to_utf8,
    has_irregular_line,
    read_last_lines,
)
from tbstore.events.scratch import generate_scratch_path
from tbstore.utils.progress import format_count

EDGE_LINE_COUNT = 5  # Totals and decorations are looked for this close to the header and to the end.

# The row's first line number, its text, and an error message if it is malformed.
ParsedRow = tuple[int, str, str | None]
SplitRow = tuple[int, str, list[str], str | None]  # Likewise, with the row's first line and its fields.


def _read_lines(file: EventFile, stream: IO[str]) -> Iterator[str]:
    max_bytes = MAX_JSON_RECORD_BYTES if file.format == "jsonl" else MAX_LINE_BYTES
    for line_number, line in enumerate(iter(lambda: stream.readline(max_bytes + 1), ""), start=1):
        # A character has at most 4 bytes in UTF-8, so shorter lines need not be encoded.
        if len(line) > max_bytes // 4 and len(line.encode()) > max_bytes:
            raise LoadError(f"{file.format_location(line_number)}: the line is over {max_bytes:,} bytes long.")
        yield line.removeprefix("\ufeff")  # Each of several concatenated files can have a byte order mark.


def _parse_json_rows(lines: Iterator[str]) -> Iterator[ParsedRow]:
    for line_number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                yield line_number, line, None if isinstance(json.loads(line), dict) else "not a JSON object"
            except (json.JSONDecodeError, RecursionError) as error:
                yield line_number, line, f"not one whole JSON object ({getattr(error, 'msg', 'nested too deeply')})"


class _PassthroughWriter:
    """A file-like object that makes `csv.writer(...).writerow` return the formatted row."""

    def write(self, line: str) -> str:
        return line


def _split_csv_rows(lines: Iterator[str], layout: Layout) -> Iterator[SplitRow]:
    consumed_lines: list[str] = []  # The lines of the current row.
    pushback_lines: deque[str] = deque()

    def read_line() -> str | None:
        line = pushback_lines.popleft() if pushback_lines else next(lines, None)
        if line:
            consumed_lines.append(line)
        return line

    def create_reader() -> Iterator[list[str]]:
        return csv.reader(iter(read_line, None), delimiter=layout.separator, skipinitialspace=True, strict=True)

    reader = create_reader()
    column_count = len(layout.file_columns)
    line_number = layout.header_line_count + 1
    while True:
        try:
            fields = next(reader, None)
            if fields is None:
                return
            may_be_merged = len(consumed_lines) > 1 and not layout.has_valid_quoting
            if may_be_merged and has_merged_rows(consumed_lines, layout.separator, column_count):
                raise csv.Error(
                    f"a stray quote merges it with the rows up to line {line_number + len(consumed_lines) - 1}. "
                    "If those are the text of one field, export the table as Parquet or JSON"
                )
            error_message = _check_field_count(fields, layout)
        except csv.Error as error:
            fields = []
            error_message = str(error)
        if error_message:
            # An unmatched quote consumes the following lines, which may be valid rows, so parse those again.
            pushback_lines.extendleft(reversed(consumed_lines[1:]))
            del consumed_lines[1:]
            reader = create_reader()
            if other_fields := parse_nonstandard_line(consumed_lines[0], layout.separator, column_count):
                fields = other_fields
                error_message = None
        yield line_number, consumed_lines[0] if consumed_lines else "", fields, error_message
        line_number += len(consumed_lines)
        consumed_lines.clear()


def _split_aligned_rows(lines: Iterator[str], layout: Layout) -> Iterator[SplitRow]:
    for line_number, line in enumerate(lines, start=layout.header_line_count + 1):
        fields = layout.split_line(line)
        yield line_number, line, fields, _check_field_count(fields, layout)


def _check_field_count(fields: list[str], layout: Layout) -> str | None:
    """Return an error message if `fields` do not fit `layout`. A blank row fits."""
    column_count = len(layout.file_columns)
    is_mismatch = len(fields) < layout.named_column_count or "".join(fields[column_count:]).strip()
    if is_mismatch and "".join(fields).strip():
        hint = ". If a column such as the row names has no name, add one" if len(fields) == column_count + 1 else ""
        return f"it has {len(fields)} fields, and the header has {column_count}{hint}"
    return None


def _parse_csv_rows(
    lines: Iterator[str], layout: Layout, title_lines: set[str], total_line_numbers: list[int]
) -> Iterator[ParsedRow]:
    """Reformat each data row with exactly the columns of `layout`, and append totals to `total_line_numbers`."""
    format_row = csv.writer(_PassthroughWriter(), delimiter=layout.scan_separator, lineterminator="\n").writerow
    column_count = len(layout.file_columns)
    header_cells = set(layout.header_cells)
    reordered_indices: list[int] = []
    split_rows = _split_aligned_rows if layout.separator == SPACES else _split_csv_rows
    for line_number, line, fields, error_message in split_rows(lines, layout):
        padded_fields = (fields + [""] * column_count)[:column_count]
        if line in title_lines or is_decoration(fields):
            continue
        if is_total_row(fields, layout.time_indices, column_count):
            total_line_numbers.append(line_number)
        elif error_message:
            yield line_number, line, f"not a well-formed CSV row: {error_message}"
        elif padded_fields[0].strip().lower() in header_cells and header_cells == {
            field.strip().lower() for field in padded_fields
        }:  # The header of another file, which may order its columns differently.
            names = [field.strip().lower() for field in padded_fields]
            reordered_indices = [] if tuple(names) == layout.header_cells else [*map(names.index, layout.header_cells)]
        elif "".join(fields).strip():
            yield line_number, format_row([padded_fields[i] for i in reordered_indices] or padded_fields), None


def needs_normalization(file: EventFile, layout: Layout) -> bool:
    """Return whether a scan of the CSV `file` would succeed, or fail slowly, on lines that are not data rows."""
    if layout.header_line_count > 1 or layout.separator == SPACES:  # A scan skips only one line.
        return True
    with file.path.open(encoding="utf-8", errors="replace") as stream:
        first_lines = list(islice(iter(lambda: stream.readline(MAX_LINE_BYTES), ""), EDGE_LINE_COUNT))
    column_count = len(layout.file_columns)
    edge_rows = [layout.split_line(line) for line in first_lines + read_last_lines(file.path, EDGE_LINE_COUNT)]
    if any(is_decoration(fields) or is_total_row(fields, layout.time_indices, column_count) for fields in edge_rows):
        return True
    has_header = tuple(field.strip().lower() for field in edge_rows[0]) == layout.header_cells
    # --columns repeats the header that the first shard has, or the header has no cell for the index.
    if has_header != bool(layout.header_line_count):
        return True
    return has_irregular_line(file.path, edge_rows[0] if has_header else [])


def normalize_text_file(file: EventFile, layout: Layout, scratch_directory: Path, bad_rows: BadRows) -> list[str]:
    """Set `file.path` to a copy with only the data rows, pass malformed ones to `bad_rows`, and return notes.

    Removed rows become empty lines, so that error messages report the line numbers of the original file.
    """
    if file.is_normalized or file.format == "parquet":
        return []
    is_transcoded = file.path != file.content
    source_path = file.path if is_transcoded else convert_to_utf8(file.name, file.path, scratch_directory, "utf-8")
    file.path = generate_scratch_path(scratch_directory)
    file.is_normalized = True
    total_line_numbers: list[int] = []
    with source_path.open(encoding="utf-8") as stream, file.path.open("w", encoding="utf-8", newline="") as output:
        lines = _read_lines(file, stream)
        next_line_number = 1
        title_lines = set(list(islice(lines, layout.header_line_count))[:-1])
        if layout.header_line_count:  # Write a placeholder header: the scan takes the column names from `layout`.
            output.write(layout.scan_separator.join("c" * len(layout.file_columns)) + "\n")
            next_line_number = 2
        if file.format == "jsonl":
            rows = _parse_json_rows(lines)
        else:
            rows = _parse_csv_rows(lines, layout, title_lines, total_line_numbers)
        for line_number, row, error_message in rows:
            if error_message:
                bad_rows.reject_row(file.format_location(line_number), error_message, row.rstrip("\n"))
            else:
                output.write("\n" * (line_number - next_line_number) + row)
                next_line_number = line_number + row.count("\n")
    if not total_line_numbers:
        return []
    row_count = format_count(len(total_line_numbers), "total row")
    return [f"Ignored {row_count} with no time, the last at {file.format_location(total_line_numbers[-1])}."]


def count_rows(file: EventFile, layout: Layout) -> int:
    """Return the number of non-empty CSV rows in `file`, including the header. Raise csv.Error on invalid quoting."""
    separator = layout.scan_separator
    row_count = 0
    line_number = 0
    with file.path.open(encoding="utf-8", errors="replace") as stream:
        reader = csv.reader(_read_lines(file, stream), delimiter=separator, skipinitialspace=True, strict=True)
        for fields in reader:
            is_suspect = reader.line_num > line_number + 1 and not (file.is_normalized or file.has_valid_quoting)
            if is_suspect and has_merged_rows(separator.join(fields).split("\n"), separator, len(layout.file_columns)):
                raise csv.Error("a stray quote merges rows")
            row_count += bool(fields)
            line_number = reader.line_num
    return row_count


def iterate_row_locations(file: EventFile, layout: Layout) -> Iterator[str]:
    """Yield the location in the original file, such as "events.csv, line 7", of each row that DuckDB scans."""
    if file.format == "parquet":
        yield from (f"{file.name}, row {row_number}" for row_number in range(1, 2**63))
    with file.path.open(encoding="utf-8", errors="replace") as stream:
        if file.format == "jsonl":
            for line_number, line in enumerate(stream, start=1):
                if line.strip():
                    yield file.format_location(line_number)
            return
        reader = csv.reader(stream, delimiter=layout.scan_separator, skipinitialspace=True)
        line_number = 1
        for fields in reader:
            if fields and (line_number > 1 or not layout.header_line_count):
                yield file.format_location(line_number)
            line_number = reader.line_num + 1
