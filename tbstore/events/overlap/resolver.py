"""Decides what happens to each candidate segment, and applies that to the batches."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import numpy as np

from tbstore.db.copy import encode_binary_rows
from tbstore.events.options import WritePolicy
from tbstore.events.overlap.comparison import ComparedBatch, Comparison
from tbstore.events.overlap.decision import Action, Decision, InputStatistics, OverlapDecider, check_removal
from tbstore.events.overlap.evidence import MatchSummary
from tbstore.events.overlap.matching import Match
from tbstore.events.staging.arrays import Columns, compute_group_indices, select_rows
from tbstore.events.staging.hashing import NO_EVENT_ID
from tbstore.utils.days import POSTGRES_EPOCH_DAY, from_day_number

DISCARD = -1  # In the column `duplicate_of`: the event is a duplicate that need not be stored.


@dataclass
class Plan:
    """The action for each candidate segment. Every array has shape (n_candidates,)."""

    is_compared: np.ndarray  # False where matches by time are coincidences.
    is_replaced: np.ndarray  # Its rows that the input lacks are superseded, from first_times to last_times.
    first_times: np.ndarray
    last_times: np.ndarray
    accepts_updates: np.ndarray  # The input's version of an event with a stored id supersedes it.
    # The input file that will reference it, or -1. Its repeated events then need no second copy.
    referencing_files: np.ndarray


def build_plan(
    comparison: Comparison, matches: MatchSummary, statistics: InputStatistics, policy: WritePolicy, load_id: int | None
) -> Plan:
    """Raise OverlapError if the evidence is ambiguous. `load_id` is that of the input, if it has one yet."""
    evidences = [overlap.evidence for overlap in matches.overlaps]
    if policy.table_coverage:
        first_day = policy.table_coverage.find_first_day(min((s.key.day for s in comparison.segments), default=None))
        decisions = [Decision(Action.REPLACE if e.day >= first_day else Action.MERGE) for e in evidences]
    else:
        decider = OverlapDecider(evidences, statistics, policy)
        same_load_policy = replace(policy, on_overlap="add", force=policy.force and policy.on_overlap == "add")
        decisions = []
        for overlap in matches.overlaps:
            is_same_load = overlap.file is not None and overlap.file.load_id == load_id
            decisions.append(decider.choose_action(overlap.evidence, same_load_policy if is_same_load else policy))
    if not (policy.force or policy.table_coverage):
        check_removal(evidences, decisions, policy)

    candidate_count = len(comparison.candidates)
    plan = Plan(
        is_compared=comparison.is_matched_by_id.copy(),
        is_replaced=np.zeros(candidate_count, bool),
        first_times=np.full(candidate_count, -np.inf),
        last_times=np.full(candidate_count, np.inf),
        accepts_updates=np.zeros(candidate_count, bool),
        referencing_files=np.full(candidate_count, -1),
    )
    files_by_day = {segment.key.day: segment.key.file_number for segment in comparison.segments}
    for overlap, decision in zip(matches.overlaps, decisions, strict=True):
        members = overlap.members
        is_replaced = decision.action is Action.REPLACE
        plan.is_compared[members] |= decision.action is not Action.ADD
        plan.is_replaced[members] = is_replaced
        plan.first_times[members] = decision.first_time
        plan.last_times[members] = decision.last_time
        plan.accepts_updates[members] = is_replaced or policy.on_overlap == "replace"
        if policy.table_coverage or decision.action is Action.ADD:
            continue
        files = matches.repeating_files[members]
        if is_replaced and not decision.keeps_edges:
            successor = overlap.file.successor if overlap.file else None
            default_file = files_by_day.get(overlap.evidence.day) if successor is None else successor
            is_unmatched = ~matches.has_matches[members]
            plan.referencing_files[members] = np.where(
                is_unmatched, -1 if default_file is None else default_file, files
            )
        else:
            plan.referencing_files[members] = np.where(matches.is_fully_repeated[members], files, -1)
    return plan


class Resolver:
    """Yields the events to store, and collects the stored events to supersede."""

    def __init__(
        self, comparison: Comparison, plan: Plan, policy: WritePolicy, source_load_ids: list[int], output_path: Path
    ) -> None:
        """`output_path` receives the events to supersede, in the format that `supersede_events` reads."""
        self.duplicate_events = 0
        self.replaced_events: Counter[date] = Counter()
        self.replaced_segment_ids: set[int] = set()
        self.current_events = np.zeros(len(comparison.segments), np.int64)  # (n_segments,), as is has_rows.
        self.has_rows = np.zeros(len(comparison.segments), bool)
        self._comparison = comparison
        self._plan = plan
        self._policy = policy
        self._source_load_ids = source_load_ids
        self._output_path = output_path
        self._load_ids = np.array([candidate.load_id for candidate in comparison.candidates], np.int32)
        output_path.touch()

    def resolve_batches(self) -> Iterator[Columns]:
        for batch in self._comparison.read_batches():
            events = batch.events
            self.duplicate_events += batch.repeated_id_events
            current_events = events["events"]
            if batch.stored:
                duplicate_of = np.zeros(len(events["user"]), np.int32)
                for stored, match in self._comparison.match_rows(batch, self._plan.is_compared):
                    self._resolve_match(stored, match, duplicate_of)
                self._resolve_external_matches(batch, duplicate_of)
                self.duplicate_events += int(events["events"][duplicate_of != 0].sum())
                # A table is read again on every run, so its duplicates need not be stored.
                is_stored = duplicate_of == 0 if self._policy.table_coverage else duplicate_of != DISCARD
                events = select_rows(events | {"duplicate_of": duplicate_of}, np.flatnonzero(is_stored))
                current_events = events["events"] * (events["duplicate_of"] == 0)
            self.has_rows[events["segment"]] = True
            self.current_events += np.bincount(events["segment"], current_events, len(self.has_rows)).astype(np.int64)
            yield events

    def _resolve_match(self, stored: Columns, match: Match, duplicate_of: np.ndarray) -> None:
        """Mark the duplicates in `duplicate_of`, shape (n_events,), and supersede the replaced `stored` rows."""
        plan = self._plan
        segments = stored["segment"]
        is_in_window = (stored["time"] > plan.first_times[segments]) & (stored["time"] < plan.last_times[segments])
        has_edges = np.isfinite(plan.first_times) | np.isfinite(plan.last_times)
        # The input can lack events of such a segment that stay, so it must not replace a row that it has only in part.
        is_protected = match.is_partial & (~plan.is_replaced | has_edges)[segments]
        is_missing = ~(match.is_matched | match.is_truncated)
        is_referenced = plan.referencing_files[segments] >= 0
        if stored["event_id"][0] == NO_EVENT_ID:
            keys, _ = compute_group_indices(stored["user"], stored["pair"], stored["day"])
            is_corrected = np.bincount(keys, match.has_other_sequence & plan.accepts_updates[segments])[keys] > 0
            is_identical = match.is_identical & ~is_corrected
            is_kept = is_identical | (np.bincount(keys, is_protected)[keys] > 0)
            is_referenced = np.bincount(keys, ~is_missing & ~is_referenced)[keys] == 0
            is_referenced &= is_identical
        else:
            is_kept = match.is_identical | ~plan.accepts_updates[segments]
        is_kept &= ~is_missing
        match.mark_input(is_kept, np.where(is_referenced, DISCARD, self._load_ids[segments]), duplicate_of)

        is_deleted = is_missing & plan.is_replaced[segments] & is_in_window & ~is_protected
        is_superseded = is_deleted | (~is_missing & ~is_kept)
        rows, _ = compute_group_indices(stored["user"], stored["pair"], segments)
        is_whole_row = np.bincount(rows, ~is_superseded)[rows] == 0
        event_ids = np.where(is_whole_row, NO_EVENT_ID, stored["event_id"])
        self._supersede_events(select_rows(stored | {"event_id": event_ids}, np.flatnonzero(is_superseded)))

    def _resolve_external_matches(self, batch: ComparedBatch, duplicate_of: np.ndarray) -> None:
        """Handle the ids that are stored under another day. A correction moves such an event to its new day."""
        if not batch.external_matches:
            return
        stored = batch.external_matches
        is_moved = np.isin(stored["load_id"], self._source_load_ids) & (self._policy.on_overlap == "replace")
        duplicate_of[stored["input_index"][~is_moved]] = stored["load_id"][~is_moved]
        moved = select_rows(stored, np.flatnonzero(is_moved))
        events = select_rows(batch.events, moved["input_index"])
        self._supersede_events(events | moved | {"user_key": self._comparison.get_user_keys(events)})

    def _supersede_events(self, stored: Columns) -> None:
        days, day_indices = np.unique(stored["day"], return_inverse=True)
        totals = np.bincount(day_indices, stored["events"]).astype(np.int64)
        self.replaced_events.update(dict(zip(map(from_day_number, days), totals.tolist(), strict=True)))
        self.replaced_segment_ids.update(np.unique(stored["segment_id"]).tolist())
        columns = [
            stored["segment_id"],
            stored["user_key"],
            stored["pair"],
            stored["day"] - np.int32(POSTGRES_EPOCH_DAY),
        ]
        with self._output_path.open("ab") as file:
            encode_binary_rows([*columns, stored["event_id"]]).tofile(file)
