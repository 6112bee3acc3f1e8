"""Opens input files: decompresses them, and detects their format from their content."""

import hashlib
import lzma
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from tbstore.errors import LoadError
from tbstore.events.options import LoadOptions
from tbstore.events.readers.archives import MAX_NESTING_DEPTH, ZIP_MAGIC, Extractor
from tbstore.events.readers.directories import find_files, select_data_files
from tbstore.events.readers.json_documents import convert_to_json_lines, is_json_document
from tbstore.events.readers.partitions import Partitions, parse_partitions
from tbstore.events.readers.text import convert_to_utf8, detect_encoding
from tbstore.events.readers.workbooks import convert_sheets_to_csv, is_workbook
from tbstore.events.scratch import generate_scratch_path

Format = Literal["csv", "jsonl", "parquet"]
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

HEAD_BYTES = 1 << 16
# The names of the shards of Spark, Hive, BigQuery, Redshift and Snowflake. A task with no rows writes an empty one.
SHARD_NAME_PATTERN = re.compile(r"part-.*|\d{6}_\d+.*|.*(?<!\d)0{6}\d{6}(\..*)?|.*\d{4}_part_\d+.*|data(_\d+){3}.*")
UNSUPPORTED_FORMAT_PATTERNS = {
    "an Avro file": rb"Obj\x01",
    "an ORC file": rb"ORC[^\n]{0,8}[\0-\x08]|ORC\n[\0-\x1f]",
    "a pg_dump archive": rb"PGDMP",
    "an SQL dump": rb"(--\s+)+(PostgreSQL database|MySQL|MariaDB) dump",
}


@dataclass(eq=False)
class EventFile:
    name: str  # The path as the user specified it, for messages and the ledger.
    content: Path  # The decompressed file, otherwise unmodified.
    content_digest: str
    format: Format
    path: Path  # The file that DuckDB scans: `content`, or a transcoded or normalized copy with equal line numbers.
    is_normalized: bool = False
    line_label: str = "line"  # What a line of `path` is in the original file.
    has_valid_quoting: bool = False  # Whether tbstore wrote it as CSV, from a sheet or a query.
    digest_suffix: str = ""  # The partitions that distinguish it from a file with equal content.

    @property
    def digest(self) -> str:
        """The file's identity in the ledger."""
        return self.content_digest + self.digest_suffix

    @cached_property
    def partitions(self) -> Partitions:
        return parse_partitions(self.name)

    def format_location(self, line_number: int) -> str:
        return f"{self.name}, {self.line_label} {line_number}"


def read_head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(HEAD_BYTES)


def compute_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _extract_files(file_name: str, path: Path, scratch_directory: Path, options: LoadOptions) -> Iterator[EventFile]:
    """Recursively decompress `path`, and yield each file or worksheet in it that is not an empty shard.

    Decompressed files can be scanned repeatedly and in parallel, and their digest is independent of the compression.
    """
    extractor = Extractor(scratch_directory, path.stat().st_size)

    def extract_file(name: str, content: Path, depth: int) -> Iterator[EventFile]:
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(f"it is compressed more than {MAX_NESTING_DEPTH} times")
        head = read_head(content)
        if is_workbook(content, head):
            if head.startswith(ZIP_MAGIC):
                extractor.count_members(content)
            for sheet_name, csv_path in convert_sheets_to_csv(name, content, scratch_directory, options.sheet):
                file = build_event_file(sheet_name, csv_path, scratch_directory)  # UTF-8, whatever --encoding says.
                yield replace(file, has_valid_quoting=True)
        elif head.startswith(ZIP_MAGIC):
            directory = extractor.extract_zip(content)
            for member in select_data_files(find_files(directory)):
                yield from extract_file(f"{name}/{member.relative_to(directory)}", member, depth + 1)
        elif decompressed_path := extractor.decompress_file(content, head):
            yield from extract_file(name, decompressed_path, depth + 1)
        elif not _is_empty_shard(name, head):
            yield build_event_file(name, content.absolute(), scratch_directory, options.encoding)

    return extract_file(file_name, path, 0)


def _is_empty_shard(file_name: str, head: bytes) -> bool:
    """Return whether the file is complete and has no rows. Other empty files may be failed exports."""
    if len(head) == HEAD_BYTES:
        return False
    content = b"".join(head.split())
    return content == b"[]" or (not content and bool(SHARD_NAME_PATTERN.fullmatch(Path(file_name).name)))


def build_event_file(file_name: str, content: Path, scratch_directory: Path, encoding: str | None = None) -> EventFile:
    """Detect the format of the decompressed file `content`, and transcode it to UTF-8 if necessary."""
    path = content
    head = read_head(content)
    if head.startswith(b"PAR1"):
        return EventFile(file_name, content, compute_digest(content), "parquet", path)
    for description, pattern in UNSUPPORTED_FORMAT_PATTERNS.items():
        if re.match(pattern, head):
            raise LoadError(f"{file_name} is {description}. Export the table as Parquet, CSV or JSON.")
    source_encoding = encoding or detect_encoding(file_name, content)
    if encoding or source_encoding not in ("ascii", "utf-8"):
        path = convert_to_utf8(file_name, content, scratch_directory, source_encoding)
        head = read_head(path)
    head = head.lstrip()
    if not head:
        raise LoadError(f"{file_name} is empty. Check that its export finished.")
    if is_json_document(head):
        path = convert_to_json_lines(file_name, path, scratch_directory)
        return EventFile(file_name, content, compute_digest(content), "jsonl", path, line_label="record")
    return EventFile(file_name, content, compute_digest(content), "jsonl" if head.startswith(b"{") else "csv", path)


def open_files(path: Path, scratch_directory: Path, options: LoadOptions) -> list[EventFile]:
    """Return an EventFile for `path`, or one for each of its archive members or selected worksheets."""
    file_name = os.fsencode(path).decode(errors="replace")
    try:
        if not path.is_file():  # A pipe can be read only once.
            copy_path = generate_scratch_path(scratch_directory)
            with path.open("rb") as stream, copy_path.open("wb") as output:
                shutil.copyfileobj(stream, output, 1 << 20)
            path = copy_path
        return list(_extract_files(file_name, path, scratch_directory, options))
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise LoadError(f"{file_name} cannot be read: {error}.") from error
