"""The embedded server's directories and configuration files."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from tbstore.db.embedded.account import Account
from tbstore.db.embedded.programs import ProgramRunner
from tbstore.db.embedded.tuning import compute_default_settings

ROLE = "tbstore"
DATABASE = "tbstore"
SUPERUSER = "postgres"
LOOPBACK = "127.0.0.1"


class ServerFiles:
    """The on-disk layout under a store's directory. Existing stores depend on these names."""

    def __init__(self, store_directory: Path) -> None:
        self.server_directory = store_directory / "embedded-postgres"
        self.data_directory = self.server_directory / "data"
        self.socket_directory = self.server_directory / "socket"
        self.log_directory = self.server_directory / "log"
        self.pid_file = self.data_directory / "postmaster.pid"
        self.hba_file = self.server_directory / "pg_hba.conf"
        self.ident_file = self.server_directory / "pg_ident.conf"
        self.password_file = self.server_directory / "pgpass"
        self.port_file = self.server_directory / "tcp-port"
        self.control_lock_file = self.server_directory / "control.lock"
        self.process_lock_file = self.server_directory / "processes.lock"

    def has_data_directory(self) -> bool:
        return os.access(self.data_directory, os.F_OK)

    def read_major_version(self) -> int | None:
        """Return the Postgres major version of the data directory, or None if there is none yet."""
        return int((self.data_directory / "PG_VERSION").read_text()) if self.has_data_directory() else None

    def read_log_lines(self) -> list[str]:
        lines = [line for file in sorted(self.log_directory.iterdir()) for line in file.read_bytes().splitlines()]
        return [line.decode(errors="replace") for line in lines]

    def create_data_directory(self, runner: ProgramRunner) -> None:
        """Initialize it under a temporary name, so that an interrupted first start leaves no partial store."""
        temporary = self.server_directory / "data.draft"
        shutil.rmtree(temporary, ignore_errors=True)
        runner.account.ensure_private_directory(temporary)
        # The C collation is fast and unaffected by libc upgrades. The UTF-8 ctype lets lower() handle Unicode.
        ctype = "en_US.UTF-8" if os.uname().sysname == "Darwin" else "C.UTF-8"
        locale = ["--encoding=UTF8", "--locale=C", f"--lc-ctype={ctype}"]
        runner.run_program("initdb", "-D", str(temporary), "-U", SUPERUSER, "--auth=reject", "--no-sync", *locale)
        runner.run_sql(temporary, f"CREATE ROLE {ROLE} LOGIN CREATEDB", f"CREATE DATABASE {DATABASE} OWNER {ROLE}")
        (temporary / "postgresql.conf").write_text(
            "include '../defaults.conf'\n\n# Your own settings go below, and override those defaults.\n"
        )
        for unused_file in ("pg_hba.conf", "pg_ident.conf"):
            (temporary / unused_file).unlink()
        runner.run_program("initdb", "-D", str(temporary), "--sync-only")
        temporary.rename(self.data_directory)

    def prepare_directories(self, account: Account) -> None:
        """Remove the previous run's pid file and socket, rotate its logs, and make `account` the owner."""
        self.pid_file.unlink(missing_ok=True)  # Postgres would mistake a reused pid for a running server.
        previous_log_directory = self.log_directory.with_suffix(".previous")
        for directory in (self.socket_directory, previous_log_directory):
            shutil.rmtree(directory, ignore_errors=True)
        with suppress(FileNotFoundError):
            self.log_directory.rename(previous_log_directory)
        for directory in (self.data_directory, self.socket_directory, self.log_directory):
            account.ensure_private_directory(directory)

    def write_configuration(self, account: Account) -> None:
        # Only its owner can enter the socket directory. If that is a shared account, authenticate the client's uid.
        local_method = "trust" if account.is_current_user else "peer map=owner"
        settings = [f"{name} = '{value}'" for name, value in compute_default_settings().items()]
        lines_by_path = {
            self.server_directory / "defaults.conf": settings,
            self.hba_file: [f"local all all {local_method}", f"host all {ROLE} {LOOPBACK}/32 scram-sha-256"],
            self.ident_file: [f"owner root {role}" for role in (ROLE, SUPERUSER)],
        }
        for path, lines in lines_by_path.items():
            text = "\n".join(["# Written by tbstore at every start.", *lines, ""])
            write_file_atomically(path, text, 0o644)


def write_file_atomically(path: Path, text: str, mode: int) -> None:
    """Replace `path` with a file that has exactly `mode`, regardless of the umask."""
    temporary = path.with_suffix(".draft")
    temporary.touch(mode)
    temporary.chmod(mode)
    temporary.write_text(text)
    temporary.replace(path)
