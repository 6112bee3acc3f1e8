"""The address of the embedded server's Unix socket."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SOCKET_PORT = 5432
SOCKET_NAME = f".s.PGSQL.{SOCKET_PORT}"
MAX_SOCKET_PATH_LENGTH = 103  # On macOS. Linux allows 107.
LINK_DIRECTORY = Path("/tmp")  # Not TMPDIR, which would give a shell and a cron job different URLs.
# Clients split a host at commas and colons, and disagree on the encoding of non-ASCII paths.
UNSAFE_HOST_CHARACTER = re.compile(r"[^ -~]|[,:]")


class SocketAddress:
    def __init__(self, store_directory: Path, socket_directory: Path) -> None:
        self._store_directory = store_directory
        self._socket_directory = socket_directory

    def resolve_host(self) -> Path:
        """Return libpq's `host`: the socket directory, or a symlink to it if clients cannot use its path."""
        path = str(self._socket_directory / SOCKET_NAME)
        if len(path) <= MAX_SOCKET_PATH_LENGTH and not UNSAFE_HOST_CHARACTER.search(path):
            return self._socket_directory
        links = self._iter_link_paths()
        while True:  # Any user can create a file in LINK_DIRECTORY, so skip the names that are taken.
            link = next(links)
            with suppress(FileExistsError):
                link.symlink_to(self._socket_directory)
            if self._is_trusted_link(link):
                return link

    def remove_link(self) -> None:
        link = next(self._iter_link_paths())
        if self._is_trusted_link(link):
            link.unlink()

    def _iter_link_paths(self) -> Iterator[Path]:
        digest = hashlib.sha256(os.fsencode(self._store_directory)).hexdigest()[:16]
        return (LINK_DIRECTORY / f"tbstore-{digest}-{index}" for index in itertools.count())

    def _is_trusted_link(self, link: Path) -> bool:
        """Return whether `link` belongs to the current user and points to the socket directory."""
        return link.is_symlink() and link.lstat().st_uid == os.geteuid() and link.readlink() == self._socket_directory
