"""Repeats the pipeline on a schedule, for machines without cron."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from datetime import time as time_of_day
from typing import NoReturn

from tbstore.utils.days import parse_zone
from tbstore.utils.progress import log

RETRY_DELAY = timedelta(minutes=30)
MAX_SLEEP_SECONDS = 60


def compute_next_daily_time(now: datetime, daily_at: time_of_day, timezone: str) -> datetime:
    """Return the first moment after `now`, in UTC, at which the local time in `timezone` is `daily_at`."""
    zone = parse_zone(timezone)
    today = now.astimezone(zone).date()
    time_today = datetime.combine(today, daily_at, zone).astimezone(UTC)
    if time_today > now:
        return time_today
    return datetime.combine(today + timedelta(days=1), daily_at, zone).astimezone(UTC)


def _sleep_until(deadline: datetime) -> None:
    # Check the wall clock regularly, because time.sleep does not count the time that the machine is suspended.
    while (remaining_seconds := (deadline - datetime.now(UTC)).total_seconds()) > 0:
        time.sleep(min(remaining_seconds, MAX_SLEEP_SECONDS))


def run_on_schedule(
    try_run: Callable[[], bool], daily_at: time_of_day, timezone: str, interval: timedelta | None
) -> NoReturn:
    """Call `try_run` now, and then after each `interval`, or each day at `daily_at` if `interval` is None.

    If `try_run` returns False, call it again within RETRY_DELAY.
    """
    while True:
        has_succeeded = try_run()
        now = datetime.now(UTC)
        next_time = now + interval if interval else compute_next_daily_time(now, daily_at, timezone)
        if not has_succeeded:
            next_time = min(next_time, now + RETRY_DELAY)
        log.info("The next run is at %s.", next_time.astimezone(parse_zone(timezone)).isoformat(timespec="seconds"))
        _sleep_until(next_time)
