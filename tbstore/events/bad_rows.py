"""Handles invalid rows: they abort the load or, with --bad-rows, are written to a CSV file."""

import csv
import shutil
from pathlib import Path

from tbstore.errors import LoadError
from tbstore.events.scratch import generate_scratch_path
from tbstore.utils.spreadsheet import escape_csv_formula

CSV_HEADER = "place,problem,row\n"
DEFAULT_HINT = "\nCorrect it, or set bad rows aside with --bad-rows FILE."


class BadRows:
    """Collects invalid rows for `output_path`. If that is None, the first one raises a LoadError ending in `hint`."""

    def __init__(self, scratch_directory: Path, output_path: Path | None = None, hint: str = DEFAULT_HINT) -> None:
        self.output_path = output_path
        self.count = 0
        self.first_error = ""
        self._hint = hint
        self._buffer_path = generate_scratch_path(scratch_directory)
        if output_path and (output_path.is_dir() or not output_path.parent.is_dir()):
            raise LoadError(f"Bad rows cannot be written to {output_path}. Name a file in a directory that exists.")
        if output_path and output_path.exists() and output_path.stat().st_size:
            with output_path.open(encoding="utf-8", errors="replace") as stream:
                if stream.readline(len(CSV_HEADER)) != CSV_HEADER:
                    raise LoadError(
                        f"{output_path} holds something other than bad rows. Name a new file for --bad-rows."
                    )

    def reject_row(self, location: str, error_message: str, row: str) -> None:
        """Buffer `row` until `save_rows`, or raise LoadError if there is no `output_path`."""
        separator = ", " if error_message.startswith("column") else ": "
        self.first_error = self.first_error or f"{location}{separator}{error_message}."
        if self.output_path is None:
            raise LoadError(self.first_error + self._hint)
        self.count += 1
        with self._buffer_path.open("a", encoding="utf-8", newline="") as buffer:
            csv.writer(buffer, lineterminator="\n").writerow(map(escape_csv_formula, (location, error_message, row)))

    def save_rows(self) -> None:
        """Append the buffered rows to `output_path`, preserving the rows that earlier loads wrote there."""
        if self.output_path and self.count:
            with self.output_path.open("ab") as output, self._buffer_path.open("rb") as buffer:
                output.write(b"" if output.tell() else CSV_HEADER.encode())
                shutil.copyfileobj(buffer, output)
