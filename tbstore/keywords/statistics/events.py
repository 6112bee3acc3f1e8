"""Users' keyword events as arrays, and their aggregation into histories and clicks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tbstore.keywords.arrays import compute_sort_order, find_in_sorted, pack_pairs
from tbstore.keywords.statistics.history import (
    BIN_COUNT,
    CLICK,
    KINDS,
    MAX_AGE_DAYS,
    MAX_KEYWORD_EVENTS,
    MAX_USER_EVENTS,
    Histories,
    assign_bins,
    compute_bin_starts,
)
from tbstore.utils.arrays import mark_run_starts


@dataclass(frozen=True)
class Clicks:
    """The click counts of one period, sorted by user and keyword. Each array has the shape (n_pairs,)."""

    user: np.ndarray
    keyword: np.ndarray
    count: np.ndarray

    def mark_clicked(self, user: np.ndarray, keyword: np.ndarray) -> np.ndarray:
        """Return a mask of the (user, keyword) pairs that have a click."""
        _, is_clicked = find_in_sorted(pack_pairs(self.user, self.keyword), pack_pairs(user, keyword))
        return is_clicked


@dataclass(frozen=True)
class KeywordEvents:
    """Daily counts, sorted by user, keyword and time."""

    user_keys: np.ndarray  # (n_users,)
    user: np.ndarray  # (n_rows,) An index into `user_keys`.
    keyword: np.ndarray  # (n_rows,) A vocabulary index.
    day: np.ndarray  # (n_rows,)
    timestamp: np.ndarray  # (n_rows,) The Unix time of the row's last event, in seconds.
    counts: np.ndarray  # (n_rows, n_kinds)

    @classmethod
    def from_unsorted(
        cls, user_key: np.ndarray, keyword: np.ndarray, day: np.ndarray, timestamp: np.ndarray, counts: np.ndarray
    ) -> "KeywordEvents":
        user, user_keys = pd.factorize(user_key, sort=True)
        order = compute_sort_order(user, keyword, timestamp)
        return cls(user_keys, user, keyword, day, timestamp, counts).select_rows(order)

    def select_rows(self, rows: np.ndarray) -> "KeywordEvents":
        columns = (self.user, self.keyword, self.day, self.timestamp, self.counts)
        return KeywordEvents(self.user_keys, *(column.take(rows, axis=0) for column in columns))

    def select_days(self, first_day: int, end_day: int) -> "KeywordEvents":
        """Return the rows from `first_day` up to, but excluding, `end_day`."""
        is_in_range = (self.day >= first_day) & (self.day < end_day)
        return self if is_in_range.all() else self.select_rows(np.flatnonzero(is_in_range))

    def sort_users_by_fingerprint(self) -> "KeywordEvents":
        """Replace each user key with the rank of a hash of the user's events.

        User keys are salted, so a seeded sample would otherwise differ between two stores of the same log.
        """
        row_hashes = self.timestamp * 31 % 1_000_003 + self.keyword
        fingerprints = np.bincount(self.user, row_hashes, len(self.user_keys))
        ranks = np.argsort(np.argsort(fingerprints))
        return self.from_unsorted(ranks[self.user], self.keyword, self.day, self.timestamp, self.counts)

    @cached_property
    def pair(self) -> np.ndarray:
        """The index of each row's (user, keyword) pair, of shape (n_rows,)."""
        return mark_run_starts(self.user, self.keyword).cumsum() - 1

    def find_last_rows(self) -> np.ndarray:
        """Return the index of each pair's most recent row, of shape (n_pairs,)."""
        return np.flatnonzero(np.roll(mark_run_starts(self.pair), -1))

    def build_histories(self, day: int) -> Histories:
        """Bin the events before `day`."""
        first_day = compute_bin_starts(day)[-1]
        past = self.select_days(first_day, day)
        last_rows = past.find_last_rows()
        bins = assign_bins(np.arange(first_day, day), day)[past.day - first_day]
        counts = _sum_by_bin(past.pair, len(last_rows), bins, past.counts, MAX_KEYWORD_EVENTS, np.uint8)
        totals = _sum_by_bin(past.user, len(self.user_keys), bins, past.counts, MAX_USER_EVENTS, np.uint16)

        order = compute_recency_order(past.user[last_rows], past.keyword[last_rows], past.timestamp[last_rows])
        last_rows = last_rows[order]
        age = np.minimum(day - past.day[last_rows], MAX_AGE_DAYS)
        return Histories(day, past.user[last_rows], past.keyword[last_rows], age, counts.take(order, axis=0), totals)

    def count_clicks(self, first_day: int, end_day: int) -> Clicks:
        """Sum the clicks from `first_day` up to, but excluding, `end_day`."""
        is_selected = (self.day >= first_day) & (self.day < end_day) & (self.counts[:, CLICK] > 0)
        events = self.select_rows(np.flatnonzero(is_selected))
        last_rows = events.find_last_rows()
        click_counts = np.bincount(events.pair, events.counts[:, CLICK])
        return Clicks(events.user[last_rows], events.keyword[last_rows], click_counts)


def compute_recency_order(user: np.ndarray, keyword: np.ndarray, timestamp: np.ndarray) -> np.ndarray:
    """Return the argsort by user and descending timestamp.

    A multiplicative hash of the keyword breaks ties, as within a basket, so that alphabetical order favors none.
    """
    keyword_hash = (keyword * 2_654_435_761) % 4_294_967_291 >> 4
    return compute_sort_order(user, -timestamp, keyword_hash)


def _sum_by_bin(
    group: np.ndarray, group_count: int, bins: np.ndarray, counts: np.ndarray, max_count: int, dtype: type
) -> np.ndarray:
    """Sum `counts` (n_rows, n_kinds) by each row's `group` and bin, into (n_groups, n_kinds, n_bins)."""
    binned_counts: np.ndarray = np.empty((group_count, len(KINDS), BIN_COUNT), dtype)
    flat_index = group * BIN_COUNT + bins
    for kind, column in enumerate(counts.T):
        sums = np.bincount(flat_index, column, group_count * BIN_COUNT)
        binned_counts[:, kind] = sums.clip(max=max_count).reshape(group_count, BIN_COUNT)
    return binned_counts
