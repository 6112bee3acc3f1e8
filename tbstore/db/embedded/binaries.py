"""Finds the Postgres programs, and installs conda-forge's build if no compatible version is installed."""

import logging
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tbstore.errors import ServerError

MIN_MAJOR_VERSION = 15
DEFAULT_MAJOR_VERSION = 18
BIN_VARIABLE = "TBSTORE_PG_BIN"

# Packagers keep the server's programs off the PATH, so that several versions can be installed.
PACKAGED_BIN_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "usr/libexec/postgresql*",
    "usr/local/pgsql/bin",
    "usr/local/opt/postgresql*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
)

log = logging.getLogger("tbstore")


def find_bin_directory(major_version: int | None = None) -> Path:
    """Return the directory of `postgres` and `initdb` for `major_version`, or for the newest installed version."""

    def is_compatible(version: int) -> bool:
        return version == major_version if major_version else version >= MIN_MAJOR_VERSION

    if configured_path := os.environ.get(BIN_VARIABLE):
        directory = Path(configured_path).expanduser().resolve()
        version = get_major_version(directory)
        if not is_compatible(version):
            actual = f"Postgres {version}" if version else "no working postgres and initdb"
            expected = major_version or f"{MIN_MAJOR_VERSION} or later"
            raise ServerError(
                f"{BIN_VARIABLE}={directory} contains {actual}, but this store needs Postgres {expected}. "
                "Correct the variable, or unset it."
            )
        return directory

    directories = dict.fromkeys(_iter_installed_bin_directories())
    directories_by_version = {get_major_version(directory): directory for directory in directories}
    compatible_versions = list(filter(is_compatible, directories_by_version))
    if compatible_versions:
        return directories_by_version[max(compatible_versions)]
    return _ensure_conda_install(major_version or DEFAULT_MAJOR_VERSION)


def get_major_version(bin_directory: Path) -> int:
    """Return 0 if `bin_directory` has no working server, as with a client-only package."""
    try:
        (bin_directory / "initdb").stat()
        output = subprocess.run([bin_directory / "postgres", "--version"], capture_output=True).stdout
    except OSError:
        return 0
    match = re.search(rb"\(PostgreSQL\) (\d+)", output)
    return int(match[1]) if match else 0


def _iter_installed_bin_directories() -> Iterator[Path]:
    for entry in os.get_exec_path():
        program = Path(entry, "postgres")
        if os.access(program, os.X_OK):
            yield program.resolve().parent
    for pattern in PACKAGED_BIN_PATTERNS:
        yield from Path("/").glob(pattern)


def _ensure_conda_install(major_version: int) -> Path:
    """Install conda-forge's build into the user's cache unless it is there. Return its bin directory."""
    import asyncio
    import shutil
    from concurrent.futures import ThreadPoolExecutor

    from filelock import FileLock
    from platformdirs import user_cache_path

    cache_directory = user_cache_path("tbstore")
    prefix = cache_directory / f"postgres-{major_version}"
    bin_directory = prefix / "bin"
    # Conda embeds the prefix in the programs, so an install cannot be made atomic with a rename.
    completion_marker = prefix / ".finished"

    def is_installed() -> bool:
        return completion_marker.exists() and get_major_version(bin_directory) == major_version

    if is_installed():
        return bin_directory
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / "install.lock"):
            if not is_installed():
                log.info("Installing Postgres %d from conda-forge into %s", major_version, prefix)
                shutil.rmtree(prefix, ignore_errors=True)
                # A notebook already runs an event loop in the calling thread.
                with ThreadPoolExecutor(1) as executor:
                    executor.submit(asyncio.run, _install_postgres(major_version, prefix)).result()
                completion_marker.touch()
    except Exception as error:  # Rattler's exceptions share no base class.
        raise ServerError(
            f"Postgres {major_version} could not be installed from conda-forge into {prefix}: {error}\n"
            f"Check the network, or install Postgres {major_version} and set {BIN_VARIABLE} to its bin directory."
        ) from error
    return bin_directory


async def _install_postgres(major_version: int, prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    records = await solve(
        ["conda-forge"],
        [f"postgresql {major_version}.*"],
        gateway=Gateway(cache_dir=prefix.parent / "repodata"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=prefix.parent / "packages", show_progress=False)
