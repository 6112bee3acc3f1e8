"""The rules that decide from overlap statistics whether the input adds to, repeats or replaces stored events."""

from dataclasses import dataclass
from datetime import date
from enum import Enum, auto
from math import inf

from tbstore.errors import OverlapError
from tbstore.events.options import WritePolicy
from tbstore.utils.progress import format_count

HIGH_SHARE = 0.8
MAJORITY_SHARE = 0.5
LOW_SHARE = 0.2
# Fewer matching rows than this can be a coincidence, such as identical lines of one order.
MIN_MATCHED_ROWS = 3
# Without a time of day, new events often match stored rows. A share of fewer events than this is not significant.
MIN_SAMPLE_EVENTS = 10
MAX_REMOVED_PER_ADDED_EVENT = 2
OPTIONS_HINT = (
    "Say {add} if these are further events, {replace} if they correct that day, "
    "or --source NAME if they come from elsewhere."
)
MANUAL_LOAD_HINT = (
    "Load this file by hand, with the source's name and options: `tbstore load FILE --source NAME --add --force` if "
    "these are further events, or `tbstore load FILE --source NAME --replace --force` if they correct that day."
)


class Relation(Enum):
    SAME_EVENTS = auto()
    NEW_EVENTS = auto()
    UNKNOWN = auto()


class Action(Enum):
    ADD = auto()  # Stored events stay, and all input events count.
    MERGE = auto()  # Stored events stay, and input events that repeat them are deduplicated.
    REPLACE = auto()  # As MERGE, but stored events that the input lacks are superseded.


@dataclass
class Evidence:
    """How the input compares with what one stored file holds for one day. Totals count events."""

    day: date
    file_name: str
    event_types: list[str]
    is_same_content: bool = False  # The input is this file, or begins with it.
    has_same_options: bool = False
    is_same_name: bool = False
    is_shared: bool = False  # A format 1 segment of several files.
    has_event_ids: bool = False
    file_has_other_days: bool = False
    # The input looks like a later or an earlier window over the log that this file was exported from.
    is_later_window: bool = False
    is_earlier_window: bool = False

    stored: int = 0
    repeated: float = 0  # Stored events that the input has too.
    unchanged: float = 0  # Repeated, in rows with an equal count and value.
    changed: float = 0  # In rows with an equal count and another value.
    matched_rows: float = 0
    contradicted: float = 0  # In unmatched rows, although the input has earlier events of their user and pair.
    partly_missing: float = 0  # Not repeated, in rows whose other events are.
    # Events of unmatched rows, by their time relative to first_match_time and last_match_time.
    missing_before: float = 0
    missing_between: float = 0
    missing_after: float = 0
    missing_at_edges: float = 0  # Those of missing_before and missing_after at exactly those two times.
    first_match_time: float = inf
    last_match_time: float = -inf
    starts_later: bool = False  # The input's first event of the day is after the file's.
    ends_earlier: bool = False

    input_events: int = 0  # Of this day and these event types.
    input_in_span: float = 0  # Those between the file's first and last event of the day.


@dataclass(frozen=True)
class InputStatistics:
    source: str
    events: int
    has_times: bool  # Whether any event has a time of day.
    has_new_days: bool


@dataclass(frozen=True)
class Decision:
    action: Action
    # With REPLACE, stored events at or outside these times lie beyond the input's window, and stay.
    first_time: float = -inf
    last_time: float = inf

    @property
    def keeps_edges(self) -> bool:
        return self.first_time > -inf or self.last_time < inf


def _compute_share(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0


def _classify_by_time(evidence: Evidence, repeated_on_day: float) -> Relation:
    """`repeated_on_day` counts the repeated events of all stored files of the day."""
    stored_share = evidence.repeated / evidence.stored
    input_share = _compute_share(evidence.repeated, evidence.input_in_span)
    day_share = _compute_share(repeated_on_day, evidence.input_events)
    if stored_share >= HIGH_SHARE:
        return Relation.SAME_EVENTS
    if evidence.matched_rows < MIN_MATCHED_ROWS:
        # A few rows are repeats only if they are the first or last of the file, where two windows meet.
        is_edge = not (evidence.missing_between or evidence.missing_at_edges) and not (
            evidence.missing_before and evidence.missing_after
        )
        is_supported = max(input_share, day_share) >= MAJORITY_SHARE or stored_share > LOW_SHARE
        is_supported &= evidence.contradicted <= LOW_SHARE * evidence.repeated
        return Relation.SAME_EVENTS if is_edge and is_supported else Relation.NEW_EVENTS
    missing_nearby = evidence.missing_between + evidence.missing_at_edges + evidence.partly_missing
    local_share = evidence.repeated / (evidence.repeated + max(missing_nearby, evidence.contradicted))
    if max(input_share, local_share) >= HIGH_SHARE:
        return Relation.SAME_EVENTS
    # Late rows, or the rest of an order that a file boundary split, can include a few identical lines.
    is_small_sample = evidence.matched_rows < MIN_SAMPLE_EVENTS or evidence.first_match_time == evidence.last_match_time
    if stored_share <= LOW_SHARE and (input_share < MAJORITY_SHARE or is_small_sample):
        return Relation.NEW_EVENTS
    # An export that was resharded repeats a part of each stored shard.
    return Relation.SAME_EVENTS if day_share >= HIGH_SHARE else Relation.UNKNOWN


def _classify_by_day(evidence: Evidence, policy: WritePolicy) -> Relation:
    """Without times of day, only equal counts distinguish a duplicate from a user's return to an item."""
    stored_share = evidence.repeated / evidence.stored
    is_small = evidence.stored < MIN_SAMPLE_EVENTS
    if not is_small and evidence.unchanged >= HIGH_SHARE * evidence.stored:
        return Relation.SAME_EVENTS
    is_subset = evidence.unchanged >= max(MIN_SAMPLE_EVENTS, HIGH_SHARE * evidence.input_events)
    is_subset |= evidence.is_same_name and evidence.repeated >= max(MIN_SAMPLE_EVENTS, evidence.input_events)
    if policy.on_overlap == "add":
        return Relation.UNKNOWN if is_subset or (stored_share == 1 and not is_small) else Relation.NEW_EVENTS
    if policy.on_overlap == "replace" and stored_share >= MAJORITY_SHARE:
        is_confirmed = is_small or stored_share == 1 or evidence.unchanged >= MAJORITY_SHARE * evidence.stored
        return Relation.SAME_EVENTS if is_confirmed else Relation.UNKNOWN
    return Relation.UNKNOWN if is_subset or stored_share > LOW_SHARE else Relation.NEW_EVENTS


class OverlapDecider:
    """Chooses an Action for each stored file and day. Raises OverlapError if the evidence is ambiguous."""

    def __init__(self, evidences: list[Evidence], statistics: InputStatistics, policy: WritePolicy) -> None:
        self._evidences = evidences
        self._statistics = statistics
        self._policy = policy
        self._by_day: dict[date, list[Evidence]] = {}
        for evidence in evidences:
            self._by_day.setdefault(evidence.day, []).append(evidence)
        self._relations = {id(evidence): self._classify_overlap(evidence) for evidence in evidences}
        self._repeated_days = {e.day for e in evidences if self._relations[id(e)] is Relation.SAME_EVENTS}
        events_in_spans = sum(max(e.input_in_span for e in same_day) for same_day in self._by_day.values())
        self._is_mostly_outside = events_in_spans <= MAJORITY_SHARE * statistics.events
        self._is_resent = sum(evidence.repeated for evidence in evidences) >= statistics.events
        self._has_predecessor = bool(self._repeated_days) or any(e.is_same_name or e.is_same_content for e in evidences)

    def _classify_overlap(self, evidence: Evidence) -> Relation:
        if evidence.is_same_content:
            return Relation.SAME_EVENTS
        if not evidence.repeated:
            return Relation.NEW_EVENTS
        if evidence.has_event_ids:
            return Relation.SAME_EVENTS
        if not self._statistics.has_times:
            return _classify_by_day(evidence, self._policy)
        return _classify_by_time(evidence, sum(other.repeated for other in self._by_day[evidence.day]))

    def choose_action(self, evidence: Evidence, policy: WritePolicy) -> Decision:
        """`policy` is the load's, except for files of the same load, which never replace each other."""
        relation = self._relations[id(evidence)]
        # As a key of a scheduled source, `force` applies to every file, and so must not override the evidence.
        if policy.force and policy.on_overlap == "add" and (relation is Relation.UNKNOWN or not policy.is_scheduled):
            return Decision(Action.ADD)
        if evidence.is_same_content:
            if policy.on_overlap == "stop" and not evidence.has_same_options:
                raise OverlapError(
                    f"The source {self._statistics.source!r} already holds the rows of {evidence.file_name}, read with "
                    "other options. Say --replace to read them with these, or --source NAME to keep both."
                )
            return Decision(Action.REPLACE)
        if relation is Relation.SAME_EVENTS:
            return self._choose_action_for_same_events(evidence, policy)
        if relation is Relation.NEW_EVENTS:
            return self._choose_action_for_new_events(evidence, policy)
        is_intended = evidence.is_same_name or not policy.is_scheduled
        is_correction = self._statistics.has_times and evidence.repeated >= MAJORITY_SHARE * evidence.stored
        if policy.on_overlap == "replace" and (is_intended or is_correction):
            return Decision(Action.REPLACE)
        raise self._build_error(evidence, policy)

    def _choose_action_for_same_events(self, evidence: Evidence, policy: WritePolicy) -> Decision:
        if policy.on_overlap == "add" or (policy.on_overlap == "stop" and evidence.has_event_ids):
            return Decision(Action.MERGE)
        if policy.on_overlap == "stop":
            is_truncated = evidence.starts_later or evidence.ends_earlier or evidence.missing_at_edges
            if evidence.changed or evidence.missing_between or (evidence.partly_missing and not is_truncated):
                raise self._build_error(evidence, policy)
            return Decision(Action.MERGE)

        is_intended = evidence.is_same_name or not policy.is_scheduled
        # Under another name, an unchanged part of a stored file is an outdated or truncated copy.
        is_copy = not is_intended and not evidence.changed
        # An edge is kept if most of what is missing lies beyond it. A correction removes events throughout the day.
        keeps_start = (
            (evidence.starts_later or evidence.missing_before > 0)
            and evidence.day == min(self._repeated_days)
            and (evidence.is_later_window or is_copy)
            and evidence.missing_before + evidence.partly_missing > evidence.missing_between
        )
        keeps_end = (
            (evidence.ends_earlier or evidence.missing_after > 0)
            and evidence.day == max(self._repeated_days)
            and (evidence.is_earlier_window or is_copy)
            and evidence.missing_after + evidence.partly_missing > evidence.missing_between
        )
        if policy.force and not policy.is_scheduled:
            return Decision(Action.REPLACE)
        kept_event_count = keeps_start * evidence.missing_before + keeps_end * evidence.missing_after
        kept_event_count += (keeps_start or keeps_end) * evidence.partly_missing
        if evidence.repeated >= (HIGH_SHARE if evidence.is_shared else MAJORITY_SHARE) * (
            evidence.stored - kept_event_count
        ):
            first_time = evidence.first_match_time if keeps_start else -inf
            return Decision(Action.REPLACE, first_time, evidence.last_match_time if keeps_end else inf)
        # A few rows with known ids are updates of those events, unless they overwrite the file.
        replaces_file = evidence.is_same_name or (is_intended and not evidence.has_event_ids and not evidence.is_shared)
        return Decision(Action.REPLACE if replaces_file and not self._is_continuation(evidence) else Action.MERGE)

    def _is_continuation(self, evidence: Evidence) -> bool:
        """Return whether the input mainly covers other days, and has few events on this one."""
        stored = sum(other.stored for other in self._by_day[evidence.day])
        is_minor = evidence.input_in_span <= MAJORITY_SHARE * stored or stored < MIN_SAMPLE_EVENTS
        return self._statistics.has_new_days and self._is_mostly_outside and is_minor

    def _choose_action_for_new_events(self, evidence: Evidence, policy: WritePolicy) -> Decision:
        is_manual_replace = policy.on_overlap == "replace" and not policy.is_scheduled
        if is_manual_replace and policy.force:
            is_other_file = self._has_predecessor and not evidence.is_same_name
            return Decision(Action.ADD if is_other_file else Action.REPLACE)
        if policy.on_overlap == "add" or evidence.day in self._repeated_days or self._is_continuation(evidence):
            return Decision(Action.ADD)

        stored = sum(other.stored for other in self._by_day[evidence.day])
        # The store has only a few rows of this day, from the file of the previous day.
        is_early = evidence.input_events >= MIN_SAMPLE_EVENTS and stored <= LOW_SHARE * evidence.input_events
        is_resent = self._is_resent and self._statistics.has_times and evidence.repeated > 0
        if policy.on_overlap == "stop":
            is_late = stored >= MIN_SAMPLE_EVENTS and evidence.input_events <= LOW_SHARE * stored
            if evidence.has_event_ids or is_early or (is_late and not is_resent):
                return Decision(Action.ADD)
            raise self._build_error(evidence, policy)
        if is_early and evidence.file_has_other_days:
            return Decision(Action.ADD)
        if evidence.is_same_name and not (policy.is_scheduled and self._is_mostly_outside):
            return Decision(Action.REPLACE)
        if policy.is_scheduled or evidence.has_event_ids or self._has_predecessor:
            return Decision(Action.MERGE if is_resent else Action.ADD)
        if stored < MIN_SAMPLE_EVENTS:
            return Decision(Action.REPLACE)
        raise self._build_error(evidence, policy)

    def _build_error(self, evidence: Evidence, policy: WritePolicy) -> OverlapError:
        relation = self._relations[id(evidence)]
        if relation is Relation.SAME_EVENTS:
            hint = "Say --replace if the input corrects them, or --add to keep those that it lacks."
        elif policy.is_scheduled and policy.on_overlap != "stop":
            hint = MANUAL_LOAD_HINT
        elif policy.is_scheduled or (relation is Relation.UNKNOWN and policy.on_overlap == "stop"):
            hint = OPTIONS_HINT.format(add="--add", replace="--replace")
        else:
            add = "--add" if relation is Relation.NEW_EVENTS else "--add --force"
            hint = OPTIONS_HINT.format(add=add, replace="--replace --force")
        return OverlapError(
            f"The source {self._statistics.source!r} already holds {format_count(evidence.stored, 'event')} "
            f"for {evidence.day} ({', '.join(map(repr, evidence.event_types))}) from {evidence.file_name}. "
            f"The input has {evidence.input_events:,} for that day, of which {evidence.repeated:,.0f} repeat them. "
            f"Nothing was changed.\n{hint}"
        )


def check_removal(evidences: list[Evidence], decisions: list[Decision], policy: WritePolicy) -> None:
    """Raise OverlapError if the replacement removes over MAX_REMOVED_PER_ADDED_EVENT events for each added one."""
    removed = 0.0
    added_by_day: dict[date, int] = {}
    for evidence, decision in zip(evidences, decisions, strict=True):
        if decision.action is Action.REPLACE:
            removed += evidence.stored - decision.keeps_edges * evidence.partly_missing
            removed -= (decision.first_time > -inf) * evidence.missing_before
            removed -= (decision.last_time < inf) * evidence.missing_after
            added_by_day[evidence.day] = max(evidence.input_events, added_by_day.get(evidence.day, 0))
    added = sum(added_by_day.values())
    if removed >= MIN_SAMPLE_EVENTS and removed > MAX_REMOVED_PER_ADDED_EVENT * added:
        hint = "Say --replace --force if it is, or --add to keep the stored events."
        raise OverlapError(
            f"The input would replace {format_count(round(removed), 'event')} with {added:,}, "
            f"from {min(added_by_day)} to {max(added_by_day)}. Nothing was changed.\n"
            f"Check that the export is complete. {MANUAL_LOAD_HINT if policy.is_scheduled else hint}"
        )
