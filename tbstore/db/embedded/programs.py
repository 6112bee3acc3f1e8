"""Runs initdb and postgres for the embedded server."""

from pathlib import Path
from typing import IO, NamedTuple

from tbstore.db.embedded.account import Account


class ProgramRunner(NamedTuple):
    """Runs Postgres programs as the server's account. Each inherits `process_lock`, and holds it until it exits."""

    bin_directory: Path
    account: Account
    process_lock: IO[bytes]

    def run_program(self, name: str, *arguments: str, stdin: str = "") -> None:
        command = [str(self.bin_directory / name), *arguments]
        self.account.run_command(command, stdin=stdin.encode(), check=True, pass_fds=[self.process_lock.fileno()])

    def run_sql(self, data_directory: Path, *statements: str) -> None:
        """Run `statements` as the superuser in single-user mode. The server must be stopped."""
        options = ["--single", "-D", str(data_directory), "-c", "exit_on_error=on"]
        self.run_program("postgres", *options, "postgres", stdin="\n".join([*statements, ""]))

    def launch_server(self, arguments: list[str], output_file: Path) -> None:
        """Start postgres as a daemon, without waiting for it to accept connections."""
        # The shell exits at once, so the server is not a child of this process. pg_ctl fails on quotes in a path.
        with output_file.open("xb") as output:
            self.account.run_command(
                ["/bin/sh", "-c", '"$@" </dev/null &', "sh", self.bin_directory / "postgres", *arguments],
                output=output,
                start_new_session=True,
                pass_fds=[self.process_lock.fileno()],
            )
