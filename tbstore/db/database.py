"""A store's database: where it is, and how to open connections and snapshots on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from tbstore.db import citus, schema
from tbstore.db.connection import (
    Connection,
    Location,
    acquire_write_lock,
    connect_to_url,
    parse_location,
    read_batch_settings,
)
from tbstore.db.embedded.server import EmbeddedServer
from tbstore.db.errors import translate_database_errors

if TYPE_CHECKING:
    from tbstore.db.snapshot import Snapshot


class Database:
    """Creates the schema on first use. It holds no connection, so threads can share it and it needs no closing."""

    def __init__(self, db: Location = None) -> None:
        self._server = parse_location(db)
        with self.open_user_connection() as connection:
            schema.ensure_current(connection, is_shared=self.embedded_server is None)

    @property
    def embedded_server(self) -> EmbeddedServer | None:
        return None if isinstance(self._server, str) else self._server

    @property
    def url(self) -> str:
        """The connection URL. Reading it starts the embedded server if that has stopped."""
        return self._server if isinstance(self._server, str) else self._server.start()

    @property
    def location(self) -> str:
        """The URL or the directory, as `tbstore.connect` takes it."""
        return self._server if isinstance(self._server, str) else str(self._server.directory)

    @contextmanager
    def open_connection(self) -> Iterator[Connection]:
        """Open a connection for tbstore's own statements, which the role's timeouts do not cancel."""
        with self.open_user_connection() as connection:
            if self.embedded_server is None:
                connection.apply_settings(read_batch_settings(connection))
            yield connection

    @contextmanager
    def open_user_connection(self) -> Iterator[Connection]:
        """Open a connection with the role's settings, and translate the driver's errors while it is in use."""
        with translate_database_errors(), connect_to_url(self.url) as connection:
            yield connection

    def open_snapshot(self) -> AbstractContextManager[Snapshot]:
        from tbstore.db.snapshot import open_snapshot

        return open_snapshot(self.url)

    def distribute_tables(self) -> None:
        """Shard the store by user over the workers of its Citus cluster."""
        # Hold the write lock so that a refresh cannot redefine the settings' functions while they are copied.
        with self.open_connection() as guard, acquire_write_lock(guard), self.open_connection() as connection:
            citus.copy_functions(connection)
        with translate_database_errors():
            schema.upgrade_schema(self.url, distribute=True)
