"""The OS account that the server runs as. Postgres refuses to run as root, so root must delegate to another account."""

import os
import pwd
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from tbstore.errors import ServerError

# In order of preference: other services are least likely to share the first.
UNPRIVILEGED_ACCOUNTS = ("tbstore", "postgres", "nobody")
INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class Account:
    """The owner of the server's files, and how to run programs as that owner."""

    uid: int
    gid: int
    command_prefix: Sequence[str] = ()  # A program that changes identity, such as setpriv.
    identity_options: dict[str, Any] = field(default_factory=dict)  # Or subprocess.run's options that do so.

    @property
    def is_current_user(self) -> bool:
        return self.uid == os.geteuid()

    def run_command(
        self,
        command: Sequence[str | Path],
        *,
        stdin: bytes = b"",
        output: IO[bytes] | int = subprocess.PIPE,
        check: bool = False,
        pass_fds: Sequence[int] = (),
        start_new_session: bool = False,
    ) -> subprocess.CompletedProcess[bytes]:
        """Run `command` as this account, without the caller's working directory, locale and PG* variables.

        `output` receives both stdout and stderr. By default they are captured separately.
        """
        environment = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        return subprocess.run(
            [*self.command_prefix, *command],
            cwd="/",
            env={**environment, "LC_ALL": "C", "TZ": "UTC"},
            umask=0o077,
            input=stdin,
            stdout=output,
            stderr=output,
            check=check,
            pass_fds=pass_fds,
            start_new_session=start_new_session,
            **self.identity_options,
        )

    def ensure_private_directory(self, directory: Path) -> None:
        """Create `directory` if needed, with mode 0700 and this account as owner. A copy may have another owner."""
        directory.mkdir(mode=0o700, exist_ok=True)
        directory.chmod(0o700)
        if directory.stat().st_uid != self.uid:
            subprocess.run(["chown", "-hR", f"{self.uid}:{self.gid}", directory], capture_output=True, check=True)


def choose_account(server_directory: Path, program: Path) -> Account:
    """Return the least privileged account that can execute `program` and enter `server_directory`.

    This sets the mode of `server_directory`, which must be a directory that tbstore created.
    """
    try:
        pwd.getpwuid(os.geteuid())
    except KeyError:
        raise ServerError(
            f"Postgres needs a user name, and uid {os.geteuid()} has no entry in /etc/passwd. Add one "
            "(in Docker: -v /etc/passwd:/etc/passwd:ro), or pass a postgresql:// URL to --db."
        ) from None
    if os.geteuid() != 0:
        server_directory.chmod(0o700)
        return Account(os.geteuid(), os.getegid())

    for account in _iter_accounts_for_root():
        # If the server keeps some of root's access, the account's other processes must not reach its configuration.
        server_directory.chmod(0o700 if account.command_prefix else 0o711)
        with suppress(OSError):
            if account.run_command(["test", "-x", server_directory, "-a", "-x", program]).returncode == 0:
                return account
    raise ServerError(
        f"Postgres refuses to run as root, and no other account can access both {server_directory} and {program}. "
        "Run tbstore as a non-root user, install util-linux (for setpriv), or keep the store and "
        "Postgres in directories that every account may enter."
    )


def _find_unprivileged_user() -> pwd.struct_passwd | None:
    for name in UNPRIVILEGED_ACCOUNTS:
        with suppress(KeyError):
            return pwd.getpwnam(name)
    return None


def _iter_accounts_for_root() -> Iterator[Account]:
    """Yield the ways in which root can run the server, from the least privileged to the most."""
    user = _find_unprivileged_user()
    if user is None:
        return
    uid, gid = user.pw_uid, user.pw_gid
    yield Account(uid, gid, identity_options={"user": uid, "group": gid, "extra_groups": []})

    # Docker drops the weaker capability. Without the secure bit, access(2) would ignore either.
    for capability in ("dac_read_search", "dac_override"):
        identity = [f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--no-new-privs"]
        capabilities = [f"--inh-caps=-all,+{capability}", f"--ambient-caps=+{capability}"]
        yield Account(uid, gid, ["setpriv", *identity, *capabilities, "--securebits=+no_setuid_fixup"])

    # In a user namespace the server is still root to the file system, but sees another uid.
    yield Account(0, 0, ["unshare", "--user", f"--map-user={uid}", f"--map-group={gid}"])
