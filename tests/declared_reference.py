"""An independent pandas implementation of declared features, written from docs/declared-features.md.

`events` has a row for each event, with user_id, event_type, item, time (naive, in the store's zone), value, and a
column for each property, measure and level of categories. A `where` is given as a Python function of that frame.
"""

import math
from collections import Counter

import pandas as pd

PERIOD_DAYS = 28
HISTORY_DAYS = 56
CHANGE_COLUMNS = ["abs_long", "abs_short", "rel_long_pos", "rel_long_neg", "rel_short_pos", "rel_short_neg"]


def parse_duration(text):
    return pd.Timedelta(**{{"d": "days", "h": "hours", "m": "minutes"}[text[-1]]: int(text[:-1])})


def select_window(events, as_of, window, offset):
    end = as_of - parse_duration(offset or "0d")
    if window == "all":
        return events[events["time"] < end]
    start = (end.normalize() if window.endswith("d") else end) - parse_duration(window)
    return events[(events["time"] >= start) & (events["time"] < end)]


def rank_values(values):
    counts = Counter(values)
    return sorted(counts, key=lambda value: (-counts[value], value.encode() if isinstance(value, str) else value))


def aggregate_events(events, feature, as_of):
    function = feature["function"]
    ages = [(as_of.normalize() - time.normalize()).days for time in events["time"]]
    values = events[feature["column"]].tolist() if "column" in feature else []
    half_life = feature.get("half_life")
    weights = [1] * len(ages)
    if half_life and half_life.endswith("d"):
        weights = [0.5 ** (age / int(half_life[:-1])) for age in ages]
    elif half_life:
        weights = [0.5 ** ((as_of - time) / parse_duration(half_life)) for time in events["time"]]
    if function == "count":
        return sum(weights)
    if function == "active_days":
        return sum(dict(zip(ages, weights, strict=True)).values())
    if function == "count_distinct":
        return len(set(values))
    if function in ("sum", "mean"):
        total = math.fsum(value * weight for value, weight in zip(values, weights, strict=True))
        return total if function == "sum" else total / sum(weights) if ages else None
    if not ages:
        return None
    return {
        "min": lambda: min(values),
        "max": lambda: max(values),
        "days_since_last": lambda: min(ages),
        "days_since_first": lambda: max(ages),
        "seconds_since_last": lambda: (as_of - events["time"].max()).total_seconds(),
        "last": lambda: max(zip(events["time"], values, strict=True))[1],
        "mode": lambda: rank_values(values)[0],
        "top_k": lambda: rank_values(values)[: feature.get("k", 3)],
    }[function]()


def compute_ratio(numerator, denominator):
    return numerator / denominator if denominator else None


def compute_change(events, feature, as_of, first_time):
    undecayed = {key: value for key, value in feature.items() if key != "half_life"}
    n, n1, both_periods = (
        aggregate_events(select_window(events, as_of, f"{days}d", None), undecayed, as_of)
        for days in (HISTORY_DAYS, PERIOD_DAYS, 2 * PERIOD_DAYS)
    )
    n2 = both_periods - n1
    covered = min(HISTORY_DAYS, max(1, (as_of.normalize() - first_time.normalize()).days))
    length1 = min(PERIOD_DAYS, covered)
    length2 = min(PERIOD_DAYS, covered - length1)
    rate1 = (n1 + 0.01) / length1
    rate = (n + 0.01 * covered / PERIOD_DAYS) / covered
    short_ratios = [1, 1]
    if length2:
        rate2 = (n2 + 0.01) / length2
        short_ratios = [compute_ratio(rate1, rate2), compute_ratio(rate2, rate1)]
    return [n1 - n, n1 - n2, compute_ratio(rate1, rate), compute_ratio(rate, rate1), *short_ratios]


def compute_view(events, keys, features, as_of, filters=None):
    """Return each known entity's columns. `filters` has the function for each `where`."""
    as_of = pd.Timestamp(as_of)
    events = events[events["time"] < as_of]
    first_times = events.groupby(keys[0])["time"].min()
    if "category" in keys:
        events = events.drop(columns="category").explode("categories").rename(columns={"categories": "category"})
    rows = {}
    for key, entity_events in events.groupby(list(keys)):
        row = rows[key] = {}
        for name, feature in features.items():
            selected = entity_events
            if event_types := feature.get("event_type"):
                selected = selected[selected["event_type"].isin(pd.Series(event_types))]
            if "where" in feature:
                selected = selected[filters[feature["where"]](selected)]
            if "column" in feature:
                selected = selected[selected[feature["column"]].notna()]
            for window in feature.get("windows", [None]):
                in_window = select_window(selected, as_of, window or "all", feature.get("offset"))
                row[f"{name}_{window}" if window else name] = aggregate_events(in_window, feature, as_of)
            if feature.get("change"):
                change = compute_change(selected, feature, as_of, first_times[key[0]])
                row.update(zip((f"{name}_{column}" for column in CHANGE_COLUMNS), change, strict=True))
    return rows
