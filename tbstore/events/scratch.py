"""The temporary directory for a load's decompressed files, staged chunks and sorted rows."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from filelock import FileLock

DIRECTORY_PREFIX = "tbstore-load-"
# A newer directory may belong to a process that has not acquired its lock yet.
LOCK_GRACE_PERIOD_SECONDS = 60
# A service manager sends SIGTERM to every process of the service.
WATCHDOG_SCRIPT = 'trap "" TERM HUP INT; read -r line; command -p rm -rf -- "$1"'


def _remove_stale_directories() -> None:
    """Delete the current user's unlocked scratch directories: those of killed loads still contain personal data."""
    for directory in Path(tempfile.gettempdir()).glob(f"{DIRECTORY_PREFIX}*"):
        with suppress(OSError):  # Another process holds the lock, or has just deleted the directory.
            metadata = directory.lstat()
            if metadata.st_uid == os.getuid() and time.time() - metadata.st_mtime > LOCK_GRACE_PERIOD_SECONDS:
                with FileLock(directory / "lock", blocking=False):
                    shutil.rmtree(directory)


@contextmanager
def _remove_on_sigterm(directory: str) -> Iterator[None]:
    """Delete `directory` before SIGTERM terminates the process. A program's own handler stays in place."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    process_id = os.getpid()
    is_fatal = previous_handler == signal.SIG_DFL and process_id != 1  # The kernel ignores it for PID 1.
    if not is_fatal or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_sigterm(signal_number: int, _frame: FrameType | None) -> None:
        if os.getpid() == process_id:  # A forked child inherits the handler.
            shutil.rmtree(directory, ignore_errors=True)
        signal.signal(signal_number, signal.SIG_DFL)
        os.kill(os.getpid(), signal_number)

    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handle_sigterm:
            signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def _remove_on_process_exit(directory: str) -> Iterator[None]:
    """Have a child process delete `directory` if this one dies in the block, which closes the child's input.

    This covers what a signal handler cannot: loads in other threads, a handler that calls os._exit, and SIGKILL.
    """
    try:
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG_SCRIPT, "tbstore-cleanup", directory],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError:  # A minimal container has no shell. The next load deletes the directory as stale.
        watchdog = None
    try:
        yield
    finally:
        if watchdog:
            watchdog.kill()
            watchdog.communicate()


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory, locked so that concurrent loads do not delete it as stale."""
    _remove_stale_directories()
    temporary_directory = tempfile.TemporaryDirectory(prefix=DIRECTORY_PREFIX)
    directory = temporary_directory.name
    with (
        _remove_on_sigterm(directory),
        _remove_on_process_exit(directory),
        temporary_directory,
        FileLock(Path(directory, "lock")),
    ):
        yield Path(directory)


def generate_scratch_path(scratch_directory: Path) -> Path:
    """Return a unique path in `scratch_directory`, without creating the file."""
    return scratch_directory / os.urandom(16).hex()
