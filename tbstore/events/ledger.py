"""The rules of the load ledger: which files are already loaded, what a load records, and how it is undone."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from tbstore.db.connection import Connection, Transaction, acquire_write_lock
from tbstore.db.queries.events import loads
from tbstore.errors import LoadError, OverlapError, TbstoreError
from tbstore.events.options import LoadOptions, WritePolicy
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.inputs import get_file_identity
from tbstore.events.readers.partitions import find_conflicting_partitions
from tbstore.events.staging.stager import Segment

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

NumberedFiles = dict[int, tuple[EventFile, LoadOptions]]  # By the file's number in the load.


class FileHistory(NamedTuple):
    loaded_files: set[EventFile]  # To be skipped.
    replacing_loads: set[int]  # The loads that had replaced one of the files that are loaded again.


def _find_earlier_loads(
    connection: Connection, files: dict[EventFile, LoadOptions], is_value_inferred: bool
) -> dict[EventFile, tuple[int, list[int]]]:
    """Map each of `files` that was loaded before to its latest load, and the loads that replaced that one."""
    # The ledger can hold a partition's file without its suffix, as when it was loaded from within its directory.
    # It can also hold a file from before the name of its value column was inferred.
    lookups = [
        (file, digest, replace(options, value=value))
        for file, options in files.items()
        for digest in {file.digest, file.content_digest}
        for value in {options.value, None if is_value_inferred else options.value}
    ]
    digests = [digest for _, digest, _ in lookups]
    options_json = [options.to_json() for _, _, options in lookups]
    earlier_loads = {}
    for index, name, load_id, replaced_by in loads.find_earlier_loads(connection, digests, options_json):
        file, digest, _ = lookups[index]
        if digest == file.digest or not find_conflicting_partitions(file.name, name):
            earlier_loads[file] = (load_id, replaced_by)
    return earlier_loads


def read_file_history(
    connection: Connection, files: dict[EventFile, LoadOptions], policy: WritePolicy, *, is_value_inferred: bool
) -> FileHistory:
    """Find the files that were loaded before with the same content and options."""
    history = FileHistory(set(), set())
    earlier_loads = _find_earlier_loads(connection, files, is_value_inferred)
    if policy.table_coverage or not earlier_loads:
        return history
    source = next(iter(files.values())).source
    load_ids = [load_id for load_id, _ in earlier_loads.values()]
    latest_loads: dict[str | None, int] = {}
    for name, load_id in loads.find_later_files(connection, source, min(load_ids)).items():
        identity = get_file_identity(name)
        latest_loads[identity] = max(load_id, latest_loads.get(identity, 0))
    latest_loads.pop(None, None)
    for file, (load_id, replaced_by) in earlier_loads.items():
        is_restored = latest_loads.get(get_file_identity(file.name), 0) > load_id
        # If the input also names a later file, this one is an outdated export in the same directory.
        is_requested = replaced_by and not policy.is_scheduled and load_id == max(load_ids)
        if (is_restored or is_requested) and policy.on_overlap == "replace":
            history.replacing_loads.update(replaced_by)
        elif is_requested:
            raise OverlapError(
                f"Load {load_id} read {file.name}, and load {replaced_by[-1]} has replaced events of it, so adding "
                "the file would count it twice. Load it with --replace to restore them."
            )
        elif not is_restored:
            history.loaded_files.add(file)
    return history


def record_files(transaction: Transaction, load_id: int, files: NumberedFiles) -> None:
    records = [
        loads.FileRecord(number, file.name, file.digest, file.content.stat().st_size, options.to_json())
        for number, (file, options) in files.items()
    ]
    loads.insert_files(transaction, load_id, records)


def record_segments(transaction: Transaction, load_id: int, segments: list[Segment]) -> np.ndarray:
    """Insert `segments` with an event count of 0, and return their ids, shape (n_segments,)."""
    records = [
        loads.SegmentRecord(
            *segment.key,
            first_event_at=UNIX_EPOCH + timedelta(microseconds=segment.first_time),
            last_event_at=UNIX_EPOCH + timedelta(microseconds=segment.last_time),
        )
        for segment in segments
    ]
    return np.array(loads.insert_segments(transaction, load_id, records), np.int32)


def declare_attributes(connection: Connection, options: LoadOptions) -> None:
    """Declare the properties and measures of `options`. Raise LoadError if one is declared with the other kind."""
    kinds = options.attribute_kinds
    declared_kinds = loads.read_attribute_kinds(connection) if kinds else {}
    for name, kind in sorted(kinds.items()):
        if name not in declared_kinds:
            loads.insert_attribute(connection, name, kind)
        elif declared_kinds[name] != kind:
            raise LoadError(f"{name!r} is a {declared_kinds[name]} in this store. Give the {kind} another name.")


class UnloadSummary(NamedTuple):
    removed_events: int
    restored_events: int


def unload_events(connection: Connection, load_id: int) -> UnloadSummary:
    """Supersede what one load added, and restore what it had replaced."""
    with acquire_write_lock(connection) as transaction:
        if not loads.has_load(transaction, load_id):
            raise TbstoreError(f'There is no load {load_id}. List them with: tbstore sql "select * from tb.loads"')
        return UnloadSummary(*loads.revert_load(transaction, load_id))
