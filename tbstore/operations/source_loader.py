"""Loads the new files or table rows of one scheduled source."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

from tbstore.db.connection import Connection
from tbstore.db.queries.events import sources
from tbstore.db.queries.events.sources import FileVersion
from tbstore.errors import LoadError, OverlapError
from tbstore.events import ledger
from tbstore.events.load import load_events
from tbstore.events.options import LoadOptions, TableCoverage, WritePolicy, build_load_options
from tbstore.events.readers.directories import find_files, select_data_files
from tbstore.events.readers.inputs import Input
from tbstore.events.summaries import LoadSummary
from tbstore.events.validation.rows import MIN_EVENT_DAY
from tbstore.operations.config import SINCE_PLACEHOLDER, SourceConfig
from tbstore.utils.days import parse_day
from tbstore.utils.progress import log

MIN_FILE_AGE_SECONDS = 2.0  # A file that was modified more recently may still be open for writing.


def _read_file_version(path: Path) -> FileVersion:
    metadata = path.stat()
    return FileVersion(metadata.st_size, metadata.st_mtime_ns)


def _find_new_files(
    connection: Connection, name: str, source: SourceConfig, base_directory: Path
) -> dict[Path, FileVersion]:
    """Return the new and modified files of `source` in order of path, up to the first that is still being written."""
    patterns = [source.files] if isinstance(source.files, str) else source.files or []
    paths = {path for pattern in patterns for path in find_files(Path(pattern).expanduser(), base_directory)}
    if source.bad_rows:
        paths.discard(base_directory / source.bad_rows)
    seen_files = sources.read_seen_files(connection, name, paths)
    if not paths and not sources.has_seen_files(connection, name):
        raise LoadError(f"There is no file at {', '.join(patterns)} in {base_directory}. Check `files`.")
    complete_paths = select_data_files([path for path in sorted(paths) if path.is_file()])
    versions = {path: _read_file_version(path) for path in complete_paths}
    new_files = {path: version for path, version in versions.items() if seen_files.get(path) != version}

    last_modified = max((version.modified_ns / 1e9 for version in new_files.values()), default=0)
    remaining_seconds = last_modified + MIN_FILE_AGE_SECONDS - time.time()
    time.sleep(min(MIN_FILE_AGE_SECONDS, max(0, remaining_seconds)))
    stable_files = {}
    for path, version in new_files.items():
        if _read_file_version(path) != version:
            log.warning("%s is still being written, and waits for the next run.", path)
            break
        stable_files[path] = version
    return stable_files


def _load_files(
    connection: Connection, files: dict[Path, FileVersion], options: LoadOptions, policy: WritePolicy
) -> Iterator[LoadSummary]:
    """Load `files` together, and bisect them if that fails. The result equals that of loading them one at a time."""
    try:
        summary = load_events(connection, Input(list(files)), options, policy)
    except LoadError as error:
        if len(files) == 1:
            if isinstance(error, OverlapError):
                raise OverlapError(f"{next(iter(files))}: {error}") from None
            raise
        entries = list(files.items())
        middle = len(entries) // 2
        for half in (entries[:middle], entries[middle:]):
            yield from _load_files(connection, dict(half), options, replace(policy, has_other_files=True))
        return
    sources.upsert_seen_files(connection, options.source, files)
    yield summary


def _load_table(
    connection: Connection, source: SourceConfig, options: LoadOptions, policy: WritePolicy, backfill_from: date | None
) -> LoadSummary:
    """Synchronize the last `source.late_days` days with the table or query, and add any other rows that it returns."""
    last_day = sources.read_last_loaded_day(connection, options.source)
    recent_from = last_day - timedelta(days=source.late_days - 1) if last_day else MIN_EVENT_DAY
    since = min(recent_from, backfill_from or date.max)
    first_day = parse_day(options.since or MIN_EVENT_DAY)
    complete_from = max(since, first_day) if SINCE_PLACEHOLDER in (source.query or "") else first_day
    coverage = TableCoverage(recent_from=max(recent_from, first_day), complete_from=complete_from)
    policy = replace(policy, on_overlap="replace", table_coverage=coverage)
    # The margin of two days covers any difference between the query's time zone and the store's.
    source_query = source.query and source.query.replace(SINCE_PLACEHOLDER, f"date '{since - timedelta(days=2)}'")
    return load_events(connection, Input(table=source.table, query=source_query), options, policy)


def load_source(
    connection: Connection, name: str, source: SourceConfig, base_directory: Path, backfill_from: date | None
) -> Iterator[LoadSummary]:
    """Yield a summary for each load of `source`. Stop at an invalid file, so that no later day is published first."""
    options = build_load_options(source=name, **source.options)
    ledger.declare_attributes(connection, options)
    bad_rows = source.bad_rows and base_directory / source.bad_rows
    policy = WritePolicy(source.on_overlap or "stop", source.force, bad_rows=bad_rows, is_scheduled=True)
    if source.files is None:
        yield _load_table(connection, source, options, policy, backfill_from)
        return
    files = _find_new_files(connection, name, source, base_directory)
    if files:
        yield from _load_files(connection, files, options, policy)
