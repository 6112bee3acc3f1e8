"""Finds the stored segments that an input can overlap, and the file that each is compared as a part of."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import date
from functools import cache, partial

from tbstore.db.connection import Connection
from tbstore.db.queries.events import loads
from tbstore.events.options import LoadOptions, WritePolicy
from tbstore.events.overlap.decision import LOW_SHARE
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.inputs import TABLE_PREFIX, get_file_identity
from tbstore.events.readers.partitions import get_dimensions
from tbstore.events.staging.stager import Segment

# With other values of these options, a load reads other rows of the same content.
ROW_SELECTION_OPTIONS = ("where", "since", "unnest")


@dataclass(eq=False)
class StoredFile:
    load_id: int
    name: str
    digest: str
    byte_count: int
    option_hashes: dict[str, str]
    segment_ids: list[int]
    first_day: date
    last_day: date
    first_time: int  # Microseconds since 1970.
    last_time: int
    successor: int | None = None  # The number of the input file that has its name or content.
    is_same_name: bool = False
    is_same_content: bool = False
    has_same_options: bool = False


@dataclass
class StoredSegment:
    segment_id: int
    load_id: int
    event_type: str
    day: date
    events: int
    has_event_ids: bool
    is_same_source: bool
    first_time: int  # MIN_TIME for format 1, which did not record it.
    last_time: int
    files: list[StoredFile] = field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        """Whether it holds the events of several files, which only format 1 segments can."""
        return self.first_time == loads.MIN_TIME and sum(file.load_id == self.load_id for file in self.files) > 1

    def select_file(self) -> StoredFile | None:
        """Return the file that the input is a new version of, or else the latest that references this segment."""
        return max(self.files, key=lambda file: (file.is_same_content, file.is_same_name, file.load_id), default=None)


def _compute_prefix_digests(file: EventFile, byte_counts: set[int]) -> dict[int, str]:
    digests = {}
    digest = hashlib.sha256()
    with file.content.open("rb") as stream:
        for byte_count in sorted(byte_counts):
            while block := stream.read(min(byte_count - stream.tell(), 1 << 20)):
                digest.update(block)
            digests[byte_count] = digest.hexdigest() + file.digest_suffix
    return digests


def _mark_predecessor_files(
    stored_files: list[StoredFile], file_number: int, file: EventFile, option_hashes: dict[str, str], days: set[date]
) -> None:
    """Mark the `stored_files` that `file`, which has events on `days`, is a new version of."""
    first_day = min(days, default=date.max)
    last_day = max(days, default=date.min)
    size = file.content.stat().st_size
    identity = get_file_identity(file.name)

    def has_same_row_selection(stored: StoredFile) -> bool:
        event_types = {stored.option_hashes.get("event_type"), option_hashes.get("event_type")} - {None}
        return len(event_types) < 2 and all(
            stored.option_hashes.get(key) == option_hashes.get(key) for key in ROW_SELECTION_OPTIONS
        )

    related_files = [
        stored
        for stored in stored_files
        if (stored.digest == file.digest or (stored.first_day <= last_day and stored.last_day >= first_day))
        and has_same_row_selection(stored)
    ]
    sizes = {stored.byte_count for stored in related_files if 0 < stored.byte_count < size}
    prefix_digests = _compute_prefix_digests(file, sizes)
    for stored in related_files:
        is_same_content = stored.digest in (file.digest, prefix_digests.get(stored.byte_count))
        is_same_name = identity is not None and identity == get_file_identity(stored.name)
        if (is_same_content or is_same_name) and not stored.is_same_content:
            stored.successor = file_number
            stored.has_same_options = stored.option_hashes == option_hashes
            stored.is_same_content = is_same_content
            stored.is_same_name = is_same_name


def _exclude_other_partitions(segments: list[StoredSegment], files: list[EventFile]) -> list[StoredSegment]:
    """Drop the `segments` of partitions that no input file is in: country=DE cannot repeat country=US."""
    input_dimensions = {frozenset(get_dimensions(file.digest).items()) for file in files}

    @cache
    def is_other_partition(digest: str) -> bool:
        stored = get_dimensions(digest)
        return all(any(stored.get(key, value) != value for key, value in pairs) for pairs in input_dimensions)

    return [
        segment
        for segment in segments
        if segment.has_event_ids or not segment.files or not all(is_other_partition(f.digest) for f in segment.files)
    ]


def find_candidates(
    connection: Connection,
    files: dict[int, tuple[EventFile, LoadOptions]],
    segments: list[Segment],
    policy: WritePolicy,
    replacing_loads: set[int],
) -> list[StoredSegment]:
    """Return the stored segments to compare with the input's `segments`, in order of day.

    `replacing_loads` had replaced one of `files`, and so count as versions of it.
    """
    options = next(iter(files.values()))[1]
    days_by_file: dict[int, set[date]] = defaultdict(set)
    for segment in segments:
        days_by_file[segment.key.file_number].add(segment.key.day)
    days = set().union(*days_by_file.values())
    stored_files = []
    if not policy.table_coverage:
        digests = [file.digest for file, _ in files.values()]
        file_records = loads.find_candidate_files(connection, options.source, sorted(days), digests)
        stored_files = [StoredFile(**record) for record in file_records]
    hash_options = cache(partial(loads.hash_options, connection))
    for file_number, (file, file_options) in files.items():
        if stored_files:
            option_hashes = hash_options(file_options.to_json())
            _mark_predecessor_files(stored_files, file_number, file, option_hashes, days_by_file[file_number])

    files_by_segment = defaultdict(list)
    for stored in stored_files:
        stored.is_same_name |= stored.load_id in replacing_loads
        for segment_id in stored.segment_ids:
            files_by_segment[segment_id].append(stored)
    is_table = next(iter(files.values()))[0].name.startswith(TABLE_PREFIX)
    first_day = None
    if policy.table_coverage:
        first_day = policy.table_coverage.find_first_day(min(days, default=None))
    elif is_table and days and policy.on_overlap == "replace":
        first_day = min(days)  # A table also replaces the days whose rows have all been deleted.
    segment_records = loads.find_candidate_segments(
        connection,
        options.source,
        sorted(days),
        first_day=first_day,
        segment_ids=[
            segment_id for stored in stored_files if stored.is_same_content for segment_id in stored.segment_ids
        ],
        has_event_ids=bool(options.event_id),
    )
    stored_segments = [
        StoredSegment(**record, files=files_by_segment[record["segment_id"]]) for record in segment_records
    ]
    stored_segments = _exclude_other_partitions(stored_segments, [file for file, _ in files.values()])
    input_type_days = {(segment.key.event_type, segment.key.day) for segment in segments}
    if policy.table_coverage:
        return [s for s in stored_segments if s.is_same_source or (s.event_type, s.day) in input_type_days]
    # For each file and day: its events of the types that the input has on that day, and of the other types.
    totals: Counter[tuple[StoredFile | None, date, bool]] = Counter()
    for stored_segment in stored_segments:
        is_covered = (stored_segment.event_type, stored_segment.day) in input_type_days
        totals[stored_segment.select_file(), stored_segment.day, is_covered] += stored_segment.events

    def is_candidate(segment: StoredSegment) -> bool:
        file = segment.select_file()
        if (segment.event_type, segment.day) in input_type_days:
            return True
        if file is None or file.successor is None or segment.is_shared:
            return False
        # A corrected file can lose a day's only purchase. A file with mostly other types is not a correction.
        is_minor = totals[file, segment.day, False] <= LOW_SHARE * totals[file, segment.day, True]
        return file.is_same_content or (policy.on_overlap == "replace" and (is_table or is_minor))

    return list(filter(is_candidate, stored_segments))
