"""Finds the files of one input that can repeat each other's events."""

from collections import Counter
from datetime import date

import numpy as np

from tbstore.events.overlap.decision import HIGH_SHARE, LOW_SHARE
from tbstore.events.staging.arrays import compute_group_indices, select_rows
from tbstore.events.staging.hashing import hash_columns
from tbstore.events.staging.sorting import Batches
from tbstore.events.staging.stager import Segment


def find_shared_days(segments: list[Segment]) -> set[date]:
    """Return the days on which several files have events of one type, apart from events with ids."""
    file_counts = Counter(segment.key[:2] for segment in segments if not segment.key.has_event_ids)
    return {day for (day, _), file_count in file_counts.items() if file_count > 1}


def find_overlapping_files(batches: Batches, segments: list[Segment], *, has_times: bool) -> set[tuple[int, int]]:
    """Return (earlier, later) file numbers. A false positive costs only time, as the full comparison decides."""
    first_times, last_times = np.array([(segment.first_time, segment.last_time) for segment in segments]).T
    is_compared = np.array([not segment.key.has_event_ids for segment in segments])
    repeats: Counter[tuple[int, int]] = Counter()
    boundary_pairs: set[tuple[int, int]] = set()
    for index in range(len(batches)):
        rows = batches.read_batch(index)
        hashes = hash_columns(rows["user"], rows["pair"], rows["time"])
        order = hashes.argsort()
        # Keep only the rows whose user, pair and time occur more than once.
        equals_next = np.append(hashes[order][1:] == hashes[order][:-1], False)[: len(order)]
        duplicate_rows = order[equals_next | np.roll(equals_next, 1)]
        duplicate_rows = duplicate_rows[np.lexsort((rows["segment"][duplicate_rows], hashes[duplicate_rows]))]
        rows = select_rows({"hash": hashes, "segment": rows["segment"], "time": rows["time"]}, duplicate_rows)
        earlier = rows["segment"][:-1]
        later = rows["segment"][1:]
        is_repeat = (rows["hash"][:-1] == rows["hash"][1:]) & (earlier != later) & is_compared[earlier]
        earlier = earlier[is_repeat]
        later = later[is_repeat]
        times = rows["time"][1:][is_repeat]
        if len(times):
            groups, representative_rows = compute_group_indices(earlier, later)
            pairs = list(zip(earlier[representative_rows].tolist(), later[representative_rows].tolist(), strict=True))
            repeats.update(dict(zip(pairs, np.bincount(groups).tolist(), strict=True)))
            # Windows that overlap only briefly both have the last event of the one that ends first.
            is_boundary = times == np.minimum(last_times[earlier], last_times[later])
            is_boundary |= times == np.maximum(first_times[earlier], first_times[later])
            boundary_pairs.update(pairs[group] for group in np.unique(groups[is_boundary]))
    min_share = LOW_SHARE / 2 if has_times else HIGH_SHARE / 2
    return {
        (segments[earlier].key.file_number, segments[later].key.file_number)
        for (earlier, later), repeat_count in repeats.items()
        if (has_times and (earlier, later) in boundary_pairs)
        or repeat_count >= min_share * min(segments[earlier].events, segments[later].events)
    }


def group_files(file_numbers: list[int], overlapping_files: set[tuple[int, int]]) -> list[list[int]]:
    """Split `file_numbers` into consecutive groups, none of which holds two files that overlap."""
    latest_overlaps: dict[int, int] = {}
    for earlier, later in overlapping_files:
        latest_overlaps[later] = max(earlier, latest_overlaps.get(later, earlier))
    groups: list[list[int]] = []
    for number in file_numbers:
        if not groups or latest_overlaps.get(number, -1) >= groups[-1][0]:
            groups.append([])
        groups[-1].append(number)
    return groups
