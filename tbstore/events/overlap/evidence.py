"""Sums the matches of all batches into the evidence for each stored file and day."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np

from tbstore.db.queries.events.loads import MAX_TIME, MIN_TIME
from tbstore.events.overlap.candidates import StoredFile, StoredSegment
from tbstore.events.overlap.comparison import Comparison
from tbstore.events.overlap.decision import Evidence
from tbstore.events.overlap.matching import pack_times, sum_ranges
from tbstore.events.scratch import generate_scratch_path
from tbstore.events.staging.arrays import Columns
from tbstore.events.staging.stager import Segment
from tbstore.utils.days import to_day_number

TOTAL_NAMES = (
    "repeated",
    "unchanged",
    "changed",
    "contradicted",
    "matched_rows",
    "partly_missing",
    "truncated_events",
    "truncated_rows",
    "truncated_missing",
)
UNMATCHED_BATCH_SIZE = 1_000_000
UNMATCHED_ROW_DTYPE = np.dtype([("segment", "i4"), ("events", "i4"), ("time", "i8")])


@dataclass
class Overlap:
    """The candidates that one stored file references on one day."""

    evidence: Evidence
    file: StoredFile | None
    members: list[int]  # Indices into the candidates.


@dataclass
class MatchSummary:
    overlaps: list[Overlap]
    # Shape (n_candidates,): whether the input repeats any or all of it, and the only input file that does, or -1.
    has_matches: np.ndarray
    is_fully_repeated: np.ndarray
    repeating_files: np.ndarray


def _build_initial_evidence(
    members: list[StoredSegment], file: StoredFile | None, same_day: list[Segment], segments: list[Segment]
) -> Evidence:
    """Return the ledger's evidence about `members`. `same_day` are the input's `segments` of their day."""
    event_types = {member.event_type for member in members}
    same_type_segments = [segment for segment in same_day if segment.key.event_type in event_types]
    evidence = Evidence(
        members[0].day,
        file.name if file else "an earlier load",
        sorted(event_types),
        is_shared=any(member.is_shared for member in members),
        stored=sum(member.events for member in members),
        input_events=sum(segment.events for segment in same_type_segments),
    )
    if same_type_segments:
        evidence.starts_later = min(s.first_time for s in same_type_segments) > min(
            member.first_time for member in members
        )
        evidence.ends_earlier = max(s.last_time for s in same_type_segments) < max(
            member.last_time for member in members
        )
    if file and segments:
        first_day = segments[0].key.day
        last_day = segments[-1].key.day
        first_time = min(segment.first_time for segment in segments if segment.key.day == first_day)
        last_time = max(segment.last_time for segment in segments if segment.key.day == last_day)
        # A window that gained no events ends where the last one did, but has dropped its earlier days.
        evidence.is_later_window = last_time > file.last_time or (
            last_time == file.last_time and first_day > file.first_day
        )
        evidence.is_earlier_window = first_time < file.first_time and last_time < file.last_time
        evidence.file_has_other_days = file.first_day < file.last_day
    if file and not evidence.is_shared:
        evidence.is_same_content = file.is_same_content
        evidence.is_same_name = file.is_same_name
        evidence.has_same_options = file.has_same_options
    return evidence


def _group_candidates(comparison: Comparison) -> list[Overlap]:
    members_by_key: dict[tuple[StoredFile | None, date], list[int]] = defaultdict(list)
    for index, candidate in enumerate(comparison.candidates):
        if candidate.is_same_source:
            members_by_key[candidate.select_file(), candidate.day].append(index)
    segments_by_day: dict[date, list[Segment]] = defaultdict(list)
    for segment in comparison.segments:
        segments_by_day[segment.key.day].append(segment)
    days = sorted(segments_by_day)
    edge_segments = [segment for day in {*days[:1], *days[-1:]} for segment in segments_by_day[day]]
    edge_segments.sort(key=lambda segment: segment.key)
    overlaps = []
    for (file, day), members in members_by_key.items():
        stored = [comparison.candidates[index] for index in members]
        evidence = _build_initial_evidence(stored, file, segments_by_day[day], edge_segments)
        evidence.has_event_ids = bool(comparison.is_matched_by_id[members].any())
        overlaps.append(Overlap(evidence, file, members))
    return overlaps


class _SpanCounter:
    """Counts the input events between the first and the last stored event of each overlap, by event type."""

    def __init__(self, comparison: Comparison, overlaps: list[Overlap]) -> None:
        groups: dict[tuple[str, date], int] = {}
        keys = [(segment.key.event_type, segment.key.day) for segment in comparison.segments]
        self._segment_groups = np.array([groups.setdefault(key, len(groups)) for key in keys], np.int64)
        self._segment_days = np.array([to_day_number(day) for _, day in keys], np.int64)
        spans = []
        for index, overlap in enumerate(overlaps):
            members = [comparison.candidates[member] for member in overlap.members]
            first_time = min(m.first_time for m in members)
            last_time = max(m.last_time for m in members)
            for key in {(member.event_type, member.day) for member in members} & groups.keys():
                spans.append((index, groups[key], to_day_number(key[1]), first_time, last_time))
        # Each has shape (n_spans,).
        self._overlaps, span_groups, days, first_times, last_times = np.array(spans, np.int64).reshape(-1, 5).T
        self._span_starts = pack_times(span_groups, days, first_times)
        self._span_ends = pack_times(span_groups, days, last_times)
        self.totals = np.zeros(len(overlaps))  # (n_overlaps,)

    def add_events(self, events: Columns) -> None:
        segments = events["segment"]
        packed = pack_times(self._segment_groups[segments], self._segment_days[segments], events["time"])
        order = packed.argsort()
        starts = packed[order].searchsorted(self._span_starts)
        stops = packed[order].searchsorted(self._span_ends, "right")
        np.add.at(self.totals, self._overlaps, sum_ranges(events["events"][order].astype(np.int64), starts, stops))


def _count_missing_events(path: Path, overlaps: list[Overlap], candidate_count: int, *, has_times: bool) -> None:
    """Classify the unmatched rows in `path` by their time, relative to the matches of their overlap."""
    overlap_indices = np.full(candidate_count, len(overlaps))  # The extra index collects other sources' rows.
    for index, overlap in enumerate(overlaps):
        overlap_indices[overlap.members] = index
    first_times = np.array([*(overlap.evidence.first_match_time for overlap in overlaps), 0], float)
    last_times = np.array([*(overlap.evidence.last_match_time for overlap in overlaps), 0], float)
    totals = np.zeros((len(overlaps) + 1, 4))  # (n_overlaps + 1, 4): before, between, after, at the edges.
    with path.open("rb") as file:
        while len(rows := np.fromfile(file, UNMATCHED_ROW_DTYPE, UNMATCHED_BATCH_SIZE)):
            indices = overlap_indices[rows["segment"]]
            # An export can end between events of one instant, such as the lines of an order.
            is_before = rows["time"] <= first_times[indices]
            is_after = rows["time"] >= last_times[indices]
            position = np.where(is_before, 0, 1 + is_after) if has_times else np.ones_like(indices)
            np.add.at(totals, (indices, position), rows["events"])
            is_at_edge = (rows["time"] == first_times[indices]) | (rows["time"] == last_times[indices])
            np.add.at(totals, (indices, 3), rows["events"] * (is_at_edge & has_times))
    for overlap, missing in zip(overlaps, totals.tolist(), strict=False):
        evidence = overlap.evidence
        evidence.missing_before, evidence.missing_between, evidence.missing_after, evidence.missing_at_edges = missing


def collect_evidence(comparison: Comparison, scratch_directory: Path, *, has_times: bool) -> MatchSummary:
    """Match every batch of `comparison`, and sum the results for each stored file and day."""
    overlaps = _group_candidates(comparison)
    candidate_count = len(comparison.candidates)
    span_counter = _SpanCounter(comparison, overlaps)
    file_numbers = np.array([segment.key.file_number for segment in comparison.segments], np.int64)
    # These arrays have shape (n_candidates,).
    totals = {name: np.zeros(candidate_count) for name in TOTAL_NAMES}
    first_times = np.full(candidate_count, MAX_TIME)
    last_times = np.full(candidate_count, MIN_TIME)
    min_files = np.full(candidate_count, MAX_TIME)
    max_files = np.full(candidate_count, -1)
    unmatched_path = generate_scratch_path(scratch_directory)
    with unmatched_path.open("wb") as unmatched_file:
        for batch in comparison.read_batches() if candidate_count else ():
            span_counter.add_events(batch.events)
            for stored, match in comparison.match_rows(batch, np.ones(candidate_count, bool)):
                missing = stored["events"] - match.repeated
                is_unmatched = ~(match.is_matched | match.is_truncated | match.is_partial)
                weights = {
                    "repeated": match.is_matched * match.repeated,
                    "unchanged": match.is_equal * stored["events"],
                    "changed": match.is_changed * stored["events"],
                    "contradicted": match.is_contradicted * stored["events"],
                    "matched_rows": match.is_matched,
                    "partly_missing": ~(is_unmatched | match.is_truncated) * missing,
                    "truncated_events": match.is_truncated * match.repeated,
                    "truncated_rows": match.is_truncated,
                    "truncated_missing": match.is_truncated * missing,
                }
                for name in TOTAL_NAMES:
                    totals[name] += np.bincount(stored["segment"], weights[name], candidate_count)
                is_used = match.is_matched | match.is_truncated
                for inputs in (match.order[match.starts[is_used]], match.order[match.stops[is_used] - 1]):
                    segments = stored["segment"][is_used]
                    times = batch.events["time"][inputs]
                    np.minimum.at(first_times, segments, times)
                    np.maximum.at(last_times, segments, times)
                    np.minimum.at(min_files, segments, file_numbers[batch.events["segment"][inputs]])
                    np.maximum.at(max_files, segments, file_numbers[batch.events["segment"][inputs]])
                unmatched = np.empty(is_unmatched.sum(), UNMATCHED_ROW_DTYPE)
                for name in ("segment", "events", "time"):
                    unmatched[name] = stored[name][is_unmatched]
                unmatched.tofile(unmatched_file)

    for overlap, input_in_span in zip(overlaps, span_counter.totals.tolist(), strict=True):
        evidence = overlap.evidence
        sums = {name: float(totals[name][overlap.members].sum()) for name in TOTAL_NAMES}
        evidence.unchanged = sums["unchanged"]
        evidence.changed = sums["changed"]
        evidence.repeated = sums["repeated"]
        evidence.matched_rows = sums["matched_rows"]
        evidence.partly_missing = sums["partly_missing"] + sums["truncated_missing"]
        evidence.input_in_span = input_in_span
        evidence.contradicted = sums["contradicted"]
        first_time = min(comparison.candidates[member].first_time for member in overlap.members)
        # Events of truncated rows are evidence only if the input also starts with the file's first event of the day.
        if first_times[overlap.members].min() == first_time:
            evidence.repeated += sums["truncated_events"]
            evidence.matched_rows += sums["truncated_rows"]
        else:
            evidence.input_in_span = max(evidence.repeated, input_in_span - sums["truncated_events"])
        if evidence.repeated:
            evidence.first_match_time = int(first_times[overlap.members].min())
            evidence.last_match_time = int(last_times[overlap.members].max())
    _count_missing_events(unmatched_path, overlaps, candidate_count, has_times=has_times)
    is_fully_repeated = totals["repeated"] >= [candidate.events for candidate in comparison.candidates]
    return MatchSummary(overlaps, max_files >= 0, is_fully_repeated, np.where(min_files == max_files, max_files, -1))
