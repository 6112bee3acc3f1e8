"""Converts spreadsheet workbooks to one CSV file per sheet."""

import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

from tbstore.errors import LoadError
from tbstore.events.readers import sheet_export
from tbstore.events.readers.archives import ZIP_MAGIC
from tbstore.events.readers.sheet_export import ALL_SHEETS, DISTANT_CELL_HINT
from tbstore.events.scratch import generate_scratch_path

ERROR_CELL_PREFIX = sheet_export.ERROR_CELL_PREFIX  # The child process cannot import it from here.
BASE_MEMORY_BYTES = 500_000_000
MEMORY_BYTES_PER_INPUT_BYTE = 30  # A cell takes at least 6 bytes in a workbook, and up to about 150 in memory.


def is_workbook(path: Path, head: bytes) -> bool:
    if not head.startswith(ZIP_MAGIC):
        return head.startswith(b"\xd0\xcf\x11\xe0")  # The legacy .xls format.
    with zipfile.ZipFile(path) as archive:
        return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def _compute_memory_limit(path: Path) -> int:
    byte_count = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            byte_count = max(byte_count, sum(member.file_size for member in archive.infolist()))
    return BASE_MEMORY_BYTES + MEMORY_BYTES_PER_INPUT_BYTE * byte_count


def _export_sheets(file_name: str, path: Path, output_directory: Path, sheet_name: str) -> dict[str, str | None]:
    """Run `sheet_export.export_sheets` in a child process, by its path, so that it imports nothing of tbstore."""
    max_memory_bytes = _compute_memory_limit(path)
    arguments = [path, output_directory, sheet_name, max_memory_bytes]
    command = [sys.executable, "-P", sheet_export.__file__, *map(str, arguments)]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if process.returncode == 0:
        return json.loads(process.stdout)
    cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    is_killed = process.returncode in (-signal.SIGABRT, -signal.SIGKILL)
    if is_killed or cause.startswith(("MemoryError", "Cell limit exceeded")):
        cause = f"a sheet spans more cells than fit in memory (at most {max_memory_bytes // 10**6:,} MB). "
        cause += DISTANT_CELL_HINT
    raise LoadError(f"{file_name} cannot be read as a workbook: {cause}.")


def convert_sheets_to_csv(
    file_name: str, path: Path, scratch_directory: Path, sheet_name: str | None
) -> list[tuple[str, Path]]:
    """Return a display name and a CSV path for each selected sheet.

    `sheet_name` is a sheet's name, ALL_SHEETS, or None if the workbook has exactly one sheet with data.
    """
    output_directory = generate_scratch_path(scratch_directory)
    output_directory.mkdir()
    paths_by_title = _export_sheets(file_name, path, output_directory, sheet_name or "")
    sheets = [(f"{file_name}, sheet {title}", Path(path)) for title, path in paths_by_title.items() if path]
    if not sheets or len(sheets) < len(paths_by_title):
        raise LoadError(
            f"{file_name}: name a sheet with --sheet, or say --sheet '{ALL_SHEETS}' for all. "
            f"The sheets with data are: {', '.join(paths_by_title) or 'none'}"
        )
    return sheets
