"""Pairs each batch of input events with the stored rows that it can overlap."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tbstore.db.connection import Connection
from tbstore.db.queries.events import counts, loads
from tbstore.events.binary_copy import EPOCH_MICROSECONDS, hash_event_details
from tbstore.events.event_ids import find_possible_duplicates
from tbstore.events.options import LoadOptions
from tbstore.events.overlap.candidates import StoredSegment
from tbstore.events.overlap.matching import Match, find_repeated_ids, hash_identities, match_by_id, match_by_time
from tbstore.events.scratch import generate_scratch_path
from tbstore.events.staging.arrays import Columns, select_rows
from tbstore.events.staging.hashing import NO_EVENT_ID
from tbstore.events.staging.sorting import Batches
from tbstore.events.staging.stager import Segment
from tbstore.utils.days import to_day_number


@dataclass
class ComparedBatch:
    events: Columns  # The input events, without those that repeat an id of the input.
    repeated_id_events: int
    stored: Columns  # Its column `segment` is an index into the candidates.
    external_matches: Columns  # From find_stored_events: the input events whose ids are stored outside the candidates.


class Comparison:
    """Call `fetch_stored_rows` once. After that, `read_batches` needs no connection."""

    def __init__(
        self,
        batches: Batches,
        segments: list[Segment],
        candidates: list[StoredSegment],
        options: LoadOptions,
        *,
        needs_times: bool,
    ) -> None:
        self.segments = segments
        self.candidates = candidates
        self.options = options
        self._batches = batches
        self._needs_times = needs_times
        self._paths: dict[int, Path] = {}
        # The segment arrays have shape (n_segments,), and the others (n_candidates,).
        self._segment_days = np.array([to_day_number(segment.key.day) for segment in segments], np.int32)
        self._last_time = max((segment.last_time for segment in segments), default=0)
        self._candidate_days = np.array([to_day_number(candidate.day) for candidate in candidates], np.int32)
        self._candidate_first_times = np.array([candidate.first_time for candidate in candidates], np.int64)
        self._candidate_ids = np.array([candidate.segment_id for candidate in candidates], np.int32)
        self.is_matched_by_id = np.array(
            [bool(options.event_id) and candidate.has_event_ids for candidate in candidates], bool
        )

    def _read_events(self, index: int) -> tuple[Columns, int]:
        """Return the events of batch `index` without those that repeat an id, and the number of events dropped."""
        events = self._batches.read_batch(index)
        if "event_id" not in events:
            return events, 0
        repeated = find_repeated_ids(events)
        if not len(repeated):
            return events, 0
        kept_rows = np.delete(np.arange(len(events["user"])), repeated)
        return select_rows(events, kept_rows), int(events["events"][repeated].sum())

    def _fetch_rows(self, connection: Connection, index: int, *, by_id: bool) -> Columns:
        selected = np.flatnonzero(self.is_matched_by_id == by_id)
        if not len(selected):
            return {name: np.empty(0, dtype) for name, dtype in (counts.STORED_ROW_DTYPES | {"time": "i8"}).items()}
        days = sorted({self.candidates[candidate_index].day for candidate_index in selected})
        user_keys = range(self._batches.key_bounds[index], self._batches.key_bounds[index + 1])
        rows = counts.fetch_stored_rows(connection, days, self._candidate_ids[selected], user_keys, per_event=by_id)
        return rows | {"time": rows["time"].view(np.int64) + EPOCH_MICROSECONDS}

    def fetch_stored_rows(self, connection: Connection, scratch_directory: Path) -> None:
        """Save the stored rows of each batch's range of user keys to a file."""
        has_ids = bool(self.options.event_id and self.segments)
        has_stored_ids = has_ids and loads.has_stored_event_ids(connection)
        for index in range(len(self._batches) if self.candidates or has_stored_ids else 0):
            parts = [self._fetch_rows(connection, index, by_id=by_id) for by_id in (False, True)]
            stored = {name: np.concatenate([part[name] for part in parts]) for name in counts.STORED_ROW_DTYPES}
            by_segment_id = self._candidate_ids.argsort()
            stored["segment"] = by_segment_id[
                self._candidate_ids.searchsorted(stored["segment_id"], sorter=by_segment_id)
            ]
            # A user who is not in the input gets a distinct negative index, and so matches nothing.
            distinct_keys, key_indices = np.unique(stored["user_key"], return_inverse=True)
            ranks = self._batches.user_keys.searchsorted(distinct_keys)
            is_in_input = np.append(self._batches.user_keys, 0)[ranks] == distinct_keys
            stored["user"] = np.where(is_in_input, ranks, -1 - np.arange(len(ranks)))[key_indices]
            external = self._find_external_matches(connection, index, stored) if has_stored_ids else {}
            self._paths[index] = generate_scratch_path(scratch_directory).with_suffix(".npz")
            arrays: Columns = stored | {f"external_{name}": array for name, array in external.items()}
            np.savez(self._paths[index], **arrays)

    def _find_external_matches(self, connection: Connection, index: int, stored: Columns) -> Columns:
        events, _ = self._read_events(index)
        is_in_candidates = np.isin(hash_identities(events), hash_identities(stored))
        unmatched = np.flatnonzero((events["event_id"] != NO_EVENT_ID) & ~is_in_candidates)
        user_keys = self.get_user_keys(events)
        event_ids = events["event_id"]
        rows = unmatched[find_possible_duplicates(connection, user_keys[unmatched], event_ids[unmatched])]
        return counts.find_stored_events(connection, rows, user_keys[rows], events["pair"][rows], event_ids[rows])

    def read_batches(self) -> Iterator[ComparedBatch]:
        for index in range(len(self._batches)):
            stored = {}
            external = {}
            if index in self._paths:
                with np.load(self._paths[index]) as arrays:
                    stored = {name: arrays[name] for name in arrays if not name.startswith("external_")}
                    external = {name.removeprefix("external_"): arrays[name] for name in arrays.keys() - stored.keys()}
            events, repeated_id_events = self._read_events(index)
            yield ComparedBatch(events, repeated_id_events, stored, external)

    def get_user_keys(self, events: Columns) -> np.ndarray:
        return self._batches.user_keys[events["user"]]

    def match_rows(self, batch: ComparedBatch, is_compared: np.ndarray) -> Iterator[tuple[Columns, Match]]:
        """Yield the stored rows that are matched by time, then those matched by id, each with their Match.

        Only the candidates for which `is_compared` is true are matched. It has shape (n_candidates,).
        """
        if not batch.stored or not is_compared[batch.stored["segment"]].any():
            return
        events = batch.events | {"day": self._segment_days[batch.events["segment"]]}
        has_details = self.options.has_details and len(events["day"])
        events["checksum"] = hash_event_details(events, self.options.keep_events) if has_details else events["time"] * 0
        events.setdefault("event_id", events["time"] * 0)
        for by_id in (False, True):
            is_selected = is_compared & (self.is_matched_by_id == by_id)
            stored = select_rows(batch.stored, np.flatnonzero(is_selected[batch.stored["segment"]]))
            stored["day"] = self._candidate_days[stored["segment"]]
            stored["first_time"] = self._candidate_first_times[stored["segment"]]
            if not len(stored["day"]):
                continue
            if by_id:
                yield stored, match_by_id(events, stored)
            else:
                yield stored, match_by_time(events, stored, self._last_time, needs_times=self._needs_times)
