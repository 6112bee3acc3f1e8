"""Reads a load's files into validated, dictionary-encoded rows on disk, before anything is written to the store."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tbstore.events.duckdb_utils import fetch_scalar
from tbstore.events.readers.scanner import Scanner
from tbstore.events.scratch import generate_scratch_path
from tbstore.events.staging import sorting
from tbstore.events.staging.arrays import Columns, compute_group_indices, select_rows, to_table
from tbstore.events.staging.chunks import Chunk, write_chunks
from tbstore.events.staging.dictionaries import IdDictionary
from tbstore.events.staging.hashing import NO_EVENT_ID
from tbstore.events.staging.scan import FileGroup, UnrepresentativeSampleError
from tbstore.events.staging.totals import find_total_numbers
from tbstore.events.validation import currencies, placeholders
from tbstore.events.validation.relation import Relation
from tbstore.events.validation.rows import (
    ERASED,
    EVENT,
    FILTERED,
    NO_USER,
    TOTAL,
    USER_STATUSES,
    ZERO_COUNT,
    DayLimits,
    RowValidator,
    build_invalid_id_predicate,
)
from tbstore.utils.days import EPOCH, from_day_number, to_day_number
from tbstore.utils.ids import normalize_event_type, normalize_event_user_id
from tbstore.utils.progress import ProgressCallback

INVALID_ID = 0  # Like the index of a failed check, this status is not negative.
THREAD_COUNT = 2
PREVIEW_ROW_COUNT = 10


class SegmentKey(NamedTuple):
    day: date
    event_type: str
    file_number: int
    has_event_ids: bool


@dataclass
class Segment:
    """The input's events of one file, event type and day. Events with an id and without one are separate segments."""

    key: SegmentKey
    events: int
    first_time: int  # Microseconds since 1970.
    last_time: int


class Stager:
    """Grouping and sorting strings is slow, so rows carry integers, and each distinct id is validated once.

    Call `read_files` for each group, then `validate_rows`, then `sort_rows`.
    """

    def __init__(self, scanner: Scanner, store_zone: str, limits: DayLimits, placeholder_ids: frozenset[str]) -> None:
        self.currencies: set[str] = set()  # The symbols and codes of the events that have a value.
        self.segments: list[Segment] = []  # Sorted by key. The column `segment` of the sorted rows is an index into it.
        self.row_counts: Counter[tuple[int, int]] = Counter()  # By file number and status.
        self.users = IdDictionary(scanner.database, scanner.scratch_directory, "users", ["tb_user"])
        self.pairs = IdDictionary(scanner.database, scanner.scratch_directory, "pairs", ["tb_event_type", "tb_item"])
        self._scanner = scanner
        self._database = scanner.database
        self._store_zone = store_zone
        self._limits = limits
        self._placeholder_ids = placeholder_ids
        self._validators: dict[int, tuple[FileGroup, Relation, RowValidator]] = {}
        self._chunks: list[Chunk] = []
        self._may_have_majority_user = False
        self._segments_with_values: set[SegmentKey] = set()
        self._segment_keys_by_chunk: dict[Path, list[SegmentKey]] = {}

    @property
    def event_row_count(self) -> int:
        return sum(count for (_, status), count in self.row_counts.items() if status == EVENT)

    def read_files(self, group: FileGroup, on_progress: ProgressCallback) -> None:
        files = list(group.files.values())
        # The rows of an unnested scan cannot be checked against the file's lines.
        if (group.options.unnest or group.options.preset) and group.layout.format == "csv":
            self._scanner.normalize_files(files, group.layout)

        def read_chunks(*, is_sampled: bool = True) -> list[Chunk]:
            relation = group.build_relation(self._database)
            validator = group.build_validator(relation, self._store_zone, self._limits, is_sampled=is_sampled)
            self._validators |= dict.fromkeys(group.files, (group, relation, validator))
            batches = group.stream_rows(relation, validator)
            chunks = []
            try:
                for chunk in write_chunks(batches, self.users, self.pairs, self._scanner.scratch_directory):
                    chunks.append(chunk)
                    on_progress(max(0.0, self._database.query_progress() / 100))
            except UnrepresentativeSampleError:
                for chunk in chunks:
                    chunk.path.unlink()
                return read_chunks(is_sampled=False)
            return chunks

        self._chunks += self._scanner.run_scan(
            files, group.layout, read_chunks, lambda chunks: sum(chunk.row_count for chunk in chunks)
        )

    def validate_rows(self, find_erased_users: Callable[[Iterable[pa.RecordBatch]], list[int]]) -> None:
        """Validate the ids, and compute `segments` and `row_counts`. `find_erased_users` maps ids to their numbers."""
        self._validate_ids(find_erased_users)
        if placeholders.NO_PLACEHOLDERS not in self._placeholder_ids:
            events = (self._split_valid_rows(chunk)[0] for chunk in self._chunks)
            self._user_statuses[find_total_numbers(self._database, events)] = TOTAL
        segments: dict[SegmentKey, Segment] = {}
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            for row_counts, chunk_segments in executor.map(self._summarize_chunk, self._chunks):
                self.row_counts.update(row_counts)
                for part in chunk_segments:
                    segment = segments.setdefault(part.key, Segment(part.key, 0, part.first_time, part.last_time))
                    segment.events += part.events
                    segment.first_time = min(segment.first_time, part.first_time)
                    segment.last_time = max(segment.last_time, part.last_time)
        self.segments = [segments[key] for key in sorted(segments)]
        if any(status >= 0 for _, status in self.row_counts):
            skipped_numbers = np.flatnonzero(np.isin(self._user_statuses, USER_STATUSES))
            self._database.register("skipped_numbers", to_table(number=skipped_numbers))
            self._database.execute(
                "CREATE OR REPLACE TABLE skipped_users AS FROM users WHERE number IN (FROM skipped_numbers)"
            )
        self.users.delete_unused_ids()
        self.pairs.delete_unused_ids()

    def _validate_ids(self, find_erased_users: Callable[[Iterable[pa.RecordBatch]], list[int]]) -> None:
        self.users.assign_numbers({"user_id": partial(normalize_event_user_id, placeholder_ids=self._placeholder_ids)})
        self.pairs.assign_numbers({"event_type": normalize_event_type, "item": placeholders.normalize_event_item})
        self._user_statuses = np.full(self.users.count, EVENT, np.int16)  # (n_raw_user_ids,)
        self._user_statuses[self.users.find_numbers(build_invalid_id_predicate("tb_user"))] = INVALID_ID
        self._user_statuses[self.users.find_numbers("user_id = ''")] = NO_USER
        storable_ids = self.users.read_batches("user_id", "user_id <> '' AND NOT contains(user_id, chr(0))")
        self._user_statuses[find_erased_users(storable_ids)] = ERASED
        self._is_invalid_pair = np.zeros(self.pairs.count, bool)  # (n_raw_pairs,)
        self._is_invalid_pair[self.pairs.find_numbers(build_invalid_id_predicate("tb_event_type", "tb_item"))] = True

    def _split_valid_rows(self, chunk: Chunk) -> tuple[Columns, Columns]:
        """Return the chunk's events, and the `file` and final `status` of its other rows."""
        rows = chunk.read_columns(self.users, self.pairs)
        user_status = self._user_statuses[rows["user"]]
        is_invalid_pair = self._is_invalid_pair[rows["pair"]]
        is_excluded = (rows["status"] != EVENT) | (user_status != EVENT) | is_invalid_pair
        excluded = np.flatnonzero(is_excluded)
        status = rows["status"][excluded]
        user_status = user_status[excluded]
        has_invalid_id = (user_status == INVALID_ID) | is_invalid_pair[excluded]
        status[np.isin(status, (EVENT, ZERO_COUNT)) & has_invalid_id] = INVALID_ID
        status = np.where(np.isin(user_status, USER_STATUSES) & (status != FILTERED), user_status, status)
        events = select_rows(rows, np.flatnonzero(~is_excluded)) if len(excluded) else rows
        return events, {"file": rows["file"][excluded], "status": status}

    def _summarize_chunk(self, chunk: Chunk) -> tuple[Counter[tuple[int, int]], list[Segment]]:
        """Return the chunk's row counts and segments. Mark its ids as used, and save each event's segment."""
        events, excluded = self._split_valid_rows(chunk)
        row_counts: Counter[tuple[int, int]] = Counter()
        if len(excluded["file"]):
            groups, representative_rows = compute_group_indices(excluded["file"], excluded["status"])
            keys = zip(
                excluded["file"][representative_rows].tolist(),
                excluded["status"][representative_rows].tolist(),
                strict=True,
            )
            row_counts.update(dict(zip(keys, np.bincount(groups).tolist(), strict=True)))
        if not len(events["file"]):
            return row_counts, []

        self.users.is_used[events["user"]] = True
        self.pairs.is_used[events["pair"]] = True
        if placeholders.may_have_majority(events["user"]):
            self._may_have_majority_user = True
        if "currency" in events:
            used_indices = np.flatnonzero(np.bincount(events["currency"]))
            self.currencies.update(currencies.parse_labels([chunk.currencies[index] for index in used_indices]))
        columns = [events["day"], events["event_type"], events["file"]]
        if "event_id" in events:
            columns.append(events["event_id"] != NO_EVENT_ID)
        groups, representative_rows = compute_group_indices(*columns)
        groups.tofile(chunk.path.with_suffix(".segments"))
        first_times = events["time"][representative_rows]
        last_times = events["time"][representative_rows]
        np.minimum.at(first_times, groups, events["time"])
        np.maximum.at(last_times, groups, events["time"])
        row_totals = np.bincount(groups)  # (n_chunk_segments,), as are the other totals and the times.
        event_totals = np.bincount(groups, events["events"]).astype(np.int64)
        key_columns = [column[representative_rows] for column in columns]
        segment_columns = [
            array.tolist() for array in [row_totals, event_totals, first_times, last_times, *key_columns]
        ]
        segments = []
        for values in zip(*segment_columns, strict=True):
            row_count, event_count, first_time, last_time, day, type_index, file_number, *has_id = values
            key = SegmentKey(from_day_number(day), chunk.event_types[type_index], file_number, any(has_id))
            segments.append(Segment(key, event_count, first_time, last_time))
            row_counts[file_number, EVENT] += row_count
        self._segment_keys_by_chunk[chunk.path] = [segment.key for segment in segments]
        groups_with_values = np.flatnonzero(np.bincount(groups[events["value"] != 0]))
        self._segments_with_values.update([segments[group].key for group in groups_with_values])
        return row_counts, segments

    def count_sentinel_rows(self) -> placeholders.SentinelCounts:
        is_sentinel = f"regexp_full_match(user_id, '{placeholders.SENTINEL_PATTERN}')"
        sentinels = dict(self._database.execute(f"SELECT number, user_id FROM users WHERE {is_sentinel}").fetchall())
        if not sentinels:
            return placeholders.SentinelCounts({}, 0)
        return placeholders.count_sentinel_rows(self._count_user_rows(), sentinels)

    def find_dominant_user(self) -> tuple[str, int] | None:
        """Return the id and the row count of a user who has most of the rows, and far more than any other."""
        if not self._may_have_majority_user:
            return None
        row_counts = self._count_user_rows()
        number = placeholders.find_dominant_user(row_counts)
        if number is None:
            return None
        user_id = fetch_scalar(self._database, f"SELECT user_id FROM users WHERE number = {number}")
        return user_id, int(row_counts[number])

    def _count_user_rows(self) -> np.ndarray:
        row_counts = np.zeros(self.users.count, np.int64)  # (n_raw_user_ids,)
        for chunk in self._chunks:
            events, _ = self._split_valid_rows(chunk)
            row_counts += np.bincount(events["user"], minlength=self.users.count)
        return row_counts

    def reject_bad_rows(self) -> None:
        for file_number in sorted({file_number for file_number, status in self.row_counts if status >= 0}):
            group, relation, validator = self._validators[file_number]
            group.reject_rows(relation, validator, group.files[file_number], self._scanner.bad_rows)

    def delete_chunks(self) -> None:
        for chunk in self._chunks:
            chunk.path.unlink(missing_ok=True)
            chunk.path.with_suffix(".segments").unlink(missing_ok=True)

    def build_count_preview(self) -> list[dict[str, Any]]:
        """Return the first daily counts of the input, for a dry run."""
        last_day = to_day_number(sorted({segment.key.day for segment in self.segments})[:PREVIEW_ROW_COUNT][-1])
        self._database.execute(
            "CREATE OR REPLACE TABLE preview_rows "
            "(user INT, pair INT, day INT, events INT, value DOUBLE, event_id BIGINT, time BIGINT, line BIGINT)"
        )
        for chunk in self._chunks:
            events, _ = self._split_valid_rows(chunk)
            events = {
                "event_id": np.full(len(events["day"]), NO_EVENT_ID),
                "line": np.zeros_like(events["time"]),
            } | events
            is_previewed = events["day"] <= last_day
            table = to_table(
                **{column: events[column][is_previewed] for column in self._database.table("preview_rows").columns}
            )
            self._database.from_arrow(table).insert_into("preview_rows")
        counts = self._database.sql(f"""
            SELECT user_id, event_type, item, DATE '{EPOCH}' + day AS day, sum(events)::BIGINT AS events,
                sum(value) AS value
            FROM (
                FROM (
                    SELECT *, rowid AS row_index,
                        dense_rank() OVER (PARTITION BY user, pair, event_id, time ORDER BY line) AS line_rank
                    FROM preview_rows
                )
                QUALIFY event_id = {NO_EVENT_ID}
                    OR row_number() OVER (PARTITION BY user, pair, event_id, line_rank ORDER BY row_index) = 1
            ) AS r
            JOIN users ON users.number = r.user JOIN pairs ON pairs.number = r.pair
            GROUP BY ALL ORDER BY day, user_id, event_type, item LIMIT {PREVIEW_ROW_COUNT}
        """)
        return counts.to_arrow_table().to_pylist()

    def sort_rows(self, user_ranks: np.ndarray, user_bounds: np.ndarray, *, aggregate: bool) -> Path:
        """Replace the chunks with one file from `write_batches`, and return its path.

        `user_ranks`, shape (n_raw_user_ids,), maps each user's number to its value in the column `user`.
        If `aggregate` is true, the rows of the segments that have no values may be summed into daily counts.
        """
        indices_by_key = {segment.key: index for index, segment in enumerate(self.segments)}
        has_lines = any(validator.has_field("line") for _, _, validator in self._validators.values())
        has_values = np.array([segment.key in self._segments_with_values for segment in self.segments])
        chunks = [chunk for chunk in self._chunks if chunk.path in self._segment_keys_by_chunk]
        fits_in_memory = sum(chunk.path.stat().st_size for chunk in chunks) <= sorting.MAX_IN_MEMORY_BYTES
        aggregate = aggregate and not (fits_in_memory or has_values.all())

        def convert_chunk(chunk: Chunk, first_row: int) -> pa.Table:
            rows, _ = self._split_valid_rows(chunk)
            keys = self._segment_keys_by_chunk[chunk.path]
            segment_indices = np.array([indices_by_key[key] for key in keys], np.int32)
            rows["segment"] = segment_indices[np.fromfile(chunk.path.with_suffix(".segments"), np.int32)]
            rows["user"] = user_ranks[rows["user"]]
            for column in ("file", "status", "day", "event_type", "currency"):
                rows.pop(column, None)
            if aggregate:
                rows["row_key"] = np.arange(first_row, first_row + len(rows["user"])) * has_values[rows["segment"]]
            if has_lines:
                rows.setdefault("line", np.zeros_like(rows["time"]))
            chunk.path.unlink()
            chunk.path.with_suffix(".segments").unlink()
            return to_table(**dict(sorted(rows.items())))  # All chunks must have one schema.

        first_rows = accumulate((chunk.row_count for chunk in chunks), initial=1)
        path = generate_scratch_path(self._scanner.scratch_directory)
        tables = map(convert_chunk, chunks, first_rows)
        if not fits_in_memory:
            with self._database.cursor() as cursor:
                sorting.write_batches(sorting.sort_in_database(cursor, tables, user_bounds, aggregate=aggregate), path)
        elif chunks:
            sorting.write_batches(sorting.partition_in_memory(tables, user_bounds), path)
        return path
