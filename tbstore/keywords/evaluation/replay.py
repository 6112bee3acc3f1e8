"""A vectorized simulation of many users' cookies, which gives their contents on a later day.

It is equivalent to one `ProfileClient.update` for each distinct timestamp in a user's log. A profile is selected
only when a cookie overflows, because only then does it affect which keywords the cookie retains.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tbstore.keywords.arrays import GroupIndex
from tbstore.keywords.cookie.state import mark_retained_rows
from tbstore.keywords.selection.profiler import Profiler
from tbstore.keywords.statistics.events import KeywordEvents, compute_recency_order
from tbstore.keywords.statistics.history import (
    BIN_COUNT,
    KINDS,
    MAX_AGE_DAYS,
    MAX_KEYWORD_EVENTS,
    MAX_USER_EVENTS,
    Histories,
    add_to_newest_bin,
    advance_bins,
)
from tbstore.utils.arrays import mark_run_starts


class CookieReplay:
    """Simulates one cookie for each cache size and user.

    With c as the index of a cache size, cookie `c * n_users + u` belongs to user u, and entry `c * n_pairs + p`
    holds the state of the (user, keyword) pair p in that cookie.
    """

    def __init__(
        self,
        events: KeywordEvents,
        get_profiler: Callable[[int], Profiler],
        profile_size: int,
        cache_sizes: Sequence[int],
    ) -> None:
        """Start with empty cookies. `get_profiler` returns the profiler for the updates of a day."""
        last_rows = events.find_last_rows()
        self._events = events
        self._get_profiler = get_profiler
        self._profile_size = profile_size
        self._user_count = len(events.user_keys)
        self._pair_count = len(last_rows)
        self._cache_indices = np.arange(len(cache_sizes))[:, None]  # (n_cache_sizes, 1)
        self._day = int(events.day.min(initial=2**31))
        self._pending_steps = _split_into_steps(events)[::-1]  # A stack, with the earliest step last.
        self._totals = np.zeros((self._user_count, len(KINDS), BIN_COUNT), np.uint16)

        # (n_cookies,)
        self._capacities = np.repeat(profile_size + np.array(cache_sizes), self._user_count)
        self._keyword_counts = np.zeros(len(self._capacities), np.int64)

        # (n_entries, ...)
        self._cookie = (self._cache_indices * self._user_count + events.user[last_rows]).ravel()
        entry_count = len(self._cookie)
        self._keyword = np.tile(events.keyword[last_rows], len(cache_sizes))
        self._is_stored = np.zeros(entry_count, bool)
        self._last_day = np.zeros(entry_count, np.int64)
        self._last_timestamp = np.zeros(entry_count, np.int64)
        self._counts = np.zeros((entry_count, len(KINDS), BIN_COUNT), np.uint8)
        self._entries_by_cookie = GroupIndex.from_labels(self._cookie, len(self._capacities))

    def replay_until(self, day: int) -> Iterator[Histories]:
        """Apply the events before `day`, and yield the cookies of each cache size. `day` must not decrease."""
        while self._pending_steps and self._events.day[self._pending_steps[-1][0]] < day:
            self._apply_step(self._pending_steps.pop())
        self._advance_to_day(day)
        for cache_index in range(len(self._cache_indices)):
            _, histories = self._gather_histories(cache_index * self._user_count + np.arange(self._user_count))
            yield histories

    def _advance_to_day(self, day: int) -> None:
        if day > self._day:
            self._counts = advance_bins(self._counts, self._day, day, MAX_KEYWORD_EVENTS)
            self._totals = advance_bins(self._totals, self._day, day, MAX_USER_EVENTS)
        self._day = day

    def _apply_step(self, event_rows: np.ndarray) -> None:
        """Record `event_rows`, which have one timestamp for each user, and evict from the cookies that overflow."""
        events = self._events
        self._advance_to_day(int(events.day[event_rows[0]]))
        pair_starts = mark_run_starts(events.pair[event_rows]).nonzero()[0]
        pair_counts = np.add.reduceat(events.counts[event_rows], pair_starts)  # (n_step_pairs, n_kinds)
        pair_rows = event_rows[pair_starts]

        user_starts = mark_run_starts(events.user[pair_rows]).nonzero()[0]
        user_counts = np.add.reduceat(pair_counts, user_starts)  # (n_step_users, n_kinds)
        users = events.user[pair_rows[user_starts]]
        self._totals[users] = add_to_newest_bin(self._totals[users], user_counts, MAX_USER_EVENTS)

        entries = self._cache_indices * self._pair_count + events.pair[pair_rows]  # (n_cache_sizes, n_step_pairs)
        new_entries = entries[~self._is_stored[entries]]
        np.add.at(self._keyword_counts, self._cookie[new_entries], 1)
        self._is_stored[entries] = True
        self._last_day[entries] = self._day
        self._last_timestamp[entries] = events.timestamp[pair_rows]
        self._counts[entries] = add_to_newest_bin(self._counts[entries], pair_counts, MAX_KEYWORD_EVENTS)

        cookies = (self._cache_indices * self._user_count + users).ravel()
        overflowing_cookies = cookies[self._keyword_counts[cookies] > self._capacities[cookies]]
        if len(overflowing_cookies):
            self._evict_keywords(overflowing_cookies)

    def _evict_keywords(self, cookies: np.ndarray) -> None:
        entries, histories = self._gather_histories(cookies)
        selection = self._get_profiler(self._day).select_profiles(histories, self._profile_size)
        in_profile = np.zeros(len(entries), bool)
        in_profile[selection.rows] = True
        evicted_entries = entries[~mark_retained_rows(histories.user, in_profile, self._capacities[cookies])]
        self._is_stored[evicted_entries] = False
        self._counts[evicted_entries] = 0
        self._keyword_counts[cookies] = self._capacities[cookies]

    def _gather_histories(self, cookies: np.ndarray) -> tuple[np.ndarray, Histories]:
        """Return the stored entries of `cookies`, and their histories, in which a user is an index into `cookies`."""
        entries, user = self._entries_by_cookie.gather_rows(cookies)
        is_stored = self._is_stored[entries]
        entries = entries[is_stored]
        user = user[is_stored]
        entries = entries[compute_recency_order(user, self._keyword[entries], self._last_timestamp[entries])]
        age = np.minimum(self._day - self._last_day[entries], MAX_AGE_DAYS)
        totals = self._totals[cookies % self._user_count]
        return entries, Histories(self._day, user, self._keyword[entries], age, self._counts[entries], totals)


def _split_into_steps(events: KeywordEvents) -> list[np.ndarray]:
    """Return the row indices of each step. A day's step n holds the events at each user's nth timestamp of the day."""
    order = np.lexsort((events.timestamp, events.user, events.day))
    day = events.day[order]
    user = events.user[order]
    update_number = mark_run_starts(day, user, events.timestamp[order]).cumsum()
    first_update_number = np.maximum.accumulate(update_number * mark_run_starts(day, user))
    step = update_number - first_update_number
    step_order = np.lexsort((step, day))
    step_starts = mark_run_starts(day[step_order], step[step_order]).nonzero()[0]
    return np.split(order[step_order], step_starts)[1:]
