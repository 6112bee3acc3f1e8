"""The connections of online reads, and the two drivers that execute a read plan on them."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import psycopg
from sqlalchemy import QueuePool
from starlette.concurrency import run_in_threadpool

from tbstore.db import citus
from tbstore.db.connection import CONNECTION_OPTIONS, Connection, connect_to_url, resolve_url
from tbstore.features.online.plan import LookupRequest, LookupResult, Row, needs_transaction, plan_read

MAX_IDLE_CONNECTIONS = 4
MAX_CONNECTIONS = 16
MAX_ASYNC_CONNECTIONS = 8
# Without it, a join to the campaigns, which are on the coordinator, would fetch the user from every shard.
SET_CITUS_JOIN_POLICY = "SET citus.local_table_join_policy = 'prefer-local'"


class OnlineSession:
    """Executes read plans on one connection. It reuses one cursor, which caches the loaders of the result types."""

    def __init__(self, connection: Connection) -> None:
        self.is_distributed = citus.is_distributed(connection)
        self._cursor = psycopg.RawCursor(connection)
        if self.is_distributed:
            connection.execute(SET_CITUS_JOIN_POLICY)

    def read_rows(self, requests: Sequence[LookupRequest]) -> list[LookupResult]:
        cursor = self._cursor
        plan = plan_read(requests, self.is_distributed)
        with cursor.connection.transaction() if needs_transaction(requests, self.is_distributed) else nullcontext():
            try:
                statement = next(plan)
                while True:
                    cursor.execute(*statement, binary=True)
                    statement = plan.send(cursor.fetchall())
            except StopIteration as stop:
                return stop.value


class _AsyncSession:
    """OnlineSession for the event loop. Handing a read to a thread and back takes longer than its query."""

    def __init__(self, connection: psycopg.AsyncConnection[Row], is_distributed: bool) -> None:
        self.connection = connection
        self.is_distributed = is_distributed
        self._cursor = psycopg.AsyncRawCursor(connection)

    async def read_rows(self, requests: Sequence[LookupRequest]) -> list[LookupResult]:
        cursor = self._cursor
        plan = plan_read(requests, self.is_distributed)
        async with self.connection.transaction() if needs_transaction(requests, self.is_distributed) else nullcontext():
            try:
                statement = next(plan)
                while True:
                    await cursor.execute(*statement, binary=True)
                    statement = plan.send(await cursor.fetchall())
            except StopIteration as stop:
                return stop.value


def _open_connection(db: str) -> Connection:
    connection = connect_to_url(resolve_url(db))
    if not connection.is_pooled():  # A pooler may lose a prepared statement.
        connection.prepare_threshold = 0
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    return connection


def _inspect_server(db: str) -> tuple[str, dict[str, Any], bool]:
    """Return the URL of `db`, the options for a connection to it, and whether it is distributed."""
    with _open_connection(db) as connection:
        options = CONNECTION_OPTIONS | {"prepare_threshold": connection.prepare_threshold}
        return connection.url, options, citus.is_distributed(connection)


async def _open_async_session(db: str) -> _AsyncSession:
    url, options, is_distributed = await run_in_threadpool(_inspect_server, db)
    connection = await psycopg.AsyncConnection.connect(url, **options)
    await connection.set_isolation_level(psycopg.IsolationLevel.REPEATABLE_READ)
    if is_distributed:
        await connection.execute(SET_CITUS_JOIN_POLICY)
    return _AsyncSession(connection, is_distributed)


class OnlineReader:
    """Pools of sessions on the store `db`, a URL or a directory. It is thread-safe, and usable after a fork."""

    def __init__(self, db: str) -> None:
        self._db = db
        self._pool_pid = os.getpid()
        self._pool = QueuePool(
            partial(_open_connection, db),  # type: ignore[arg-type]
            pool_size=MAX_IDLE_CONNECTIONS,
            max_overflow=MAX_CONNECTIONS - MAX_IDLE_CONNECTIONS,
            reset_on_return=None,
            use_lifo=True,
        )
        self._idle_async_sessions_by_pid: dict[int, list[_AsyncSession | None]] = {}  # None is an unconnected slot.

    def read_rows(self, requests: Sequence[LookupRequest]) -> list[LookupResult]:
        """Return one result for each of `requests`, all from the same published day."""
        if self._pool_pid != os.getpid():  # A forked worker must not use its parent's connections.
            self._pool = self._pool.recreate()
            self._pool_pid = os.getpid()
        try:
            return self._read_from_pool(requests)
        except (psycopg.OperationalError, psycopg.NotSupportedError):
            # A restart of Postgres invalidates every idle connection, and an upgrade their prepared statements.
            self._pool.dispose()
            return self._read_from_pool(requests)

    def _read_from_pool(self, requests: Sequence[LookupRequest]) -> list[LookupResult]:
        pooled_connection = self._pool.connect()
        try:
            session = pooled_connection.info.get("session")
            if session is None:
                session = OnlineSession(cast(Connection, pooled_connection.dbapi_connection))
                pooled_connection.info["session"] = session
            return session.read_rows(requests)
        except BaseException:
            pooled_connection.invalidate()
            raise
        finally:
            pooled_connection.close()

    async def read_rows_async(self, requests: Sequence[LookupRequest]) -> list[LookupResult]:
        """Do `read_rows` on the event loop. Fall back to a thread if no async session is idle, or if it fails."""
        idle_sessions = self._idle_async_sessions_by_pid.setdefault(os.getpid(), [None] * MAX_ASYNC_CONNECTIONS)
        try:
            session = idle_sessions.pop()
        except IndexError:
            return await run_in_threadpool(self.read_rows, requests)
        results = None
        try:
            session = session or await _open_async_session(self._db)
            results = await session.read_rows(requests)
        except psycopg.Error:
            pass  # read_rows recovers from a restart or an upgrade, and raises any other error again.
        finally:
            idle_sessions.append(None if results is None else session)
            if session and results is None:  # After an error or a cancellation, the connection's state is unknown.
                await session.connection.close()
        if results is None:
            return await run_in_threadpool(self.read_rows, requests)
        return results
