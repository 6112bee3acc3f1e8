"""Matches one batch of input events with the stored rows of the same users.

A stored row keeps only its count, its value and the time of its last event. It is matched if the input has an event
of that user and pair at exactly that time. Where both sides have event ids, each stored event is matched by its id.
"""

from dataclasses import dataclass

import numpy as np

from tbstore.events.binary_copy import hash_event_sequence
from tbstore.events.staging.arrays import Columns, compute_group_indices
from tbstore.events.staging.hashing import NO_EVENT_ID, hash_columns
from tbstore.utils.days import DAY_MICROSECONDS

TIME_BITS = 38  # Three days in microseconds, which covers a day in any zone.


def pack_times(groups: np.ndarray, days: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return integers that sort by group and then by time. All times of a group must be on one day.

    The arguments and the result have shape (n_rows,).
    """
    offsets = np.clip(times - (days.astype(np.int64) - 1) * DAY_MICROSECONDS, 0, 2**TIME_BITS - 1)
    return groups.astype(np.int64) << TIME_BITS | offsets


def sum_ranges(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the sum of each values[start:stop], shape (n_ranges,). Differences of prefix sums would lose precision."""
    order = starts.argsort()  # So that the sums between the ranges, which are discarded, do not overlap.
    bounds = np.column_stack([starts[order], stops[order]]).ravel()
    sums = np.empty(len(starts), values.dtype)
    sums[order] = np.add.reduceat(np.append(values, values.dtype.type(0)), bounds)[::2] if len(starts) else 0
    return np.where(stops > starts, sums, 0)


def _sum_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum of `values` over its group."""
    sums = np.zeros(groups.max(initial=0) + 1, values.dtype)
    np.add.at(sums, groups, values)
    return sums[groups]


def _is_approximately_equal(values: np.ndarray, other_values: np.ndarray) -> np.ndarray:
    """Compare with a tolerance, because floating-point sums depend on the order of addition."""
    return np.isclose(values, other_values, rtol=1e-12, atol=1e-12)


@dataclass
class Match:
    """`order` has shape (n_input_events,). The other arrays have shape (n_stored,): one element for each stored row."""

    order: np.ndarray  # Indices of input events. starts and stops delimit ranges of it.
    starts: np.ndarray
    stops: np.ndarray
    is_matched: np.ndarray
    is_truncated: np.ndarray  # The input ends before the row's last event, and has earlier events that it may hold.
    is_contradicted: np.ndarray  # Neither, although the input has earlier events of the row's user, pair and day.
    repeated: np.ndarray  # How many of its events the input has.
    is_partial: np.ndarray  # The input has only some of the stored events of its user, pair and day.
    is_equal: np.ndarray  # Same count and value.
    is_changed: np.ndarray  # Same count, other value.
    is_identical: np.ndarray  # Equal, with the same details.
    has_other_sequence: np.ndarray  # The input's single values or times of its user, pair and day are not stored.

    def mark_input(self, selected: np.ndarray, labels: np.ndarray, output: np.ndarray) -> None:
        """Set `output` to the label of a `selected` stored row at each input event that it matched."""
        sizes = (self.stops - self.starts)[selected]
        positions = np.arange(sizes.sum()) + (self.starts[selected] + sizes - sizes.cumsum()).repeat(sizes)
        output[self.order[positions]] = labels[selected].repeat(sizes)


def _compare_sequences(
    rows: Columns, stored: Columns, starts: np.ndarray, stops: np.ndarray, needs_times: bool
) -> np.ndarray:
    """Mark the `stored` rows for which a load of rows[start:stop] would store another event_sequence."""
    if needs_times:
        needs_sequence = stored["events"] > 1
    else:
        values_per_event = rows["value"] / rows["events"]
        is_change = np.append(False, values_per_event[1:] != values_per_event[:-1]).astype(np.int64)
        needs_sequence = sum_ranges(is_change, np.minimum(starts + 1, stops), stops) > 0
    has_sequence = stored["sequence_checksum"] != 0
    if not has_sequence.any():
        return needs_sequence
    checksums = sum_ranges(hash_event_sequence(rows), starts, stops)
    return np.where(has_sequence, checksums != stored["sequence_checksum"], needs_sequence)


def match_by_time(events: Columns, stored: Columns, input_last_time: int, *, needs_times: bool) -> Match:
    """Match each `stored` row with the `events` between its segment's first_time and its own time.

    Both have the columns user, pair, day, time, events, value and checksum.
    """
    event_count = len(events["time"])
    keys, _ = compute_group_indices(*(np.append(events[name], stored[name]) for name in ("user", "pair", "day")))
    stored_keys = keys[event_count:]
    packed = pack_times(keys[:event_count], events["day"], events["time"])
    order = packed.argsort()
    packed = packed[order]
    counts = events["events"][order].astype(np.int64)
    values = events["value"][order]
    checksums = events["checksum"][order]

    packed_last = pack_times(stored_keys, stored["day"], stored["time"])
    starts = packed.searchsorted(pack_times(stored_keys, stored["day"], stored["first_time"]))
    stops = np.maximum(starts, packed.searchsorted(packed_last, "right"))
    input_counts = sum_ranges(counts, starts, stops)
    is_matched = (stops > starts) & (np.append(packed, -1)[stops - 1] == packed_last)
    is_truncated = (stops > starts) & (stored["time"] > input_last_time) & (input_counts < stored["events"])
    is_same_count = is_matched & (input_counts == stored["events"])
    is_equal = is_same_count & _is_approximately_equal(sum_ranges(values, starts, stops), stored["value"])
    sorted_rows = {"time": events["time"][order], "value": values, "events": counts}
    has_other_sequence = _compare_sequences(sorted_rows, stored, starts, stops, needs_times)
    has_other_sequence &= is_same_count & (stored["has_details"] == 0)

    # Several stored rows can hold the events of one user, pair and day. They are compared as a whole.
    is_used = is_matched | is_truncated
    # Shape (n_keys,): the range of sorted input events that any stored row of the key matched.
    key_starts = np.full(keys.max() + 1, event_count)
    key_stops = np.zeros(keys.max() + 1, np.int64)
    np.minimum.at(key_starts, stored_keys[is_used], starts[is_used])
    np.maximum.at(key_stops, stored_keys[is_used], stops[is_used])
    starts = np.where(is_used, key_starts[stored_keys], 0)
    stops = np.where(is_used, key_stops[stored_keys], 0)
    key_counts = _sum_by_group(stored_keys, is_used * stored["events"].astype(np.int64))
    count_difference = sum_ranges(counts, starts, stops) - key_counts
    key_values = _sum_by_group(stored_keys, is_used * stored["value"])
    is_key_equal = (
        is_matched & (count_difference == 0) & _is_approximately_equal(sum_ranges(values, starts, stops), key_values)
    )
    input_checksums = sum_ranges(checksums, starts, stops)
    key_checksums = _sum_by_group(stored_keys, is_used * stored["checksum"])
    has_same_details = (input_checksums == 0) | (input_checksums == key_checksums)
    is_equal |= is_key_equal
    return Match(
        order,
        starts,
        stops,
        is_matched,
        is_truncated,
        is_contradicted=~is_used & (input_counts > 0),
        repeated=is_used * np.minimum(input_counts, stored["events"]),
        is_partial=is_used & (count_difference < 0),
        is_equal=is_equal,
        is_changed=is_matched & ~is_equal & (is_same_count | (count_difference == 0)),
        is_identical=is_key_equal & has_same_details,
        has_other_sequence=_sum_by_group(stored_keys, has_other_sequence.astype(np.int64)) > 0,
    )


def hash_identities(rows: Columns) -> np.ndarray:
    """Hash each event's user, event type, item and id. The result has shape (n_rows,)."""
    return hash_columns(rows["user"], rows["pair"], rows["event_id"])


def match_by_id(events: Columns, stored: Columns) -> Match:
    """Match by event id. `stored` has a row for each event, with the `segment` and checksum of its daily count."""
    identities = hash_identities(events)
    order = identities.argsort()
    stored_identities = hash_identities(stored)
    by_identity = stored_identities.argsort()  # Searching in order is several times faster.
    starts = np.empty(len(by_identity), np.int64)
    starts[by_identity] = identities[order].searchsorted(stored_identities[by_identity])
    is_matched = np.append(identities[order], 0)[starts] == stored_identities
    matches = np.append(order, 0)[starts]

    def read_input(name: str) -> np.ndarray:
        return is_matched * np.append(events[name], events[name].dtype.type(0))[matches]

    is_equal = is_matched & (read_input("events") == stored["events"]) & (read_input("value") == stored["value"])
    rows, _ = compute_group_indices(stored["user"], stored["pair"], stored["segment"])
    matched_in_row = _sum_by_group(rows, is_matched.astype(np.int64))
    return Match(
        order,
        starts,
        starts + is_matched,
        is_matched,
        is_truncated=np.zeros(len(starts), bool),
        is_contradicted=np.zeros(len(starts), bool),
        repeated=is_matched * stored["events"],
        is_partial=~is_matched & (matched_in_row > 0),
        is_equal=is_equal,
        is_changed=is_matched & ~is_equal,
        is_identical=is_equal & (_sum_by_group(rows, read_input("checksum")) == stored["checksum"]),
        has_other_sequence=np.zeros(len(starts), bool),
    )


def find_repeated_ids(events: Columns) -> np.ndarray:
    """Return the indices of the events that repeat the identity of an earlier one in `events`."""
    identities = hash_identities(events)
    ordered = np.sort(identities[events["event_id"] != NO_EVENT_ID])
    repeated_identities = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated_identities):
        return np.empty(0, np.intp)
    rows = np.flatnonzero(np.isin(identities, repeated_identities))
    # The value breaks ties, so that the result does not depend on the order in which rows were scanned.
    rows = rows[np.lexsort((events["value"][rows], events["segment"][rows], events["time"][rows], identities[rows]))]
    return rows[1:][identities[rows[1:]] == identities[rows[:-1]]]
