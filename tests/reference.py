"""The features as docs/features.md defines them, in plain Python. It shares no code with the product."""

from collections import defaultdict
from datetime import date
from typing import NamedTuple

NINE = [
    "frequency", "intensity", "recency", "abs_long", "abs_short",
    "rel_long_pos", "rel_long_neg", "rel_short_pos", "rel_short_neg",
]  # fmt: skip


class Event(NamedTuple):
    user: str
    event_type: str
    item: str
    day: date
    value: float = 0.0


def compute_nine_features(ages, user_age, decay=1.1, period=28, history=56):
    ages = {age for age in ages if 1 <= age <= history}
    if not ages:
        return None
    n = len(ages)
    n1 = sum(age <= period for age in ages)
    n2 = sum(period < age <= 2 * period for age in ages)
    t = min(history, user_age)
    l1 = min(period, t)
    l2 = min(period, t - l1)
    r1 = (n1 + 0.01) / l1
    rh = (n + 0.01 * t / period) / t
    short_ratio = r1 / ((n2 + 0.01) / l2) if l2 else 1
    values = [
        n,
        sum(decay**-age for age in ages),
        min(ages),
        n1 - n,
        n1 - n2,
        r1 / rh,
        rh / r1,
        short_ratio,
        1 / short_ratio,
    ]
    return dict(zip(NINE, values, strict=True))


def compute_first_days(events):
    first_days = {}
    for event in events:
        first_days[event.user] = min(event.day, first_days.get(event.user, event.day))
    return first_days


def compute_features(events, as_of, **parameters):
    """Return the nine features by (user, event type, item)."""
    first_days = compute_first_days(events)
    ages = defaultdict(set)
    for event in events:
        ages[event[:3]].add((as_of - event.day).days)
    features = {key: compute_nine_features(ages[key], (as_of - first_days[key[0]]).days, **parameters) for key in ages}
    return {key: values for key, values in features.items() if values}


def compute_user_stats(events, as_of, history=56):
    """Return the totals of each user who has an event before `as_of`. Those of a lapsed user are zero."""
    first_days = compute_first_days(events)
    last_days = {event.user: event.day for event in sorted(events, key=lambda event: event.day) if event.day < as_of}
    recent = {user: [] for user in last_days}
    for event in events:
        if 1 <= (as_of - event.day).days <= history:
            recent[event.user].append(event)
    return {
        user: {
            "first_day": first_days[user].isoformat(),
            "days_since_first": (as_of - first_days[user]).days,
            "days_since_last": (as_of - last_days[user]).days,
            "active_days": len({event.day for event in user_events}),
            "events": len(user_events),
            "value": float(sum(event.value for event in user_events)),
            "interests": len({event[1:3] for event in user_events}),
        }
        for user, user_events in recent.items()
    }
