"""Generates timestamped events, writes them to files, and computes their expected daily counts."""

import csv
import itertools
import os
import random
from collections import defaultdict
from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from support import fetch_rows

_event_numbers = itertools.count()


class TimedEvent(NamedTuple):
    user_id: str
    event_type: str
    item: str
    event_timestamp: datetime
    value: float
    event_id: str


def generate_events(day, count, *, day_count=1, seed=0, user_count=40, item_count=8):
    """Return `count` events a day from `day` in UTC, in order of time, with distinct timestamps."""
    generator = random.Random(f"{day} {seed}")
    start = datetime.combine(day, time(), UTC)
    offsets = sorted(generator.sample(range(1, day_count * 86_400 * 10**6), count * day_count))
    return [
        TimedEvent(
            f"u{generator.randrange(user_count)}",
            generator.choice(["view", "view", "view", "buy"]),
            f"i{generator.randrange(item_count)}",
            start + timedelta(microseconds=offset),
            generator.randrange(4) * 1.25,
            f"e{next(_event_numbers)}",
        )
        for offset in offsets
    ]


def write_event_log(path, events):
    """Write a CSV file that is old enough for a scheduled run to read without waiting."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([TimedEvent._fields, *events])
    modified_at = path.stat().st_mtime_ns - 60 * 10**9
    os.utime(path, ns=(modified_at, modified_at))
    return path


def sum_events(events, zone="UTC"):
    """Return (count, value) by user, event type, item and day."""
    totals = defaultdict(lambda: (0, 0.0))
    for event in events:
        key = (*event[:3], event.event_timestamp.astimezone(ZoneInfo(zone)).date())
        totals[key] = (totals[key][0] + 1, totals[key][1] + event.value)
    return dict(totals)


def read_counts(store):
    rows = fetch_rows(store, "SELECT user_id, event_type, item, day, events, value FROM tb.daily_counts")
    counts = {row[:4]: row[4:] for row in rows}
    assert len(counts) == len(rows)
    return counts


def assert_stored_events(store, events, zone="UTC"):
    assert read_counts(store) == sum_events(events, zone)
    assert fetch_rows(store, "SELECT coalesce(sum(events), 0) FROM tb.loads") == [(len(events),)]


def read_server_time(store):
    return fetch_rows(store, "SELECT clock_timestamp()")[0][0]
