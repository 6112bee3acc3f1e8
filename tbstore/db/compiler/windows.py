"""Durations, and the SQL for the bounds of a window."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tbstore.db.compiler.terms import quote_literal
from tbstore.errors import DefinitionError

ALL_HISTORY = "all"
MAX_DURATION_DAYS = 36_500
SECONDS_BY_UNIT = {"m": 60, "h": 3600, "d": 86_400}


class Duration(NamedTuple):
    length: int
    unit: str

    @property
    def seconds(self) -> int:
        return self.length * SECONDS_BY_UNIT[self.unit]

    @property
    def days(self) -> int:
        """Rounded up."""
        return -(-self.seconds // SECONDS_BY_UNIT["d"])


NO_OFFSET = Duration(0, "d")


def parse_duration(text: str, *, is_realtime: bool) -> Duration:
    match = re.fullmatch(r"([1-9][0-9]{0,8})([mhd])", text)
    if match is None:
        raise DefinitionError(f'{text!r} is not a duration. Write a positive whole number of days, such as "30d"')
    duration = Duration(int(match[1]), match[2])
    if duration.unit != "d" and not is_realtime:
        unit_name = "minutes" if duration.unit == "m" else "hours"
        raise DefinitionError(f'{text!r} is in {unit_name}, which needs realtime = true. Days are written as "30d"')
    if duration.days > MAX_DURATION_DAYS:
        raise DefinitionError(f"{text!r} is longer than the limit of {MAX_DURATION_DAYS:,} days")
    return duration


class DayRange(NamedTuple):
    """SQL for a window in days that is known only at run time: the `length` ages above `offset`."""

    length: str
    offset: str | None = None


class Window(NamedTuple):
    """SQL for a start that is included, or None for all history, and an end that is excluded."""

    start: str | None
    end: str


@dataclass(frozen=True)
class ReadTime:
    """The SQL expression `as_of`: a date, or a timestamptz if `zone` is set, as it is for a real-time view."""

    as_of: str
    zone: str | None

    @property
    def day(self) -> str:
        return self.as_of if self.zone is None else self._convert_to_day(self.as_of)

    def build_day_start(self, day: str) -> str:
        return day if self.zone is None else f"(({day})::timestamp AT TIME ZONE {self.quote_zone()})"

    def build_window(self, length: Duration | None, offset: Duration) -> Window:
        end = self._subtract_duration(self.as_of, offset)
        if length is None:
            return Window(None, end)
        if length.unit != "d":
            return Window(self._subtract_duration(end, length), end)
        end_day = end if self.zone is None else self._convert_to_day(end)
        return Window(self.build_day_start(f"({end_day} - {length.length})"), end)

    def build_day_window(self, days: DayRange) -> Window:
        end_day = self.day if days.offset is None else f"({self.day} - {days.offset})"
        end = self.as_of if days.offset is None else self.build_day_start(end_day)
        return Window(self.build_day_start(f"({end_day} - {days.length})"), end)

    def _subtract_duration(self, time: str, duration: Duration) -> str:
        if duration == NO_OFFSET:
            return time
        if self.zone is None:
            return f"({time} - {duration.length})"
        if duration.unit != "d":
            return f"({time} - interval '{duration.seconds} seconds')"
        zone = self.quote_zone()  # A day is not always 24 hours.
        return f"((({time} AT TIME ZONE {zone}) - interval '{duration.length} days') AT TIME ZONE {zone})"

    def _convert_to_day(self, time: str) -> str:
        return f"({time} AT TIME ZONE {self.quote_zone()})::date"

    def quote_zone(self) -> str:
        """The colon keeps AT TIME ZONE from reading a name such as CET as a fixed offset."""
        return quote_literal(f":{self.zone}")
