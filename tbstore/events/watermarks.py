"""Watermarks: the last complete days. tb.watermarks derives them from the ledger and from the records made here."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Literal

from tbstore.db.connection import Connection, fetch_scalar
from tbstore.db.queries.events import sources
from tbstore.db.queries.settings import read_settings
from tbstore.errors import TbstoreError
from tbstore.utils.days import get_today, parse_zone

ONE_DAY = timedelta(days=1)
MAX_EMPTY_FILE_GAP = timedelta(days=7)  # A date in a name can be wrong, and says nothing of the days in between.
DATE_IN_NAME_PATTERN = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_/.]?(\d\d)[-_/.]?(\d\d)")


def read_watermark(connection: Connection, event_types: Sequence[str] | None = None) -> date | None:
    """Return the last day that is complete for all of `event_types`, or for the whole store."""
    return fetch_scalar(connection, "SELECT tb.watermark(%s::text[])", [list(event_types) if event_types else None])


def _read_latest_watermark(connection: Connection) -> date | None:
    return fetch_scalar(connection, "SELECT max(complete_through) FROM tb.watermarks")


def _build_unknown_source_error(connection: Connection, source: str | None) -> TbstoreError:
    names = ", ".join(sources.read_source_names(connection))
    return TbstoreError(f"There is no source {source!r}. The sources are: {names}" if names else "Nothing is loaded.")


def declare_complete(connection: Connection, day: date, source: str | None) -> None:
    """Declare `source`, or every source if it is None, complete through `day`."""
    zone = read_settings(connection).timezone
    if day >= get_today(zone):
        state = "ended" if day == get_today(zone) else "begun"
        raise TbstoreError(f"{day} has not {state} in {zone}, so it cannot be complete.")
    if not sources.update_declared_complete(connection, source, day):
        raise _build_unknown_source_error(connection, source)


def set_scheduled(connection: Connection, source: str, scheduled: bool) -> None:
    if not sources.update_scheduled(connection, source, scheduled):
        raise _build_unknown_source_error(connection, source)


def schedule_source(connection: Connection, source: str) -> None:
    """Mark `source` as scheduled, and create it if it has no load yet."""
    sources.upsert_scheduled_source(connection, source)


def _advance_source(
    connection: Connection, source: str, column: Literal["read_through", "empty_through"], day: date
) -> None:
    if not sources.advance_source_day(connection, source, column, day):
        raise _build_unknown_source_error(connection, source)


def record_table_read(connection: Connection, source: str, read_on: date) -> None:
    """Record that a table was read on `read_on`, so that the days before it are complete, with events or without."""
    _advance_source(connection, source, "read_through", read_on - ONE_DAY)
    last_day = _read_latest_watermark(connection)
    # After a whole history window with no events, the table holds an old log, whose last day stays the published one.
    if last_day and (read_on - last_day).days <= read_settings(connection).history_days:
        _advance_source(connection, source, "empty_through", read_on - ONE_DAY)


def _find_day_in_name(name: str) -> date | None:
    for year, month, day in DATE_IN_NAME_PATTERN.findall("/".join(Path(name).parts[-3:]))[::-1]:
        with suppress(ValueError):
            return date(int(year), int(month), int(day))
    return None


def record_empty_files(
    connection: Connection, source: str, files: dict[str, Path], *, is_only_input: bool
) -> date | None:
    """Mark the days of `files`, which have no events, as complete. Return the last such day.

    A file's day is the date in its name. Without one, it is the source's next day if `is_only_input` is true, which
    means that the input has no file with events.
    """
    zone = parse_zone(read_settings(connection).timezone)
    sources.insert_source(connection, source)
    latest_day = _read_latest_watermark(connection)
    source_day = fetch_scalar(connection, "SELECT complete_through FROM tb.sources WHERE source = %s", [source])
    next_day = source_day + ONE_DAY if source_day else latest_day
    days = []
    for name, path in files.items():
        modified_on = min(datetime.fromtimestamp(path.stat().st_mtime, zone).date(), get_today(zone.key))
        day = _find_day_in_name(name) or (next_day if is_only_input else None)
        if sources.insert_empty_file(connection, source, name, modified_on) and day:
            days.append(min(day, modified_on - ONE_DAY))  # The day of writing had not ended yet.
    completed_day = None
    for day in sorted(days):
        if latest_day is None or day - latest_day <= MAX_EMPTY_FILE_GAP:
            completed_day = day
            latest_day = max(day, latest_day or day)
    if completed_day:
        _advance_source(connection, source, "empty_through", completed_day)
    return completed_day
