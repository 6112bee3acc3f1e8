"""Replays the transaction log of a Delta Lake table, to find the data files of its latest version."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tbstore.errors import LoadError
from tbstore.events.readers.partitions import parse_partitions

LOG_DIRECTORY = "_delta_log"
COMMIT_PATTERN = re.compile(r"\d{20}\.json")
# A single file, one part of several, or a V2 checkpoint with a UUID.
CHECKPOINT_PATTERN = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.([-\w]{36}))?\.(?:parquet|json)")
ACTION_NAMES = ("add", "metaData", "protocol", "sidecar")  # A checkpoint's `remove` actions are only tombstones.
MAX_READER_VERSION = 3
# Column mapping and deletion vectors are rejected only if the table uses them.
READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
EXPORT_HINT = "Export the table to plain Parquet files with its own engine, and load those."

Action = dict[str, Any]


def _read_actions(path: Path) -> list[Action]:
    if path.suffix == ".json":
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    import pyarrow.parquet as pq

    columns = [name for name in pq.read_schema(path).names if name in ACTION_NAMES]
    with pq.ParquetFile(path) as checkpoint:
        return checkpoint.read(columns).to_pylist()


def _find_checkpoint(log_directory: Path) -> tuple[int, list[Path]]:
    """Return the version and the files of the latest checkpoint that has all its parts, or -1 and no files."""
    parts_by_checkpoint = defaultdict(list)
    for path in log_directory.iterdir():
        if match := CHECKPOINT_PATTERN.fullmatch(path.name):
            version, part_count, uuid = match.groups()
            parts_by_checkpoint[int(version), int(part_count or 1), uuid].append(path)
    complete_checkpoints = [
        (version, parts) for (version, part_count, _), parts in parts_by_checkpoint.items() if len(parts) == part_count
    ]
    return max(complete_checkpoints, default=(-1, []))


def _iterate_actions(log_directory: Path) -> Iterator[Action]:
    """Yield the actions of the latest checkpoint and of the later commits, in the order in which they apply."""
    checkpoint_version, parts = _find_checkpoint(log_directory)
    for part in parts:
        for action in _read_actions(part):
            yield action
            if sidecar := action.get("sidecar"):
                yield from _read_actions(log_directory / "_sidecars" / Path(unquote(sidecar["path"])).name)
    commits = sorted(
        path
        for path in log_directory.iterdir()
        if COMMIT_PATTERN.fullmatch(path.name) and int(path.stem) > checkpoint_version
    )
    for version, commit in enumerate(commits, start=checkpoint_version + 1):
        if int(commit.stem) != version:
            raise ValueError(f"its log lacks version {version}")
        # A commit that changes a deletion vector removes and adds one path, in any order.
        yield from sorted(_read_actions(commit), key=lambda action: not action.get("remove"))


def _validate_table(protocol: Action | None, metadata: Action | None) -> None:
    if not (protocol and metadata):
        raise ValueError("its log has no protocol or no metadata")
    if protocol["minReaderVersion"] > MAX_READER_VERSION:
        raise ValueError(f"it needs reader version {protocol['minReaderVersion']}")
    unsupported_features = set(protocol.get("readerFeatures") or ()) - READER_FEATURES
    if unsupported_features:
        raise ValueError(f"it uses {', '.join(sorted(unsupported_features))}")
    if dict(metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none") != "none":
        raise ValueError("it uses column mapping")


def _replay_log(table_directory: Path) -> set[Path]:
    additions: dict[str, Action] = {}
    protocol = None
    metadata = None
    for action in _iterate_actions(table_directory / LOG_DIRECTORY):
        protocol = action.get("protocol") or protocol
        metadata = action.get("metaData") or metadata
        if action.get("add"):
            additions[unquote(action["add"]["path"])] = action["add"]
        elif action.get("remove"):
            additions.pop(unquote(action["remove"]["path"]), None)
    _validate_table(protocol, metadata)
    for name, addition in additions.items():
        if addition.get("deletionVector"):
            raise ValueError("it has deletion vectors, so its files still contain deleted rows")
        if Path(name).is_absolute() or "://" in name:
            raise ValueError(f"it refers to {name}, outside its directory")
        if len(parse_partitions(name)) < len(addition.get("partitionValues") or ()):
            raise ValueError(f"the path {name} lacks its partition values")
    return {table_directory / name for name in additions}


def find_active_files(table_directory: Path) -> set[Path]:
    """Return the data files of the latest version. Raise LoadError if they alone do not determine the table's rows."""
    try:
        return _replay_log(table_directory)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"The Delta table {table_directory} cannot be read: {error}. {EXPORT_HINT}") from error
