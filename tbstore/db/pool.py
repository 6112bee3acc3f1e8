"""The process's idle connections, for work that takes less time than connecting."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

import psycopg

from tbstore.db.connection import Connection, connect_to_url, read_batch_settings, resolve_url
from tbstore.db.errors import translate_database_errors

MAX_IDLE_CONNECTIONS = 16
MAX_IDLE_SECONDS = 3
# The server ends an unused session, so a store needs no closing. Dropping or copying a database waits 5 s for that.
IDLE_SESSION_TIMEOUT = f"{MAX_IDLE_SECONDS + 1}s"

Result = TypeVar("Result")


class _IdleConnection(NamedTuple):
    location: str
    connection: Connection
    expires_at: float


class _ConnectionPool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_IdleConnection] = []  # Oldest first.
        self._inherited: list[_IdleConnection] = []

    def acquire_connection(self, location: str) -> Connection | None:
        with self._lock:
            while self._idle and self._idle[0].expires_at < time.monotonic():
                self._idle.pop(0).connection.close()
            for index in reversed(range(len(self._idle))):
                if self._idle[index].location == location:
                    return self._idle.pop(index).connection
        return None

    def release_connection(self, location: str, connection: Connection) -> None:
        if connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            return connection.close()
        with self._lock:
            self._idle.append(_IdleConnection(location, connection, time.monotonic() + MAX_IDLE_SECONDS))
            if len(self._idle) > MAX_IDLE_CONNECTIONS:
                self._idle.pop(0).connection.close()
        return None

    def close_connections(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().connection.close()

    def reset_after_fork(self) -> None:
        """Set the parent's connections aside. Closing them would end its sessions."""
        self._lock = threading.Lock()
        self._inherited += self._idle
        self._idle = []


_pool = _ConnectionPool()
os.register_at_fork(after_in_child=_pool.reset_after_fork)
atexit.register(_pool.close_connections)


def _open_connection(location: str) -> Connection:
    with ExitStack() as cleanup:
        connection = cleanup.enter_context(connect_to_url(resolve_url(location)))
        # A single statement in autocommit mode would otherwise have the role's isolation level.
        settings = read_batch_settings(connection) | {"default_transaction_isolation": "read committed"}
        connection.apply_settings(settings | {"idle_session_timeout": IDLE_SESSION_TIMEOUT})
        cleanup.pop_all()
    return connection


def run_pooled(location: str, operation: Callable[[Connection], Result]) -> Result:
    """Call `operation` with a connection to the store at `location`, which is a URL or a directory.

    `operation` must be idempotent. If a reused connection is lost, as after a restart, it runs again on a new one.
    """
    with translate_database_errors():
        if connection := _pool.acquire_connection(location):
            try:
                return operation(connection)
            except psycopg.Error:
                if not connection.broken:
                    raise
            finally:
                _pool.release_connection(location, connection)
        connection = _open_connection(location)
        try:
            return operation(connection)
        finally:
            _pool.release_connection(location, connection)
