"""Resolves input paths to data files, without the markers and the uncommitted or removed files of their writer.

The selection applies to lists of files too, because a shell expands a glob before tbstore sees it.
"""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from tbstore.errors import LoadError
from tbstore.events.readers import delta
from tbstore.utils.progress import format_count, log

STREAM_LOG_DIRECTORY = "_spark_metadata"
METADATA_DIRECTORY_PATTERN = re.compile(
    r"_(temporary|delta_log|change_data|spark_metadata|symlink_format_manifest|_MACOSX|_magic.*)"
    r"|\.(hive|spark)-staging.*"
)
METADATA_FILE_PATTERN = re.compile(
    r"_(SUCCESS|started_.*|committed_.*|(common_)?metadata)|.*_\$folder\$"  # Spark, Hadoop and S3
    r"|.*\.(crc|md5|sha\d+|done|metadata)|(md5|sha\d+)sums(\.txt)?"
    r"|.*manifest|(.*[-_.])?manifest\.json"
    r"|readme(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*"
    r"|.*\.(tmp|part|partial|crdownload|inprogress|_COPYING_)",  # Still being written.
    re.IGNORECASE,
)
TRANSACTION_ID_PATTERN = re.compile(r"-tid-(\d+)-")
GA4_TABLE_PATTERN = re.compile(r"(.*)events_(intraday_|fresh_)?(\d{8})")


def _is_hidden(relative_path: Path) -> bool:
    """Return whether Spark and Hive would ignore the file. A partition's key may begin with an underscore."""
    return any(part.startswith((".", "_", "~")) and "=" not in part for part in relative_path.parts)


def find_files(pattern: Path, base_directory: Path = Path()) -> list[Path]:
    """Return the files that match `pattern`: a file, a directory or a glob, relative to `base_directory`.

    Globs are expanded here because Python callers and scheduled runs have no shell.
    """
    matches = [base_directory / pattern]
    if not matches[0].exists():
        names = glob.glob(str(pattern.expanduser()), root_dir=base_directory, recursive=True)  # noqa: PTH207
        matches = [base_directory / name for name in names]
    paths: set[Path] = set()
    for match in matches:
        if match.is_dir():
            paths.update(
                path for path in match.rglob("*") if path.is_file() and not _is_hidden(path.relative_to(match))
            )
        else:
            paths.add(match)
    return sorted(paths)


def _is_metadata(path: Path) -> bool:
    is_in_metadata_directory = any(map(METADATA_DIRECTORY_PATTERN.fullmatch, path.parts[:-1]))
    return is_in_metadata_directory or bool(METADATA_FILE_PATTERN.fullmatch(path.name))


def _reject_unsupported_table(directory: Path, paths: Sequence[Path]) -> None:
    """Raise LoadError if `paths` are in a table at `directory` whose deleted rows cannot be identified."""
    has_iceberg_metadata = any(directory.glob("metadata/*.metadata.json*"))
    if has_iceberg_metadata and any(path.relative_to(directory).parts[0] in ("data", "metadata") for path in paths):
        table_format = "Iceberg"
    elif (directory / ".hoodie").is_dir():
        table_format = "Hudi"
    else:
        return
    raise LoadError(
        f"{directory} is an Apache {table_format} table, whose files include deleted and outdated rows. "
        + delta.EXPORT_HINT
    )


def _find_uncommitted_job_files(directory: Path, paths: Sequence[Path]) -> set[Path]:
    """Return the `paths` that Databricks' _started_ID and _committed_ID markers show as uncommitted or overwritten."""
    matches = {path: TRANSACTION_ID_PATTERN.search(path.name) for path in paths if path.parent == directory}
    if not matches:
        return set()
    added_names = set()
    removed_names = set()
    for marker in directory.glob("_committed_*"):
        commit = json.loads(marker.read_bytes())
        added_names.update(commit.get("added", ()))
        removed_names.update(commit.get("removed", ()))
    uncommitted_paths = {path for path in matches if path.name in removed_names}
    for path, match in matches.items():
        has_marker = match and any((directory / f"_{state}_{match[1]}").exists() for state in ("started", "committed"))
        if has_marker and path.name not in added_names:
            uncommitted_paths.add(path)
    return uncommitted_paths


def _read_stream_log(log_directory: Path) -> set[str]:
    """Return the names of the files that Spark Structured Streaming has committed."""
    names: set[str] = set()
    for path in log_directory.glob("[0-9]*"):
        _, *entries = path.read_bytes().splitlines()  # The first line is the version.
        names.update(Path(unquote(json.loads(entry)["path"])).name for entry in entries)
    return names


def _find_inactive_files(directory: Path, paths: Sequence[Path]) -> set[Path]:
    """Return those of `paths`, all below `directory`, that a commit log in `directory` excludes."""
    if (directory / delta.LOG_DIRECTORY).is_dir():
        active_paths = delta.find_active_files(directory)
        # A copy may have only some partitions, but each of those must be complete.
        directories = {path.parent for path in paths}
        for path in active_paths:
            if path.parent in directories and not path.exists():
                raise LoadError(f"The Delta table {directory} lacks its file {path.name}. Copy the table again.")
        return set(paths) - active_paths
    _reject_unsupported_table(directory, paths)
    try:
        if (directory / STREAM_LOG_DIRECTORY).is_dir():
            committed_names = _read_stream_log(directory / STREAM_LOG_DIRECTORY)
            return {path for path in paths if path.name not in committed_names}
        return _find_uncommitted_job_files(directory, paths)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(
            f"Spark's commit log in {directory} cannot be read: {error}. Check that its job finished."
        ) from error


def _find_superseded_ga4_files(paths: Sequence[Path]) -> set[Path]:
    """Return the files of GA4's provisional tables whose daily table, which has all their events, is in `paths`."""
    matches = {path: match for path in paths if (match := GA4_TABLE_PATTERN.match(str(path)))}
    daily_tables = {match.group(1, 3) for match in matches.values() if not match[2]}
    return {path for path, match in matches.items() if match[2] and match.group(1, 3) in daily_tables}


def select_data_files(paths: Sequence[Path]) -> list[Path]:
    """Return those of `paths` that hold current data, in their order."""
    resolved_paths = {path: path.parent.resolve() / path.name for path in paths if not _is_metadata(path)}
    metadata_paths = [path for path in paths if path not in resolved_paths]
    if metadata_paths:
        file_count = format_count(len(metadata_paths), "file")
        log.info("Ignoring %s of metadata or partial output, such as %s.", file_count, metadata_paths[0])
    paths_by_ancestor = defaultdict(list)
    for path in resolved_paths.values():
        for ancestor in path.parents:
            paths_by_ancestor[ancestor].append(path)
    excluded_paths: set[Path] = set()
    for directory, descendants in paths_by_ancestor.items():
        if os.access(directory, os.X_OK):
            excluded_paths |= _find_inactive_files(directory, descendants)
    if excluded_paths:
        log.info("Ignoring %s that a commit log excludes.", format_count(len(excluded_paths), "file"))
    superseded_paths = _find_superseded_ga4_files([*resolved_paths.values()])
    if superseded_paths:
        log.info("Ignoring %s: the daily table is given too.", format_count(len(superseded_paths), "GA4 intraday file"))
    excluded_paths |= superseded_paths
    return [path for path in paths if path in resolved_paths and resolved_paths[path] not in excluded_paths]


def expand_paths(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Expand the directories and globs in `paths`, where "-" is standard input, and select the data files."""
    expanded_paths = []
    values = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    for value in values:
        if not isinstance(value, str | os.PathLike):
            raise LoadError(f"Expected paths or a table; got {type(value).__name__}. Put records in a DataFrame.")
    patterns = list(map(Path, values))
    if not patterns:
        raise LoadError("No file was given to load.")
    for pattern in patterns:
        matches = [Path("/dev/stdin")] if str(pattern) == "-" else find_files(pattern)
        if not matches and not (pattern.is_dir() and METADATA_DIRECTORY_PATTERN.fullmatch(pattern.name)):
            raise LoadError(f"There is no file at {pattern}. Check the path.")
        expanded_paths += matches
    if len(patterns) == 1 and expanded_paths == patterns and _is_metadata(patterns[0]):
        return patterns  # A file that is named on its own is data, whatever its name.
    data_paths = select_data_files(expanded_paths)
    if not data_paths:
        raise LoadError(
            f"There is no data file at {patterns[0]}, only markers, or files that Spark has not committed "
            "or a Delta table has removed. Check that the export finished."
        )
    return data_paths
