"""Selects the event types for which inputs are computed, because a log can have dozens."""

import numpy as np
import pandas as pd

from tbstore.targeting.datasets.data_source import DataSource
from tbstore.targeting.datasets.examples import DAY_RADIX
from tbstore.targeting.datasets.timelines import read_timelines

MAX_EVENT_TYPES = 5
FOLLOW_UP_DAYS = 14


def select_event_types(data_source: DataSource, conversion_type: str, before: int) -> list[str]:
    """Return `conversion_type`, followed by the types that best predict it in the days before the day `before`."""
    pair_types, type_names = pd.factorize(data_source.pairs.table["event_type"])
    scores = pd.Series(0.0, type_names)
    if len(type_names) > MAX_EVENT_TYPES and conversion_type in type_names:
        sample_scores = _score_event_types(data_source, pair_types, type_names.get_loc(conversion_type), before)
        scores.iloc[: len(sample_scores)] += sample_scores
    ranking = scores.drop(conversion_type, errors="ignore").sort_values(ascending=False, kind="stable")
    return [conversion_type, *ranking.index[: MAX_EVENT_TYPES - 1]]


def _score_event_types(
    data_source: DataSource, pair_types: np.ndarray, conversion_type: int, before: int
) -> np.ndarray:
    """Return a score by type index: how well the type predicts conversions of the same user, and on the same item.

    `pair_types` has shape (n_pairs,). The result ends at the highest type index in the sample of users.
    """
    pairs = data_source.pairs
    user_indices = data_source.sample_users()
    with data_source.exported_snapshot.open_snapshot() as snapshot:
        sample = read_timelines(snapshot, data_source.users, pairs, user_indices, before, before)
    types = pair_types[sample.keys]  # (n_entries,)
    is_conversion = types == conversion_type
    if not is_conversion.any():
        return np.empty(0)
    pair_items, items = pd.factorize(pairs.table["item"])
    user_day_count = len(user_indices) * (np.ptp(sample.days) + FOLLOW_UP_DAYS)
    user_rate = is_conversion.sum() * FOLLOW_UP_DAYS / user_day_count
    users = sample.users.astype(np.int64)
    user_items = users * len(items) + pair_items[sample.keys]
    user_scores = _score_follow_ups(users, sample.days, types, is_conversion, user_rate)
    item_scores = _score_follow_ups(user_items, sample.days, types, is_conversion, user_rate / len(items))
    return user_scores + item_scores


def _score_follow_ups(
    groups: np.ndarray, days: np.ndarray, types: np.ndarray, is_conversion: np.ndarray, poisson_rate: float
) -> np.ndarray:
    """Return, by type, the number of conversions that follow one of its events in the same group, times |log lift|.

    The arrays have shape (n_entries,). `poisson_rate` is a group's mean number of conversions in FOLLOW_UP_DAYS.
    """
    base_probability = -np.expm1(-poisson_rate)
    codes = groups * DAY_RADIX + days
    conversion_codes = np.append(np.unique(codes[is_conversion]), np.iinfo(np.int64).max)
    next_conversions = np.searchsorted(conversion_codes, codes, "right")
    is_followed = conversion_codes[next_conversions] - codes <= FOLLOW_UP_DAYS
    conversion_counts = pd.Series(next_conversions[is_followed]).groupby(types[is_followed]).nunique()
    conversion_counts = conversion_counts.reindex(range(types.max() + 1)).fillna(0)
    smoothed_rates = (np.bincount(types, is_followed) + base_probability) / (np.bincount(types) + 1)
    return conversion_counts.to_numpy() * np.abs(np.log(smoothed_rates / base_probability))
