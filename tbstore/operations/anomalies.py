"""Detects recent days whose event volume or mix of event types is anomalous, as after a broken export."""

from collections import Counter, defaultdict
from datetime import date, timedelta
from math import sqrt
from statistics import median

from tbstore.db.connection import Connection

CHECKED_DAYS = 7
BASELINE_DAYS = 28
MIN_BASELINE_DAYS = 3
MIN_DAYS_FOR_WEEKDAY_BASELINE = 14
MAX_VOLUME_RATIO = 2
MAX_SHARE_DIFFERENCE = 0.15
MAX_SHARE_RATIO = 5  # A rare event type, such as a purchase, can disappear with a small difference in share.
# A difference must also exceed this many Poisson standard errors, so that a low-volume source raises no false alarm.
MIN_STANDARD_ERRORS = 5

RECENT_VOLUMES = f"""
SELECT v.source, s.complete_through, v.day, v.event_type, v.events
FROM tb.daily_volume AS v JOIN tb.sources AS s USING (source)
WHERE v.day <= s.complete_through AND v.day > s.complete_through - {CHECKED_DAYS + BASELINE_DAYS}
    AND s.complete_through > tb.complete_through() - {CHECKED_DAYS}
"""

CountsByEventType = Counter[str]
CountsByDay = defaultdict[date, CountsByEventType]


def _select_baseline_days(day: date, first_day: date) -> list[date]:
    """Return the days to compare `day` with: the same weekday if there is enough history, because weekends differ."""
    day_count = min(BASELINE_DAYS, (day - first_day).days)
    previous_days = [day - timedelta(days=age) for age in range(1, day_count + 1)]
    if day_count >= MIN_DAYS_FOR_WEEKDAY_BASELINE:
        return previous_days[6::7]
    return previous_days if day_count >= MIN_BASELINE_DAYS else []


def _describe_volume_anomaly(counts: CountsByEventType, baseline: list[CountsByEventType]) -> str | None:
    total = counts.total()
    expected_total = median(day_counts.total() for day_counts in baseline)
    low, high = sorted((total, expected_total))
    if high > MAX_VOLUME_RATIO * low and high - low > MIN_STANDARD_ERRORS * sqrt(high):
        return f"{total:,} events, where about {expected_total:,.0f} are usual"
    return None


def _describe_mix_anomaly(counts: CountsByEventType, baseline: list[CountsByEventType]) -> str | None:
    total = counts.total()
    baseline = [day_counts for day_counts in baseline if day_counts.total()]
    if not (total and baseline):
        return None
    for event_type in sorted(set(counts).union(*baseline)):
        share = counts[event_type] / total
        expected_share = median(day_counts[event_type] / day_counts.total() for day_counts in baseline)
        low, high = sorted((share, expected_share))
        is_large = high - low > MAX_SHARE_DIFFERENCE or high > MAX_SHARE_RATIO * low
        if is_large and high - low > MIN_STANDARD_ERRORS * sqrt(high / total):
            return f"{share:.1%} {event_type!r} events, where about {expected_share:.1%} are usual"
    return None


def find_anomalies(connection: Connection) -> list[str]:
    """Return a warning for each anomalous day among each source's last CHECKED_DAYS complete days."""
    counts_by_source: defaultdict[str, CountsByDay] = defaultdict(lambda: defaultdict(Counter))
    watermarks: dict[str, date] = {}
    for source, watermark, day, event_type, event_count in connection.execute(RECENT_VOLUMES):
        counts_by_source[source][day][event_type] = event_count
        watermarks[source] = watermark

    warnings = []
    for source, counts_by_day in sorted(counts_by_source.items()):
        first_day = min(counts_by_day)
        for age in reversed(range(CHECKED_DAYS)):
            day = watermarks[source] - timedelta(days=age)
            baseline = [counts_by_day[baseline_day] for baseline_day in _select_baseline_days(day, first_day)]
            if not baseline:
                continue
            counts = counts_by_day[day]
            anomaly = _describe_volume_anomaly(counts, baseline) or _describe_mix_anomaly(counts, baseline)
            if anomaly:
                warnings.append(f"On {day} the source {source!r} has {anomaly}.")
    return warnings
