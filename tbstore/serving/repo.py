"""Writes a Feast repo for a store, and runs Feast's commands in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tbstore.db.connection import redact_password
from tbstore.errors import TbstoreError
from tbstore.utils.bundled import get_bundled_directory
from tbstore.utils.progress import log, track_progress

CONFIG_FILE = "feature_store.yaml"
TEMPLATE_FILES = (CONFIG_FILE, "features.py")
TEMPLATE_DB_SETTING = "env:TBSTORE_DB"


def _format_db_setting(location: str) -> str:
    if location != redact_password(location) and "://" in location:
        log.info("The URL has a password, so it is not written to %s. Set TBSTORE_DB wherever Feast runs.", CONFIG_FILE)
        return TEMPLATE_DB_SETTING
    # Feast expands $NAME before it parses the YAML.
    return json.dumps(location, ensure_ascii=False).replace("$", r"\x24")


def _check_repo_directory(directory: Path, contents_by_path: dict[Path, str]) -> None:
    """Raise an error if writing the repo would overwrite a file, or make Feast import an unrelated one."""
    if not (directory / CONFIG_FILE).exists():
        python_file = next(directory.rglob("*.py"), None)
        if python_file:
            raise TbstoreError(
                f"Feast would import the Python files in {directory}, such as {python_file.name}. "
                "Choose a new directory."
            )
    for path, content in contents_by_path.items():
        if path.exists() and path.read_text("utf-8") != content:
            raise TbstoreError(
                f"{path} exists with different content, and was not overwritten. "
                f"Run `feast apply` in {directory} to use it, or choose a new directory."
            )


def init_repo(location: str, directory: Path) -> Path:
    """Write a repo for the store at `location` into `directory`, apply it, and return its absolute path."""
    template_directory = get_bundled_directory("feature_repo")
    db_setting = _format_db_setting(location)
    contents_by_path = {
        directory / name: (template_directory / name).read_text("utf-8").replace(TEMPLATE_DB_SETTING, db_setting)
        for name in TEMPLATE_FILES
    }
    _check_repo_directory(directory, contents_by_path)
    directory.mkdir(parents=True, exist_ok=True)
    for path, content in contents_by_path.items():
        path.write_text(content, "utf-8")

    with track_progress("Applying the Feast repo"):
        run_feast(location, directory, "apply")
    return directory.resolve()


def run_feast(location: str, directory: Path, *arguments: str) -> None:
    """Run `feast ARGUMENTS` in a subprocess, because Feast imports the repo's files and changes the directory."""
    process = subprocess.run(
        [sys.executable, "-P", "-c", "from feast.cli.cli import cli; cli()", *arguments],
        cwd=directory,
        env=os.environ | {"TBSTORE_DB": location},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        last_line = (process.stderr or process.stdout).strip().rpartition("\n")[2]
        raise TbstoreError(f"`feast {arguments[0]}` failed in {directory}: {last_line}")
