"""The input of a load: files, a DataFrame, or a table or query in the store's database."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from tbstore.db.connection import Connection, fetch_scalar, set_store_formats
from tbstore.errors import LoadError
from tbstore.events.options import LoadOptions
from tbstore.events.readers.directories import expand_paths
from tbstore.events.readers.files import EventFile, Paths, build_event_file, open_files
from tbstore.events.scratch import generate_scratch_path

if TYPE_CHECKING:
    from tbstore.events.readers.frames import Frame

FRAME_NAME = "the DataFrame"
QUERY_NAME = "the query"
TABLE_PREFIX = "table "


def is_frame(events: object) -> TypeGuard[Frame]:
    """Return whether `events` is a pandas, Polars or Arrow frame, without importing those libraries."""
    is_series = getattr(events, "ndim", None) == 1  # A pandas Series is iterated as paths or records.
    return not is_series and (hasattr(events, "__arrow_c_stream__") or hasattr(events, "collect_schema"))


def get_file_identity(file_name: str) -> str | None:
    """Return what identifies an input across loads, or None if equal names do not mean the same file or table."""
    if file_name in (FRAME_NAME, QUERY_NAME) or file_name.startswith(("/dev/stdin", "/dev/fd/", "/proc/")):
        return None
    return file_name if file_name.startswith(TABLE_PREFIX) else os.path.abspath(file_name)  # noqa: PTH100


@dataclass(frozen=True)
class Input:
    """Exactly one of `events`, `table` and `query` must be set."""

    events: Paths | Frame | None = None
    table: str | None = None
    query: str | None = None

    def open_files(self, connection: Connection, scratch_directory: Path, options: LoadOptions) -> list[EventFile]:
        """Return the input as files. A table, query or DataFrame is first exported to `scratch_directory`."""
        inputs = {"files": self.events, "--table": self.table, "--query": self.query}
        input_names = [name for name, value in inputs.items() if value is not None]
        if len(input_names) != 1:
            raise LoadError(
                f"Give exactly one of files, --table and --query; got {' and '.join(input_names) or 'none'}."
            )
        if self.table is not None:
            relation = fetch_scalar(connection, "SELECT to_regclass(%s)::text", [self.table])
            if relation is None:
                raise LoadError(f"There is no table {self.table} in the store's database. Check its schema and name.")
            return [_export_query(connection, TABLE_PREFIX + relation, f"SELECT * FROM {relation}", scratch_directory)]
        if self.query is not None:
            return [_export_query(connection, QUERY_NAME, self.query, scratch_directory)]
        if is_frame(self.events):
            return [_export_frame(self.events, scratch_directory)]
        with ThreadPoolExecutor(4) as executor:
            paths = expand_paths(self.events)  # type: ignore[arg-type]
            open_path = partial(open_files, scratch_directory=scratch_directory, options=options)
            return list(chain(*executor.map(open_path, paths)))


def _export_query(connection: Connection, file_name: str, query: str, scratch_directory: Path) -> EventFile:
    """Export the result of `query` as CSV, which preserves the precision of every type.

    The row order is not deterministic, so the digest is the sum of the rows' hashes.
    """
    path = generate_scratch_path(scratch_directory)
    hash_sum = 0
    with connection.transaction(), path.open("wb") as file:
        connection.execute("SET TRANSACTION READ ONLY")
        set_store_formats(connection, local=True)
        with connection.cursor().copy(f"COPY ({query.strip().rstrip(';')}\n) TO STDOUT (FORMAT csv, HEADER)") as rows:
            for row in rows:
                file.write(row)
                hash_sum += int.from_bytes(hashlib.blake2b(row, digest_size=16).digest())
    return EventFile(file_name, path, f"{hash_sum:x}", "csv", path, has_valid_quoting=True)


def _export_frame(frame: Frame, scratch_directory: Path) -> EventFile:
    from tbstore.events.readers.frames import write_parquet

    path = generate_scratch_path(scratch_directory)
    column_names = write_parquet(frame, path)
    if not column_names:
        raise LoadError(f"The {type(frame).__name__} has no columns. It needs at least a user and a time column.")
    return build_event_file(FRAME_NAME, path, scratch_directory)
