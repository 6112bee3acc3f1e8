"""Runs the HTTP service, and reloads its model and statistics when they change. It only reads the store."""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn

from tbstore.db.database import Database
from tbstore.db.queries.keywords import read_change_token
from tbstore.errors import TbstoreError
from tbstore.keywords.client import ProfileClient, load_client
from tbstore.keywords.defaults import PROFILE_SIZE
from tbstore.keywords.models.utility import MODEL_KIND
from tbstore.keywords.service.app import LOOPBACK_HOSTS, create_app
from tbstore.utils.progress import log

POLL_INTERVAL_SECONDS = 30


class ClientProvider:
    """A callable that returns the latest `ProfileClient`. Requests use the previous one while a reload runs."""

    def __init__(
        self,
        database: Database,
        keys: str | Sequence[str] | None = None,
        *,
        size: int = PROFILE_SIZE,
        cache_size: int | None = None,
        min_lift: float | None = None,
    ) -> None:
        self._database = database
        self._load_client = partial(load_client, database, keys, size=size, cache_size=cache_size, min_lift=min_lift)
        self._change_token = self._read_change_token()
        self._client = self._load_warm_client()

    def __call__(self) -> ProfileClient:
        return self._client

    def _read_change_token(self) -> tuple[Any, ...]:
        with self._database.open_connection() as connection:
            return read_change_token(connection, MODEL_KIND)

    def _load_warm_client(self) -> ProfileClient:
        client = self._load_client()
        client.warm_up()
        return client

    def reload_if_changed(self) -> None:
        """Reload after a training, a refresh or an inventory load. If that fails, keep the previous client."""
        try:
            change_token = self._read_change_token()
            if change_token != self._change_token:
                self._client = self._load_warm_client()
                self._change_token = change_token
                log.info("Reloaded the keyword model and statistics.")
        except TbstoreError as error:
            log.warning("Still serving the previous keyword model. %s", error)

    def poll_for_changes(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            self.reload_if_changed()


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise TbstoreError(f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from None


def run_server(
    database: Database,
    host: str,
    port: int,
    origin: str | None,
    *,
    size: int,
    cache_size: int | None,
    min_lift: float | None,
) -> None:
    """Serve until interrupted. `origin` is the public URL, which is required unless `host` is a loopback address."""
    if host not in LOOPBACK_HOSTS and not origin:
        raise TbstoreError(
            f"--host {host} is not a loopback address, so the service's public URL is required: "
            "--origin https://shop.example"
        )
    client_provider = ClientProvider(database, size=size, cache_size=cache_size, min_lift=min_lift)
    app = create_app(client_provider, origin)
    listener = _open_listener(host, port)
    url_host = f"[{host}]" if ":" in host else host
    log.info("Serving keyword profiles at %s/", origin or f"http://{url_host}:{listener.getsockname()[1]}")

    stop_event = threading.Event()
    threading.Thread(target=client_provider.poll_for_changes, args=[stop_event], daemon=True).start()
    # An access log would record users' IP addresses and the times of their searches.
    config = uvicorn.Config(app, access_log=False, log_level="error", server_header=False, ws="none")
    try:
        with suppress(KeyboardInterrupt):  # Not raised in a background job, which ignores the signal.
            uvicorn.Server(config).run([listener])
        log.info("Stopped.")
    finally:
        stop_event.set()
        listener.close()
