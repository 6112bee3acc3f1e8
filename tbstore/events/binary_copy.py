"""Sums a batch of rows into daily counts, and encodes them in Postgres's binary COPY format."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbstore.db.copy import encode_binary_rows
from tbstore.errors import LoadError
from tbstore.events.staging.arrays import Columns, build_binary_array, select_rows, sort_groups, to_numpy
from tbstore.events.staging.hashing import NO_EVENT_ID, hash_columns, hash_strings
from tbstore.events.staging.sorting import COUNT_KEYS
from tbstore.events.validation.rows import MAX_EVENT_COUNT
from tbstore.utils.arrays import mark_run_starts
from tbstore.utils.days import DAY_MICROSECONDS, POSTGRES_EPOCH_DAY

EPOCH_MICROSECONDS = POSTGRES_EPOCH_DAY * DAY_MICROSECONDS
ELEMENT_OIDS = {
    "event_ids": 20,
    "event_times": 1184,
    "event_values": 701,
    "event_counts": 23,
    "event_attributes": 3802,
    "event_sequence": 1184,
}
JSONB_VERSION = 1
ARRAY_HEADER_BYTES = 20


class EncodedCounts(NamedTuple):
    month: np.datetime64
    column_names: list[str]
    rows: np.ndarray | memoryview


@dataclass
class EncodedBatch:
    counts: list[EncodedCounts] = field(default_factory=list)
    activity: memoryview | None = None
    users: memoryview | None = None
    event_id_filters: memoryview | None = None


def hash_event_details(rows: Columns, keep_events: bool) -> np.ndarray:
    """Hash each event's stored fields, shape (n_rows,). The sum over a daily count is its details_checksum."""
    columns = [rows["time"] + keep_events, rows["value"].view(np.int64), rows["events"]]
    if "event_id" in rows:
        columns.append(rows["event_id"])
    if "attributes" in rows:
        columns.append(hash_strings(rows["attributes"]))
    return hash_columns(*columns)


def hash_event_sequence(rows: Columns) -> np.ndarray:
    """Hash each row's time, value and count, shape (n_rows,). The sum over a daily count is its sequence_checksum."""
    return hash_columns(rows["time"], rows["value"].view(np.int64), rows["events"])


def check_daily_counts(rows: Columns) -> None:
    """Raise LoadError if `encode_batch` would."""
    if rows["events"].sum(dtype=np.int64) > MAX_EVENT_COUNT:
        _sum_daily_counts(*_sort_by_count(rows))


def _sort_by_count(rows: Columns) -> tuple[Columns, np.ndarray]:
    """Return the sorted `rows`, and the offset of each daily count in them, shape (n_counts,)."""
    order, starts = sort_groups(*(rows[name] for name in (*COUNT_KEYS, "duplicate_of") if name in rows))
    return select_rows(rows, order), starts


def _mark_varied_counts(rows: Columns, counts: Columns, starts: np.ndarray) -> np.ndarray:
    """Mark the `counts` whose rows differ in attributes, or in value per event from the count's mean.

    Equal values can differ from their mean by rounding.
    """
    is_varied = np.zeros(len(starts), bool)
    valued_rows = np.flatnonzero(rows["value"])  # If a zero differs from the mean, so does another row.
    count_indices = starts.searchsorted(valued_rows, "right") - 1
    means = counts["value"][count_indices] / counts["events"][count_indices]
    is_varied[count_indices[rows["value"][valued_rows] / rows["events"][valued_rows] != means]] = True
    if "attributes" in rows:
        differs_from_next = pc.not_equal(rows["attributes"][:-1], rows["attributes"][1:]).cast(pa.uint8())
        is_change = np.append(False, to_numpy(differs_from_next) != 0)
        is_change[starts] = False
        is_varied |= np.logical_or.reduceat(is_change, starts)
    return is_varied


def _sum_sequence_checksums(rows: Columns, sizes: np.ndarray, has_sequence: np.ndarray) -> np.ndarray:
    """Return the sequence_checksum of each count for which `has_sequence` is true, and 0 for the others."""
    checksums = np.zeros(len(sizes), np.int64)
    hashes = hash_event_sequence(select_rows(rows, np.flatnonzero(has_sequence.repeat(sizes))))
    sizes = sizes[has_sequence]
    checksums[has_sequence] = np.add.reduceat(hashes, sizes.cumsum() - sizes)
    return checksums


def _sum_daily_counts(rows: Columns, starts: np.ndarray) -> Columns:
    """Sum the sorted `rows` in groups that begin at `starts`, shape (n_counts,). `time` is that of the last event."""
    events = np.add.reduceat(rows["events"], starts, dtype=np.int64)
    if events.max() > MAX_EVENT_COUNT:
        raise LoadError(f"One user has over {MAX_EVENT_COUNT:,} events for one item in a day. Check --count.")
    return {key: rows[key][starts] for key in COUNT_KEYS} | {
        "events": events.astype(np.int32),
        "value": np.add.reduceat(rows["value"], starts),
        "time": np.maximum.reduceat(rows["time"], starts),
    }


def _to_binary_array(rows: np.ndarray) -> pa.Array:
    """Return the bytes of each element of the vector `rows`, or of each row of the matrix `rows`."""
    return build_binary_array(np.full(len(rows), rows[:1].nbytes), rows.reshape(-1).view(np.uint8))


def _concatenate_parts(parts: list[pa.Array]) -> memoryview:
    """Return the first value of each of `parts`, then the second of each, and so on, in one buffer."""
    no_separator = build_binary_array(np.zeros(1, int), b"")[0]
    _, offsets, content = pc.binary_join_element_wise(*parts, no_separator).buffers()
    return memoryview(content)[: np.frombuffer(offsets, np.int64)[len(parts[0])]]


def _encode_activity_bitmaps(keys: list[np.ndarray], day: np.ndarray) -> memoryview:
    """Encode one row for each run of equal `keys`: the keys, the last day, and a varbit of the active days.

    `keys` and `day` have shape (n_counts,), and are sorted by `keys`.
    """
    starts = np.flatnonzero(mark_run_starts(*keys))  # (n_bitmaps,)
    sizes = np.diff(starts, append=len(day))
    last_day = np.maximum.reduceat(day, starts)
    bit_lengths = last_day - np.minimum.reduceat(day, starts) + 1
    byte_lengths = (bit_lengths + 7) // 8
    offsets = np.concatenate([[0], np.cumsum(byte_lengths, dtype=np.int64)])
    bit_indices = np.repeat(last_day, sizes) - day  # (n_counts,): bit 0 is the last day.
    byte_indices = np.repeat(offsets[:-1], sizes) + (bit_indices >> 3)
    packed = np.zeros(offsets[-1], np.uint8)
    np.bitwise_or.at(packed, byte_indices, (128 >> (bit_indices & 7)).astype(np.uint8))

    # A varbit is its length in bits, then its bytes. So it is a fixed-width column with a longer field length.
    prefixes = encode_binary_rows(
        [*(key[starts] for key in keys), last_day - np.int32(POSTGRES_EPOCH_DAY), bit_lengths]
    )
    prefixes[f"length{len(keys) + 1}"] += byte_lengths
    return _concatenate_parts([_to_binary_array(prefixes), build_binary_array(byte_lengths, packed)])


def _encode_arrays(elements: np.ndarray | pa.Array, sizes: np.ndarray, element_oid: int) -> list[pa.Array]:
    """Encode a field of one-dimensional arrays of `sizes` consecutive `elements`. Return its headers and contents."""
    if isinstance(elements, np.ndarray):
        encoded = np.empty(len(elements), [("length", ">i4"), ("value", elements.dtype.newbyteorder(">"))])
        encoded["length"] = elements.itemsize
        encoded["value"] = elements
        content = encoded.view(np.uint8)
        byte_lengths = sizes * encoded.itemsize
    else:
        prefixes = np.empty(len(elements), [("length", ">i4"), ("version", "u1")])
        text_lengths = to_numpy(pc.binary_length(elements))
        prefixes["length"] = text_lengths + 1
        prefixes["version"] = JSONB_VERSION
        content = np.frombuffer(
            _concatenate_parts([_to_binary_array(prefixes), elements.cast(pa.large_binary())]), np.uint8
        )
        byte_lengths = np.add.reduceat(text_lengths + prefixes.itemsize, sizes.cumsum() - sizes, dtype=np.int64)
    # The field's length, the number of dimensions, the null flag, the element type, the size, the first subscript.
    headers = np.empty((len(sizes), 6), ">i4")  # (n_arrays, 6)
    headers[:] = (0, 1, 0, element_oid, 0, 1)
    headers[:, 0] = byte_lengths + ARRAY_HEADER_BYTES
    headers[:, 4] = sizes
    return [_to_binary_array(headers), build_binary_array(byte_lengths, content)]


def encode_rows(numbers: list[np.ndarray], strings: list[pa.Array], json_texts: pa.Array) -> memoryview:
    """Encode rows of fixed-width fields, then text fields, then one jsonb field, which is null for an empty string."""
    prefixes = encode_binary_rows(numbers)
    prefixes["fields"] += len(strings) + 1
    parts = [_to_binary_array(prefixes)]
    for column in strings:
        parts += [_to_binary_array(to_numpy(pc.binary_length(column)).astype(">i4")), column.cast(pa.large_binary())]
    json_lengths = to_numpy(pc.binary_length(json_texts))
    has_json = json_lengths > 0
    parts.append(_to_binary_array(np.where(has_json, json_lengths + 1, -1).astype(">i4")))
    parts.append(build_binary_array(has_json, np.full(has_json.sum(), JSONB_VERSION, np.uint8)))
    return _concatenate_parts([*parts, json_texts.cast(pa.large_binary())])


@dataclass(frozen=True)
class CountEncoder:
    user_keys: np.ndarray  # (n_users,), indexed by the column `user`.
    segment_ids: np.ndarray  # (n_segments,), indexed by the column `segment`, as is segment_days.
    segment_days: np.ndarray
    change_id: int
    has_details: bool
    keep_events: bool
    needs_times: bool  # A real-time view can split any count of several events.

    def encode_batch(self, rows: Columns) -> EncodedBatch:
        """Encode the rows of whole users. A row with a nonzero `duplicate_of` is stored as superseded by that load."""
        if not len(rows["user"]):
            return EncodedBatch()
        rows, starts = _sort_by_count(rows)
        sizes = np.diff(starts, append=len(rows["user"]))
        counts = _sum_daily_counts(rows, starts)
        days = self.segment_days[counts["segment"]]
        columns = {
            "user_key": self.user_keys[counts["user"]],
            "last_event_at": counts["time"] - EPOCH_MICROSECONDS,
            "value": counts["value"],
            "pair_key": counts["pair"],
            "day": days - np.int32(POSTGRES_EPOCH_DAY),
            "events": counts["events"],
            "segment_id": self.segment_ids[counts["segment"]],
        }
        optional_columns = {}
        has_column = {}
        is_current: np.ndarray | slice = slice(None)
        if "duplicate_of" in rows:
            optional_columns["superseded_by"] = rows["duplicate_of"][starts]
            optional_columns["removed_in"] = np.full(len(starts), self.change_id, np.int32)
            has_column = dict.fromkeys(optional_columns, optional_columns["superseded_by"] != 0)
            is_current = ~has_column["superseded_by"]

        batch = EncodedBatch()
        arrays: Columns = {}
        has_sequence = np.zeros(len(starts), bool)
        if not self.keep_events:
            has_sequence = counts["events"] > 1 if self.needs_times else _mark_varied_counts(rows, counts, starts)
        if self.has_details or has_sequence.any():
            arrays, has_array = self._select_arrays(rows, starts, has_sequence)
            has_column |= has_array
        if self.has_details:
            columns["details_checksum"] = np.add.reduceat(hash_event_details(rows, self.keep_events), starts)
            if "event_id" in rows:
                batch.event_id_filters = self._encode_filters(rows, int(days.max()))
        elif arrays:
            optional_columns["sequence_checksum"] = _sum_sequence_checksums(rows, sizes, has_sequence)
            has_column["sequence_checksum"] = has_sequence

        # Rows are grouped by month and by which columns are null, so that no null has to be encoded.
        months, month_indices = np.unique(self.segment_days.astype("M8[D]").astype("M8[M]"), return_inverse=True)
        groups = month_indices.astype(np.int32)[counts["segment"]]  # (n_counts,)
        for mask in has_column.values():
            groups = 2 * groups + mask
        for group in np.flatnonzero(np.bincount(groups)):
            is_member = groups == group
            member_rows = np.flatnonzero(is_member)
            non_null_names = [name for name, mask in has_column.items() if mask[member_rows[0]]]
            scalars = columns | {name: optional_columns[name] for name in non_null_names if name in optional_columns}
            encoded = encode_binary_rows(list(select_rows(scalars, member_rows).values()))
            content: np.ndarray | memoryview = encoded
            array_names = [name for name in non_null_names if name in arrays]
            if array_names:
                encoded["fields"] += len(array_names)
                elements = select_rows(
                    {name: arrays[name] for name in array_names}, np.flatnonzero(is_member.repeat(sizes))
                )
                parts = [_to_binary_array(encoded)]
                for name in array_names:
                    parts += _encode_arrays(elements[name], sizes[member_rows], ELEMENT_OIDS[name])
                content = _concatenate_parts(parts)
            month = months[month_indices[counts["segment"][member_rows[0]]]]
            batch.counts.append(EncodedCounts(month, [*scalars, *array_names], content))

        user_keys = columns["user_key"][is_current]
        pair_keys = counts["pair"][is_current]
        days = days[is_current]
        if len(days):
            batch.activity = _encode_activity_bitmaps([user_keys, pair_keys], days)
            batch.users = _encode_activity_bitmaps([user_keys], days)
        return batch

    def _select_arrays(
        self, rows: Columns, starts: np.ndarray, has_sequence: np.ndarray
    ) -> tuple[Columns, dict[str, np.ndarray]]:
        """Return the elements of each array column, and for which counts it is not null."""
        arrays = {"event_values": rows["value"], "event_counts": rows["events"].astype(np.int32, copy=False)}
        has_array = {
            "event_values": np.logical_or.reduceat(rows["value"] != 0, starts),
            "event_counts": np.logical_or.reduceat(rows["events"] != 1, starts),
        }
        if not self.has_details:
            has_array = {name: mask & has_sequence for name, mask in has_array.items()}
        if "event_id" in rows:
            arrays["event_ids"] = rows["event_id"]
            has_array["event_ids"] = rows["event_id"][starts] != NO_EVENT_ID
            has_array["event_counts"] |= ~has_array["event_ids"]  # So that tb.events has a row for each event.
        if self.keep_events:
            arrays["event_times"] = rows["time"] - EPOCH_MICROSECONDS
        else:
            arrays["event_sequence"] = rows["time"] - EPOCH_MICROSECONDS
            has_array["event_sequence"] = has_sequence
        if "attributes" in rows:
            arrays["event_attributes"] = rows["attributes"]
        return arrays, dict.fromkeys(arrays, np.ones(len(starts), bool)) | has_array

    def _encode_filters(self, rows: Columns, last_day: int) -> memoryview:
        """Encode an event id filter for each user in `rows`, which are sorted by user."""
        starts = np.flatnonzero(mark_run_starts(rows["user"]))
        byte_lengths = 4 * np.diff(starts, append=len(rows["user"]))
        last_days = np.full(len(starts), last_day - POSTGRES_EPOCH_DAY, np.int32)
        prefixes = encode_binary_rows([self.user_keys[rows["user"][starts]], last_days])
        prefixes["fields"] += 1
        hashes = rows["event_id"].astype(">i4").view(np.uint8)
        return _concatenate_parts(
            [
                _to_binary_array(prefixes),
                _to_binary_array(byte_lengths.astype(">i4")),
                build_binary_array(byte_lengths, hashes),
            ]
        )
