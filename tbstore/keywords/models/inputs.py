"""The one transform from binned counts to model inputs, shared by training, batch builds and cookie updates."""

from functools import lru_cache

import numpy as np

from tbstore.keywords.statistics.history import (
    BIN_COUNT,
    CLICK,
    KINDS,
    MAX_AGE_DAYS,
    SEARCH,
    Histories,
    assign_bins,
    compute_bin_starts,
)
from tbstore.keywords.statistics.keyword_statistics import STATISTIC_COLUMNS

WINDOW_DAYS = (7, 14, 28, 56, 112, 224)
MAX_HISTORY_DAYS = 512
RECENCY_THRESHOLDS = (1, 3, 7, 14, 28, 56, 112)


def _build_age_kernels() -> dict[str, np.ndarray]:
    """Return, for each weighted sum, the weight of an event at each age, of shape (MAX_HISTORY_DAYS,)."""
    age = np.arange(MAX_HISTORY_DAYS)
    kernels = {f"in_{days}": 1.0 * (age <= days) for days in WINDOW_DAYS}
    # The differences between consecutive windows.
    kernels |= {f"from_{days}": 1.0 * ((days < age) & (age <= 2 * days)) for days in WINDOW_DAYS}
    kernels |= {f"linear_{days}": np.maximum(0, 1 - age / days) for days in (64, MAX_HISTORY_DAYS)}
    return kernels | {"logarithmic": 1 / np.log2(2 + age)}


def _build_recency_table() -> np.ndarray:
    """Return the recency inputs for each age, of shape (MAX_AGE_DAYS + 1, 1 + n_thresholds)."""
    age = np.arange(MAX_AGE_DAYS + 1)[:, None]
    # An age of 0 occurs in a cookie but never in training, where a day's features end the day before.
    log_age = np.log(np.maximum(age, 1))
    return np.hstack([log_age, age <= np.array(RECENCY_THRESHOLDS)]).astype(np.float32)


_AGE_KERNELS = _build_age_kernels()
_RECENCY_TABLE = _build_recency_table()
_SUM_NAMES = [f"{kind}_{kernel}" for kind in KINDS for kernel in _AGE_KERNELS]
_SUM_COUNT = len(_SUM_NAMES)
_USER_KERNELS = ("in_14", "in_56", f"linear_{MAX_HISTORY_DAYS}")
_USER_SUM_INDICES = np.flatnonzero([name.endswith(_USER_KERNELS) for name in _SUM_NAMES])

# Stored with each model, which is rejected if they differ.
INPUT_NAMES = (
    *_SUM_NAMES,
    "log_recency",
    *(f"seen_in_{days}" for days in RECENCY_THRESHOLDS),
    *(f"keyword_{name}" for name in STATISTIC_COLUMNS),
    *(f"user_{_SUM_NAMES[index]}" for index in _USER_SUM_INDICES),
    "user_click_rate",
)


@lru_cache(maxsize=1024)
def _compute_bin_weights(day: int) -> np.ndarray:
    """Return each kernel's mean over the days of each bin, of shape (n_bins, n_kernels).

    The bins' boundaries depend on `day`. Sums with these weights are comparable between days.
    """
    ages = np.arange(day - compute_bin_starts(day)[-1] + 1)
    is_in_bin = assign_bins(day - ages, day) == np.arange(BIN_COUNT)[:, None]  # (n_bins, n_ages)
    kernels = np.column_stack(list(_AGE_KERNELS.values()))[ages]  # (n_ages, n_kernels)
    return (is_in_bin @ kernels / is_in_bin.sum(axis=1, keepdims=True)).astype(np.float32)


def build_inputs(histories: Histories, log_statistics: np.ndarray) -> np.ndarray:
    """Return the INPUT_NAMES of each row of `histories`, of shape (n_rows, n_inputs).

    `log_statistics` has the shape (n_keywords, n_statistics).
    """
    row_count = len(histories.user)
    first_user = int(histories.user[0]) if row_count else 0
    last_user = int(histories.user[-1]) if row_count else -1
    totals = histories.totals[first_user : last_user + 1]

    # One matrix product covers both the rows and the users' totals.
    counts = np.concatenate([histories.counts, totals], dtype=np.float32)  # (n_rows + n_users, n_kinds, n_bins)
    sums = counts.reshape(-1, BIN_COUNT) @ _compute_bin_weights(histories.day)
    log_sums = np.log1p(sums).reshape(len(counts), _SUM_COUNT)

    user_counts = counts[row_count:].sum(axis=2)  # (n_users, n_kinds)
    clicks = user_counts[:, CLICK, None]
    click_rate = clicks / (np.maximum(user_counts[:, SEARCH, None], clicks) + 1)
    user_inputs = np.concatenate([log_sums[row_count:].take(_USER_SUM_INDICES, axis=1), click_rate], axis=1)
    column_blocks = [
        log_sums[:row_count],
        _RECENCY_TABLE.take(histories.age, axis=0),
        log_statistics.take(histories.keyword, axis=0),
        user_inputs.take(histories.user - first_user, axis=0),
    ]
    return np.concatenate(column_blocks, axis=1)
