"""Locates a store's server, and opens connections and transactions on it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NewType

import psycopg
from psycopg import sql
from psycopg.abc import Params
from psycopg.pq import TransactionStatus

from tbstore.db.embedded.server import EmbeddedServer
from tbstore.db.server_state import TIMEOUTS
from tbstore.errors import ServerError
from tbstore.utils.progress import log

if TYPE_CHECKING:
    from tbstore.db.snapshot import Snapshot

DEFAULT_DIRECTORY = ".tbstore"
MIN_SERVER_VERSION = 15
CONNECTION_OPTIONS: dict[str, Any] = {"autocommit": True, "client_encoding": "UTF8", "application_name": "tbstore"}
HAS_UNCOMMITTED_COUNTS = """
SELECT EXISTS (
    SELECT FROM pg_locks
    WHERE pid = pg_backend_pid() AND relation = 'tb_private.counts'::regclass AND mode = 'RowExclusiveLock'
)
"""

Location = str | os.PathLike[str] | None


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A connection in autocommit mode, for work that spans several transactions or needs none."""

    url: str
    _transaction_setup: sql.Composed | None = None

    def apply_settings(self, settings: Mapping[str, str]) -> None:
        """Apply `settings` to all later statements.

        Behind a pooler, a session's settings would not follow this client, and would leak to others. So there they
        are set in each transaction, and `execute` begins one.
        """
        is_pooled = self.is_pooled()
        template = sql.SQL("SET LOCAL {} = {}" if is_pooled else "SET {} = {}")
        statements = sql.SQL("; ").join(
            template.format(sql.Identifier(name), value) for name, value in settings.items()
        )
        if is_pooled:
            self._transaction_setup = statements
        else:
            self.execute(statements)

    def is_pooled(self) -> bool:
        """A pooler such as PgBouncer reports a process id of its own."""
        return self.info.backend_pid != fetch_scalar(self, "SELECT pg_backend_pid()")

    @property
    def needs_transaction(self) -> bool:
        """Whether a statement has to begin a transaction to get the settings of `apply_settings`."""
        return self._transaction_setup is not None and self.info.transaction_status == TransactionStatus.IDLE

    @contextmanager
    def transaction(self, savepoint_name: str | None = None, force_rollback: bool = False) -> Iterator[Any]:
        setup = self._transaction_setup if self.needs_transaction else None
        with super().transaction(savepoint_name, force_rollback) as transaction:
            if setup is not None:
                super().execute(setup)
            yield transaction

    def execute(
        self, query: Any, params: Params | None = None, *, prepare: bool | None = None, binary: bool = False
    ) -> psycopg.Cursor[tuple[Any, ...]]:
        execute_query = partial(super().execute, query, params, prepare=prepare, binary=binary)
        if self.needs_transaction:
            with self.transaction():
                try:
                    return execute_query()
                except (psycopg.errors.ActiveSqlTransaction, psycopg.errors.InvalidTransactionTermination):
                    if self.info.transaction_status != TransactionStatus.INERROR:  # It has committed something.
                        raise
                    raise psycopg.Rollback from None  # VACUUM, for example, cannot run in a transaction.
        return execute_query()

    def open_snapshot(self) -> AbstractContextManager[Snapshot]:
        """Open a snapshot, on a separate connection, that has all the counts that this connection sees."""
        from tbstore.db.snapshot import open_snapshot

        if self.info.transaction_status == TransactionStatus.INTRANS and fetch_scalar(self, HAS_UNCOMMITTED_COUNTS):
            raise RuntimeError("A snapshot cannot see the counts that this transaction has written. Commit first.")
        return open_snapshot(self.url)


# A function that takes one needs its caller to commit or roll back all its statements together.
Transaction = NewType("Transaction", Connection)


def parse_location(db: Location) -> str | EmbeddedServer:
    """Return the URL, or the embedded server, that `db` or TBSTORE_DB names."""
    name = os.fspath(db or os.environ.get("TBSTORE_DB") or DEFAULT_DIRECTORY)
    if scheme := re.match(r"postgres(ql)?(\+\w+)?://", name, re.IGNORECASE):
        return "postgresql://" + name[scheme.end() :]
    if "://" in name or re.match(r"\s*(host|hostaddr|port|dbname|user|password|service|sslmode)\s*=", name):
        raise ServerError("The store must be a postgresql:// URL or a directory. Check --db and TBSTORE_DB.")
    return EmbeddedServer(Path(name))


def get_embedded_server(db: Location) -> EmbeddedServer:
    server = parse_location(db)
    if isinstance(server, str):
        raise ServerError("This store is on an external server, which tbstore does not start, stop or configure.")
    return server


def redact_password(url: str) -> str:
    url = re.sub(r"^(postgresql://[^:/?]*):[^/]*@", r"\1@", url)
    return re.sub(r"(?<=[?&])(ssl)?password=[^&]*&?", "", url).rstrip("?&")


def resolve_url(db: Location) -> str:
    """Return the URL of a running server. An embedded server that has stopped is started."""
    server = parse_location(db)
    return server if isinstance(server, str) else server.start()


def connect_to_url(url: str, *, autocommit: bool = True) -> Connection:
    try:
        # Prepared statements would hide a query's day and parameters from the planner.
        connection = Connection.connect(url, prepare_threshold=None, **CONNECTION_OPTIONS)
    except psycopg.ProgrammingError:  # Its message may quote the password.
        raise ServerError(
            "The database URL cannot be read. Its form is postgresql://user:password@host:port/database, "
            "with special characters percent-encoded."
        ) from None
    except psycopg.OperationalError as error:
        raise ServerError(f"Cannot connect to Postgres: {error}\nCheck --db and TBSTORE_DB.") from None
    if connection.info.server_version < MIN_SERVER_VERSION * 10_000:
        version = connection.info.parameter_status("server_version")
        connection.close()
        raise ServerError(f"This server has Postgres {version}. tbstore needs {MIN_SERVER_VERSION} or later.")
    connection.url = url
    # The driver reads times in no other style. PgBouncer keeps this setting for each client.
    connection.execute("SET datestyle = ISO")
    connection.autocommit = autocommit
    # A writer that waited for the write lock must see what the previous one committed.
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    connection.add_notice_handler(_log_warning)
    return connection


def _log_warning(notice: psycopg.errors.Diagnostic) -> None:
    # A vacuum that skips a table which autovacuum holds has lost nothing.
    if notice.severity_nonlocalized == "WARNING" and notice.sqlstate != psycopg.errors.LockNotAvailable.sqlstate:
        log.warning("%s", notice.message_primary)


@contextmanager
def begin_transaction(connection: Connection) -> Iterator[Transaction]:
    """Begin a transaction, or a savepoint inside one."""
    with connection.transaction():
        yield Transaction(connection)


@contextmanager
def acquire_write_lock(connection: Connection) -> Iterator[Transaction]:
    """Begin a transaction during which no other load, refresh or erasure runs."""
    with begin_transaction(connection) as transaction:
        transaction.execute("CALL tb_private.acquire_write_lock()")
        yield transaction


def fetch_scalar(connection: Connection, query: str, params: Params | None = None) -> Any:
    """Return the first column of the first row, or None."""
    row = connection.execute(query, params).fetchone()
    return None if row is None else row[0]


def fetch_json(source: Connection | Snapshot, query: str) -> Any:
    """Return the JSON document that `query` gives as text."""
    if isinstance(source, Connection):
        return json.loads(fetch_scalar(source, query))
    return json.loads(source.fetch_table(query)[0][0].as_py())


def fetch_records(connection: Connection, query: str, params: Params | None = None) -> list[dict[str, Any]]:
    cursor = connection.execute(query, params)
    names = [column.name for column in cursor.description or []]
    return [dict(zip(names, row, strict=True)) for row in cursor]


def read_batch_settings(connection: Connection) -> dict[str, str]:
    """Return the settings for tbstore's own statements. Compiling them takes longer than it saves."""
    return {"jit": "off"} | {name: "0" for (name,) in connection.execute(TIMEOUTS)}


def set_store_formats(connection: Connection, *, local: bool) -> None:
    """Set the time zone and the float format, so that results do not depend on the server's or the role's defaults."""
    zone = fetch_scalar(connection, "SELECT timezone FROM tb.settings")  # Citus may run this one on a worker.
    settings = {"timezone": zone, "jit": "off", "extra_float_digits": "1"}
    if local:
        set_local(connection, settings)
    else:
        connection.apply_settings(settings)


def set_local(transaction: Connection, settings: Mapping[str, str]) -> None:
    query = "SELECT set_config(name, setting, true) FROM unnest(%s::text[], %s::text[]) AS requested (name, setting)"
    transaction.execute(query, [list(settings), list(settings.values())])


def is_owner(connection: Connection) -> bool:
    query = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'tb_private.counts'::regclass"
    return fetch_scalar(connection, query)


def vacuum_tables(connection: Connection, *tables: str) -> None:
    """Reclaim dead rows now. The files are not truncated, because that would block readers."""
    # Autovacuum does it for other roles, and after a statement_timeout that a pooler kept in force.
    if is_owner(connection):
        with suppress(psycopg.errors.QueryCanceled):
            connection.execute(f"VACUUM (SKIP_LOCKED, TRUNCATE false) {', '.join(tables)}")
