"""Connection, quoting and streaming helpers for the in-memory DuckDB database that reads input files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

DuckDBConnection = duckdb.DuckDBPyConnection

# DuckDB's memory use grows with its thread count. Above the limit, it spills to the scratch directory.
MEMORY_MB_PER_THREAD = 200
MAX_THREADS = 8
MAX_EXACT_INTEGER_BY_TYPE = {"DOUBLE": 2**53, "FLOAT": 2**24}
EXCEPTIONS_BY_MESSAGE_PREFIX = {
    "Invalid Input": duckdb.InvalidInputException,
    "Conversion": duckdb.ConversionException,
    "Out of Range": duckdb.OutOfRangeException,
    "Not implemented": duckdb.NotImplementedException,
    "IO": duckdb.IOException,
}


def _get_thread_count(database: DuckDBConnection) -> int:
    return fetch_scalar(database, "SELECT current_setting('threads')")


def _set_thread_count(database: DuckDBConnection, thread_count: int) -> None:
    memory_limit_mb = MEMORY_MB_PER_THREAD * max(thread_count, 2)
    database.execute(f"SET threads = {thread_count}; SET memory_limit = '{memory_limit_mb}MB'")


@contextmanager
def limit_threads(database: DuckDBConnection, max_thread_count: int) -> Iterator[None]:
    """Lower the thread count of `database`, and with it the memory limit, while the block runs."""
    thread_count = _get_thread_count(database)
    _set_thread_count(database, min(thread_count, max_thread_count))
    try:
        yield
    finally:
        _set_thread_count(database, thread_count)


def open_duckdb(scratch_directory: Path) -> DuckDBConnection:
    """Open an in-memory database with a memory limit, which spills to `scratch_directory`."""
    database = duckdb.connect(
        config={
            "temp_directory": str(scratch_directory / "spill"),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
    )
    _set_thread_count(database, min(MAX_THREADS, _get_thread_count(database)))
    database.execute(
        "SET calendar = 'gregorian'; SET enable_progress_bar = true; SET enable_progress_bar_print = false"
    )
    # A large buffer lets the scan continue while Python processes the previous batches.
    database.execute("SET streaming_buffer_size = '32MB'")
    return database


def fetch_scalar(database: DuckDBConnection, query: str) -> Any:
    """Return the first column of the first row of `query`."""
    return database.execute(query).fetchall()[0][0]


def quote_identifier(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def quote_literal(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def format_error(error: Exception) -> str:
    """Return the first line of `error`'s message, without DuckDB's "<type> Error: " prefix."""
    return str(error).splitlines()[0].split("Error: ", 1)[-1]


def stream_batches(database: DuckDBConnection, query: str, batch_size: int) -> Iterator[pa.RecordBatch]:
    """Execute `query` lazily, and yield record batches of at most `batch_size` rows.

    Arrow wraps DuckDB's errors in OSError. They are converted back, so that callers can catch them by type.
    """
    try:
        yield from database.sql(query).to_arrow_reader(batch_size)
    except OSError as error:
        prefix = str(error).partition(" Error: ")[0]
        raise EXCEPTIONS_BY_MESSAGE_PREFIX.get(prefix, duckdb.Error)(str(error)) from error
