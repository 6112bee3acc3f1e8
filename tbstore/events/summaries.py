"""The results of a load and a push."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from tbstore.utils.progress import format_count


def _format_skipped_rows(skipped_rows: dict[str, int]) -> list[str]:
    return [f"Skipped {format_count(row_count, 'row')}: {reason}." for reason, row_count in skipped_rows.items()]


@dataclass(repr=False)
class LoadSummary:
    """The result of `Store.load`.

    Attributes:
        load_id: The load's id in tb.loads, for `Store.unload`. None if no load was recorded, and in a dry run.
        files: The number of files read, excluding `skipped_files`. A frame, table or query counts as one.
        events: The number of new or changed events.
        users: The number of distinct users in the valid input rows.
        items: The number of distinct items in the valid input rows.
        days: The number of distinct days in the valid input rows, in the store's time zone.
        first_day: The first of those days, or None if there is none.
        last_day: The last of those days, or None if there is none.
        skipped_rows: The number of rows that were not loaded, by reason.
        skipped_files: The files that were already loaded with the same content and options.
        duplicate_events: The number of input events that repeat a stored event or another input event.
        replaced_events: The number of stored events that the load superseded.
        replaced_days: The number of days on which it superseded events.
        open_day: The source's first day that was loaded before it ended and is still incomplete, or None.
        notes: Data quality warnings and other messages.
        dry_run: Whether the store was left unchanged. The other fields then describe what a load would do.
        first_counts: In a dry run, the first 10 daily counts: user_id, event_type, item, day, events and value.
    """

    load_id: int | None = None
    files: int = 0
    events: int = 0
    users: int = 0
    items: int = 0
    days: int = 0
    first_day: date | None = None
    last_day: date | None = None
    skipped_rows: dict[str, int] = field(default_factory=dict)
    skipped_files: list[str] = field(default_factory=list)
    duplicate_events: int = 0
    replaced_events: int = 0
    replaced_days: int = 0
    open_day: date | None = None
    notes: list[str] = field(default_factory=list)
    dry_run: bool = False
    first_counts: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.events:
            lines = [f"Load {self.load_id}: no new events." if self.load_id else "Nothing was loaded."]
        else:
            prefix = "A dry run, which changed nothing. It would load" if self.dry_run else f"Load {self.load_id}:"
            lines = [
                f"{prefix} {format_count(self.events, 'event')}, {format_count(self.users, 'user')}, "
                f"{format_count(self.items, 'item')}, {format_count(self.days, 'day')} "
                f"({self.first_day} to {self.last_day}), from {format_count(self.files, 'file')}."
            ]
        lines += _format_skipped_rows(self.skipped_rows)
        if self.duplicate_events:
            lines.append(f"Deduplicated {format_count(self.duplicate_events, 'event')}.")
        if self.skipped_files:
            lines.append(f"Skipped {format_count(len(self.skipped_files), 'file')}: already loaded with these options.")
        if self.replaced_events:
            lines.append(
                f"{'Would replace' if self.dry_run else 'Replaced'} "
                f"{format_count(self.replaced_events, 'earlier event')} on {format_count(self.replaced_days, 'day')}."
            )
        if self.open_day:
            lines.append(
                f"{self.open_day} was loaded before it ended. It stays open until a later load covers it, "
                f"or you run `tbstore complete {self.open_day}` after it has ended."
            )
        return "\n".join(lines + self.notes)

    def __repr__(self) -> str:
        return str(self)


class BadRow(NamedTuple):
    """An invalid row of a push.

    Attributes:
        row_number: The row's position in the push, starting at 1.
        problem: The column, the value, and why it is invalid.
        row: The row's values by column.
    """

    row_number: int
    problem: str
    row: dict[str, Any]


@dataclass(repr=False)
class PushSummary:
    """The result of `Store.push`. Each input row is accepted, skipped or deduplicated.

    Attributes:
        accepted: The number of new events, which a later refresh loads.
        skipped: The number of rows that were not stored, including `bad_rows`.
        deduplicated: The number of events that repeat a stored event, a pending event or another input row.
        skipped_rows: `skipped` by reason.
        bad_rows: The invalid rows, if the push was called with `bad_rows`.
        ignored_columns: The input columns that are neither event fields nor declared properties or measures.
    """

    accepted: int = 0
    skipped: int = 0
    deduplicated: int = 0
    skipped_rows: dict[str, int] = field(default_factory=dict)
    bad_rows: list[BadRow] = field(default_factory=list)
    ignored_columns: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Accepted {format_count(self.accepted, 'event')}, and deduplicated {self.deduplicated:,}."]
        lines += _format_skipped_rows(self.skipped_rows)
        if self.ignored_columns:
            lines.append(f"Ignored the undeclared columns {', '.join(self.ignored_columns)}.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)
