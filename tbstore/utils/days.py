"""Parses days and time zones, and converts days to and from day numbers, which count from 1970-01-01."""

from datetime import date, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tbstore.errors import TbstoreError

Day = date | str
EPOCH = date(1970, 1, 1)
POSTGRES_EPOCH_DAY = (date(2000, 1, 1) - EPOCH).days  # Postgres's binary formats count from this day.
DAY_MICROSECONDS = 86_400 * 10**6


def to_day_number(day: date) -> int:
    return (day - EPOCH).days


def from_day_number(number: int) -> date:
    return date.fromordinal(EPOCH.toordinal() + int(number))


def parse_day(day: Day) -> date:
    try:
        if hasattr(day, "dtype") and day.dtype.kind == "M":  # A numpy.datetime64.
            day = str(day.astype("datetime64[D]"))  # type: ignore[union-attr]
        return date(day.year, day.month, day.day) if isinstance(day, date) else date.fromisoformat(day)
    except (ValueError, TypeError):
        raise TbstoreError(f"{day!r} is not a day. Write it as YYYY-MM-DD.") from None


def parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise TbstoreError(f"{name!r} is not a time zone. Use a name such as UTC or Europe/London.") from None


def get_today(zone: str) -> date:
    return datetime.now(parse_zone(zone)).date()
