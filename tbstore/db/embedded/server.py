"""A private Postgres server in the store's directory, started on first use and left running.

Every command calls `start`, so modules that a running server does not need are imported lazily.
"""

import fcntl
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode

from tbstore.db.embedded.account import choose_account
from tbstore.db.embedded.binaries import find_bin_directory
from tbstore.db.embedded.programs import ProgramRunner
from tbstore.db.embedded.server_files import DATABASE, LOOPBACK, ROLE, ServerFiles, write_file_atomically
from tbstore.db.embedded.sockets import SOCKET_NAME, SOCKET_PORT, SocketAddress
from tbstore.errors import ServerError

START_TIMEOUT_SECONDS = 600  # Recovery may have gigabytes of WAL to replay.
STOP_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.01
REPORTED_LOG_LINE_COUNT = 10
IGNORED_ENTRIES = frozenset({"lost+found", ".DS_Store"})  # A directory with only these counts as empty.

log = logging.getLogger("tbstore")


class PidFile(NamedTuple):
    """The contents of postmaster.pid. It may be stale: it survives a crash, and is copied with the directory."""

    pid: int
    data_directory: str
    tcp_port: int  # 0 if TCP is off.
    is_ready: bool


class EmbeddedServer:
    """The Postgres server of one store directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = Path(os.path.realpath(directory.expanduser()))
        self._files = ServerFiles(self.directory)
        self._socket = SocketAddress(self.directory, self._files.socket_directory)

    @property
    def exists(self) -> bool:
        """Whether the directory contains a store, running or not."""
        return self._files.has_data_directory()

    def start(self, tcp_port: int | None = None) -> str:
        """Create the store and start its server if needed. Return the URL of the owner role.

        With `tcp_port`, also listen on that loopback port, now and on later starts, and return the TCP URL.
        0 turns TCP off.
        """
        if tcp_port is not None and not 0 <= tcp_port <= 65535:
            raise ServerError(f"{tcp_port} is not a TCP port. Pass a port from 1 to 65535, or 0 to turn TCP off.")
        with self._translate_os_errors():
            self._check_owner()
            if not self._is_serving(tcp_port):
                self._create_server_directory()
                with self._acquire_control_lock():
                    if not self._is_serving(tcp_port):
                        self._restart_server(tcp_port)
            return self._build_url(tcp_port)

    def stop(self) -> bool:
        """Stop the server and end its sessions. Return False if it was not running."""
        with self._translate_os_errors():
            self._check_owner()
            if not self.exists:
                return False
            with self._acquire_control_lock():
                was_running = self._stop_processes()
                self._socket.remove_link()
                return was_running

    def _build_url(self, tcp_port: int | None) -> str:
        if tcp_port:
            address = f"{LOOPBACK}:{tcp_port}"
            parameters = {"passfile": str(self._files.password_file), "sslmode": "disable"}
        else:
            address = ""
            parameters = {"host": str(self._socket.resolve_host()), "port": str(SOCKET_PORT)}
        query = urlencode(parameters, safe="/", quote_via=quote, errors="surrogateescape")
        return f"postgresql://{ROLE}@{address}/{DATABASE}?{query}"

    # The directory

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, subprocess.CalledProcessError) as error:
            cause = os.fsdecode(getattr(error, "stderr", b"")).strip() or error
            raise ServerError(
                f"Cannot create, start or stop the store in {self.directory}: {cause}\n"
                "Check the directory's permissions and free space, or pass another directory to --db."
            ) from error

    def _check_owner(self) -> None:
        if not self._files.server_directory.exists():
            return
        owner_uid = self._files.server_directory.stat().st_uid
        if owner_uid != os.geteuid():
            raise ServerError(
                f"The store in {self.directory} belongs to another user (uid {owner_uid}). Run tbstore as that "
                "user, or stop its server and change the directory's owner with `chown -R`."
            )

    def _create_server_directory(self) -> None:
        """Create it unless it exists. Reject a store directory that has unrelated files."""
        if self.directory.is_file():
            raise ServerError(f"{self.directory} is a file. Pass a directory or a postgresql:// URL to --db.")
        with suppress(FileExistsError):
            self.directory.mkdir(parents=True)
            if os.geteuid() == 0:  # Let an unprivileged account traverse it, regardless of the umask.
                self.directory.chmod(self.directory.stat().st_mode | 0o011)
        # The server directory is created first, so a concurrent first start never looks like unrelated files.
        entry_names = {entry.name for entry in self.directory.iterdir()} - IGNORED_ENTRIES
        if entry_names and self._files.server_directory.name not in entry_names:
            raise ServerError(
                f"{self.directory} is not empty, and is not a store. Pass a new or empty directory to --db."
            )
        self._files.server_directory.mkdir(mode=0o700, exist_ok=True)
        self._check_owner()
        if ".gitignore" not in entry_names:
            (self.directory / ".gitignore").write_text("*\n")

    def _acquire_control_lock(self) -> AbstractContextManager[object]:
        """Prevent two commands from creating, starting or stopping the server concurrently."""
        from filelock import FileLock

        return FileLock(self._files.control_lock_file, mode=0o600)

    # The processes

    def _read_pid_file(self) -> PidFile | None:
        try:
            lines = os.fsdecode(self._files.pid_file.read_bytes()).split("\n")
            pid, data_directory, _, port, _, tcp_address, _, status = lines[:8]
            return PidFile(int(pid), data_directory, int(port) if tcp_address else 0, status.strip() == "ready")
        except (FileNotFoundError, NotADirectoryError, ValueError):  # Missing, or partially written.
            return None

    def _is_serving(self, tcp_port: int | None) -> bool:
        """Return whether the server accepts connections, with TCP configured as `tcp_port` unless that is None."""
        pid_file = self._read_pid_file()
        if not (pid_file and pid_file.is_ready and pid_file.data_directory == str(self._files.data_directory)):
            return False
        if tcp_port is not None and not tcp_port == pid_file.tcp_port == self._read_saved_port():
            return False
        if tcp_port and not self._files.password_file.exists():
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._socket.resolve_host() / SOCKET_NAME)) == 0

    def _has_processes(self) -> bool:
        """Test the lock that every server process inherits. Unlike a pid, it is never stale after a reboot or copy."""
        try:
            with self._files.process_lock_file.open("rb") as process_lock:
                fcntl.flock(process_lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        return False

    def _request_shutdown(self) -> bool:
        """Signal the postmaster to shut down. Return False if the pid file names no postmaster of this store."""
        import psutil

        pid_file = self._read_pid_file()
        if pid_file is None:
            return False
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process = psutil.Process(pid_file.pid)
            # A manually started server holds no process lock. A moved store's server has the old path.
            data_directory = pid_file.data_directory if self._has_processes() else str(self._files.data_directory)
            if process.name() == "postgres" and data_directory in process.cmdline():
                process.send_signal(signal.SIGINT)  # Postgres's "fast" shutdown.
                return True
        return False

    def _stop_processes(self) -> bool:
        """Shut the server down, and wait for all its processes to exit. Return whether it was running."""
        was_running = self._request_shutdown()

        def has_exited() -> bool:
            return not self._has_processes() and not (was_running and self._read_pid_file())

        if not _wait_until(has_exited, STOP_TIMEOUT_SECONDS):
            raise ServerError(
                f"Postgres processes still use {self._files.data_directory} after {STOP_TIMEOUT_SECONDS} seconds. "
                "They may be finishing a query, or run in another container. Wait for them or end them, and try again."
            )
        return was_running

    def _restart_server(self, requested_port: int | None) -> None:
        bin_directory = find_bin_directory(self._files.read_major_version())
        pid_file = self._read_pid_file()
        if requested_port and not (pid_file and pid_file.tcp_port == requested_port):
            _require_free_port(requested_port)  # Fail before stopping a working server.
        if self._stop_processes():
            log.info("Restarting Postgres in %s", self.directory)
        tcp_port = self._choose_port(requested_port)

        account = choose_account(self._files.server_directory, bin_directory / "postgres")
        self._files.write_configuration(account)
        with self._files.process_lock_file.open("wb") as process_lock:
            fcntl.flock(process_lock, fcntl.LOCK_EX)
            runner = ProgramRunner(bin_directory, account, process_lock)
            if not self.exists:
                log.info("Creating a store in %s", self.directory)
                self._files.create_data_directory(runner)
            self._files.prepare_directories(account)
            if tcp_port and not self._files.password_file.exists():
                self._create_password(runner)
            self._launch_postmaster(runner, tcp_port)

        self._wait_until_serving()
        if requested_port is not None:
            write_file_atomically(self._files.port_file, str(requested_port), 0o600)

    def _launch_postmaster(self, runner: ProgramRunner, tcp_port: int) -> None:
        port = tcp_port or SOCKET_PORT
        if port != SOCKET_PORT:  # Postgres names its socket after the TCP port, but the URL must not change.
            (self._files.socket_directory / SOCKET_NAME).symlink_to(f".s.PGSQL.{port}")
        fixed_settings = {
            "port": port,
            "listen_addresses": LOOPBACK if tcp_port else "",
            # Relative to the data directory, so that any path length works, and the server of a moved or
            # deleted store cannot remove the socket of a new store at the same path.
            "unix_socket_directories": f"../{self._files.socket_directory.name}",
            "hba_file": self._files.hba_file,
            "ident_file": self._files.ident_file,
        }
        options = [f"--{name}={value}" for name, value in fixed_settings.items()]
        arguments = ["-D", str(self._files.data_directory), *options]
        runner.launch_server(arguments, self._files.log_directory / "launch.log")

    def _wait_until_serving(self) -> None:
        _wait_until(lambda: self._is_serving(None) or not self._has_processes(), START_TIMEOUT_SECONDS)
        if not self._is_serving(None):
            log_tail = "".join(f"  {line}\n" for line in self._files.read_log_lines()[-REPORTED_LOG_LINE_COUNT:])
            raise ServerError(
                f"Postgres did not start in {self.directory}. Its log, in {self._files.log_directory}, ends:\n"
                f"{log_tail}"
                f"Fix the cause and try again. Custom settings are in {self._files.data_directory}/postgresql*.conf."
            )

    # TCP

    def _read_saved_port(self) -> int:
        return int(self._files.port_file.read_text()) if self._files.port_file.exists() else 0

    def _choose_port(self, requested_port: int | None) -> int:
        """Return `requested_port`, or else the saved port if it is free. 0 means no TCP."""
        port = self._read_saved_port() if requested_port is None else requested_port
        if not port:
            self._files.password_file.unlink(missing_ok=True)
            return 0
        try:
            _require_free_port(port)
        except ServerError as error:
            if requested_port:
                raise
            log.warning("Starting without TCP. %s", error)  # A load or a refresh needs only the Unix socket.
            return 0
        return port

    def _create_password(self, runner: ProgramRunner) -> None:
        password = os.urandom(24).hex()
        runner.run_sql(self._files.data_directory, f"ALTER ROLE {ROLE} PASSWORD '{password}'")
        write_file_atomically(self._files.password_file, f"{LOOPBACK}:*:*:{ROLE}:{password}\n", 0o600)


def _require_free_port(port: int) -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise ServerError(
            f"Port {port} is not available: {os.strerror(error.errno or 0)}. "
            "Choose another with `tbstore db url --tcp PORT`, or 0 to turn TCP off."
        ) from error


def _wait_until(condition: Callable[[], bool], timeout_seconds: float) -> bool:
    """Poll `condition` until it is true. Return False on timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_INTERVAL_SECONDS)
    return True
