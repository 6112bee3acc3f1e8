"""Event counts in exponentially widening time bins, which are the same in a cookie and on the server.

The newest bin starts at the last multiple of 8 days. The others start at a multiple of 8, 16, ... 256 days, one to
two such spans ago. As days pass, bins therefore merge and never split, so a cookie that is aged incrementally holds
exactly what binning the whole log would give.

Days are day numbers, counted from 1970.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

KINDS = ("search", "impression", "click")
SEARCH, IMPRESSION, CLICK = range(3)
BIN_SPANS = np.array([8, 8, 16, 32, 64, 128, 256])
BIN_COUNT = len(BIN_SPANS)
# The limits of the cookie's fields. The server applies them too, so that one model serves both.
MAX_KEYWORD_EVENTS = 7  # For each keyword, kind and bin.
MAX_USER_EVENTS = 65_535  # For each user, kind and bin.
MAX_AGE_DAYS = 255


def compute_bin_starts(day: int) -> np.ndarray:
    """Return the first day of each bin as of `day`, newest bin first, of shape (n_bins,)."""
    return (day // BIN_SPANS - (np.arange(BIN_COUNT) > 0)) * BIN_SPANS


def assign_bins(days: np.ndarray, current_day: int) -> np.ndarray:
    """Return the bin of each of `days` as of `current_day`, or BIN_COUNT for a day before the oldest bin."""
    return BIN_COUNT - compute_bin_starts(current_day)[::-1].searchsorted(days, "right")


@lru_cache(maxsize=1024)
def _build_merge_matrix(old_day: int, new_day: int) -> np.ndarray:
    """Return an (n_bins, n_bins) matrix with a 1 where a bin of `old_day` falls into a bin of `new_day`."""
    new_bins = assign_bins(compute_bin_starts(old_day), new_day)
    return (new_bins[:, None] == np.arange(BIN_COUNT)).astype(np.float32)


def advance_bins(counts: np.ndarray, old_day: int, new_day: int, max_count: int) -> np.ndarray:
    """Return `counts`, of shape (..., n_bins), moved from the bins of `old_day` to those of the later `new_day`."""
    if old_day // BIN_SPANS[0] == new_day // BIN_SPANS[0]:
        return counts
    merged = counts.reshape(-1, BIN_COUNT).astype(np.float32) @ _build_merge_matrix(old_day, new_day)
    return np.minimum(merged, max_count).astype(counts.dtype).reshape(counts.shape)


def add_to_newest_bin(counts: np.ndarray, event_counts: np.ndarray, max_count: int) -> np.ndarray:
    """Add `event_counts` (..., n_kinds) to `counts` (..., n_kinds, n_bins), which is modified and returned."""
    counts[..., 0] = np.minimum(counts[..., 0] + event_counts.astype(np.int64), max_count)
    return counts


@dataclass(slots=True)
class Histories:
    """Some users' binned counts as of one day. A row is a (user, keyword) pair: by user, most recent first."""

    day: int
    user: np.ndarray  # (n_rows,) An index into `totals`.
    keyword: np.ndarray  # (n_rows,) A vocabulary index.
    age: np.ndarray  # (n_rows,) Days since the pair's last event.
    counts: np.ndarray  # (n_rows, n_kinds, n_bins)
    totals: np.ndarray  # (n_users, n_kinds, n_bins) Over all of a user's keywords.

    def select_rows(self, rows: np.ndarray | slice) -> "Histories":
        return Histories(self.day, self.user[rows], self.keyword[rows], self.age[rows], self.counts[rows], self.totals)
