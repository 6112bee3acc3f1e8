"""Consistent bulk reads as Arrow tables, which is several times faster than fetching Python rows."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from psycopg import sql

from tbstore.db.server_state import DISTRIBUTION_CHECKS, TIMEOUTS
from tbstore.db.sql_files import format_function_call
from tbstore.errors import QueryError, TbstoreError

if TYPE_CHECKING:  # The driver imports pandas and Polars, which a load does not need.
    from adbc_driver_postgresql import dbapi

# Reading the server's list of types takes ten times as long as connecting.
DRIVER_OPTIONS = {"adbc.postgresql.type_resolver_mode": "builtin"}
SESSION_SETTINGS = [
    "SET LOCAL client_encoding = 'UTF8'",
    "SET LOCAL datestyle = ISO",
    "SET LOCAL timezone = 'UTC'",
    "SET LOCAL jit = off",  # Compiling the feature expressions takes longer than it saves.
    f"SELECT set_config(name, '0', true) FROM ({TIMEOUTS}) AS timeouts",
]
MAX_PREFETCHED_QUERIES = 3
CONNECT_WAIT_SECONDS = 0.02
# A dropped table is missing from older snapshots too, though their catalogue still lists it.
DROPPED_PARTITIONS = """
SELECT 1 FROM pg_inherits WHERE inhparent = 'tb_private.counts'::regclass AND pg_relation_size(inhrelid) IS NULL
"""

# Starts a query on the second connection, or returns None if that is not open.
_SubmitQuery = Callable[[str], Future[pa.Table] | None]


def format_sql_literals(template: str, **values: Any) -> str:
    """Replace each {name} in `template` with a quoted literal. ADBC streams only a query that has no parameters."""
    return sql.SQL(template).format(**values).as_string()


def format_array_literal(integers: np.ndarray, type_name: str) -> str:
    """Return a literal for `integers`, of shape (n,). It is many times faster than `format_sql_literals`."""
    elements = str(integers.tolist())[1:-1]
    return f"'{{{elements}}}'::{type_name}[]"


class Snapshot:
    """A read-only transaction in which all queries see the same data."""

    def __init__(self, cursor: "dbapi.Cursor", url: str, *, is_imported: bool) -> None:
        self._cursor = cursor
        self._url = url
        self._is_imported = is_imported
        self._cursor_lock = Lock()
        self._open_iterators = ExitStack()
        self.is_distributed = all(cursor.execute(check).fetchall()[0][0] for check in DISTRIBUTION_CHECKS)

    @property
    def url(self) -> str:
        return self._url

    def close(self) -> None:
        """Wait for running queries first: closing a connection during one crashes the process."""
        try:
            self._open_iterators.close()
        finally:
            with self._cursor_lock:
                self._cursor.close()

    def format_call(self, function_name: str, *arguments: str) -> str:
        """Return a FROM item for one of tbstore's table functions, in a form whose filters reach the shards."""
        return format_function_call(function_name, *arguments, is_distributed=self.is_distributed)

    def fetch_table(self, query: str) -> pa.Table:
        with self._cursor_lock:
            self._cursor.execute(query)
            return self._cursor.fetch_arrow_table()

    def export_snapshot(self) -> "ExportedSnapshot":
        return ExportedSnapshot(self._url, self.fetch_table("SELECT pg_export_snapshot()")[0][0].as_py())

    def iter_tables(self, queries: Sequence[str]) -> Iterator[pa.Table]:
        """Yield each query's result, in order. The server runs the next queries while the caller uses one."""
        return self._open_iterators.enter_context(closing(self._prefetch_tables(queries)))

    def _prefetch_tables(self, queries: Sequence[str]) -> Generator[pa.Table]:
        # The tasks that import a snapshot already run in parallel.
        needs_second_connection = len(queries) > 2 and not self._is_imported
        second_connection = self._open_second_connection() if needs_second_connection else nullcontext(lambda _: None)
        pending: deque[Future[pa.Table]] = deque()
        with ThreadPoolExecutor(1) as executor, second_connection as submit_to_second:
            for index, query in enumerate(queries):
                future = submit_to_second(query) if index % 2 else None
                pending.append(future or executor.submit(self.fetch_table, query))
                if len(pending) > MAX_PREFETCHED_QUERIES:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    @contextmanager
    def _open_second_connection(self) -> Iterator[_SubmitQuery]:
        """Never block on it: a pooler may have no free connection, and a writer may be queued behind the first."""
        from adbc_driver_postgresql import dbapi

        snapshot_name = self.export_snapshot().name
        executor = ThreadPoolExecutor(1)
        cleanup = ExitStack()

        def import_snapshot() -> Snapshot:
            snapshot = cleanup.enter_context(open_snapshot(self._url, snapshot_name))
            snapshot.fetch_table("SELECT set_config('lock_timeout', '200ms', true)")
            return snapshot

        def fetch_with_fallback(imported: Future[Snapshot], query: str) -> pa.Table:
            with suppress(QueryError, dbapi.Error, OSError):
                return imported.result().fetch_table(query)
            return self.fetch_table(query)

        imported = None
        try:
            imported = executor.submit(import_snapshot)
            wait([imported], timeout=CONNECT_WAIT_SECONDS)
            yield lambda query: executor.submit(fetch_with_fallback, imported, query) if imported.done() else None
        finally:
            executor.submit(cleanup.close)
            executor.shutdown(wait=imported is not None and imported.done())


class ExportedSnapshot(NamedTuple):
    """A picklable reference to a snapshot, valid while that is open."""

    url: str
    name: str

    @contextmanager
    def open_snapshot(self) -> Iterator[Snapshot]:
        """Close it before waiting for tasks: they could be queued behind a writer that waits for its locks."""
        with open_snapshot(self.url, self.name) as snapshot:
            yield snapshot
            if snapshot.fetch_table(DROPPED_PARTITIONS).num_rows:
                raise TbstoreError("The store was pruned while it was being read. Run the command again.")


@contextmanager
def open_snapshot(url: str, exported_name: str | None = None) -> Iterator[Snapshot]:
    """Open a new snapshot, or import the one that another transaction exported as `exported_name`."""
    from adbc_driver_postgresql import dbapi

    try:
        with dbapi.connect(url, DRIVER_OPTIONS) as connection, connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            if exported_name:
                cursor.execute(format_sql_literals("SET TRANSACTION SNAPSHOT {name}", name=exported_name))
            for statement in SESSION_SETTINGS:
                cursor.execute(statement)
            with closing(Snapshot(cursor, url, is_imported=exported_name is not None)) as snapshot:
                yield snapshot
    except dbapi.Error as error:
        raise QueryError(str(error).split("Query was:")[0].strip()) from error
