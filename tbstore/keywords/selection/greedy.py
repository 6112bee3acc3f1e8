"""Greedy maximization of the utility in the paper's equation 3.

A slot is an ad in one of a user's contexts. A candidate keyword has a value for each slot whose bid it would
increment, and a profile's utility is the sum, over slots, of the maximum value among its keywords. That function is
monotone and submodular, so greedy selection reaches 1 - 1/e of the optimum (Nemhauser, Wolsey and Fisher, 1978).
"""

from heapq import heapify, heappop, heappush
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from tbstore.keywords.arrays import select_top_per_group
from tbstore.utils.arrays import mark_run_starts

_NO_INDICES = np.zeros(0, np.intp)


class CandidateValues(NamedTuple):
    """A sparse candidate-by-slot matrix of values. No two users share a slot."""

    user: np.ndarray  # (n_candidates,) Sorted.
    exclusive_value: np.ndarray  # (n_candidates,) The sum over the slots that have no other candidate.
    # (n_entries,) The entries of the slots with several candidates, sorted by candidate.
    candidate: np.ndarray = _NO_INDICES
    slot: np.ndarray = _NO_INDICES
    value: np.ndarray = np.zeros(0)

    @classmethod
    def from_entries(
        cls, user: np.ndarray, candidate: np.ndarray, slot: np.ndarray, value: np.ndarray
    ) -> "CandidateValues":
        """Build the matrix from each candidate's `user`, and from all (candidate, slot, value) entries."""
        is_shared = np.bincount(slot)[slot] > 1
        exclusive_value = np.bincount(candidate, value * ~is_shared, len(user)).astype(float, copy=False)
        entries = is_shared.nonzero()[0]
        entries = entries[candidate[entries].argsort(kind="stable")]
        return cls(user, exclusive_value, candidate[entries], slot[entries], value[entries])

    def compute_initial_gains(self) -> np.ndarray:
        """Return each candidate's marginal gain in an empty profile, of shape (n_candidates,)."""
        return self.exclusive_value + np.bincount(self.candidate, self.value, len(self.exclusive_value))


class Selection(NamedTuple):
    """The selected candidates, by user and in order of selection."""

    rows: np.ndarray  # (n_selected,) Candidate indices.
    gains: np.ndarray  # (n_selected,) Marginal gains.


def select_by_count(values: CandidateValues, size: int) -> Selection:
    """Select up to `size` candidates for each user."""
    gains = _compute_greedy_gains(values, size)
    rows = select_top_per_group(values.user, gains, size)
    rows = rows[gains[rows] > 0]
    return Selection(rows, gains[rows])


def select_by_cost(values: CandidateValues, budget: int, costs: np.ndarray) -> Selection:
    """Select, for each user, candidates whose `costs` (n_candidates,) sum to at most `budget`.

    The result is the better of greedy by gain per cost and the best single candidate. It reaches (1 - 1/e) / 2 of
    the optimum (Leskovec et al., 2007), while greedy alone has no bound.
    """
    initial_gains = values.compute_initial_gains()
    gain_per_cost = initial_gains / costs * (costs <= budget)
    feasible = (gain_per_cost > 0).nonzero()[0]
    heap_entries = list(zip((-gain_per_cost[feasible]).tolist(), feasible.tolist(), strict=True))
    user_starts = mark_run_starts(values.user[feasible]).nonzero()[0].tolist()
    greedy = _LazyGreedy(values, costs.tolist())
    all_rows: list[int] = []
    all_gains: list[float] = []
    for start, end in pairwise([*user_starts, len(heap_entries)]):
        rows, gains = greedy.select_candidates(heap_entries[start:end], budget)
        best_row = feasible[start + initial_gains[feasible[start:end]].argmax()]
        if initial_gains[best_row] > sum(gains):
            rows = [best_row]
            gains = [initial_gains[best_row]]
        all_rows += rows
        all_gains += gains
    return Selection(np.array(all_rows, np.intp), np.array(all_gains, float))


def select_for_single_user(values: CandidateValues, size: int) -> list[int]:
    """Return the rows of `select_by_count`. For one user's few candidates, plain Python is faster than NumPy."""
    heap_entries = list(zip((-values.compute_initial_gains()).tolist(), count()))
    rows, _ = _LazyGreedy(values, [1] * len(heap_entries)).select_candidates(heap_entries, size)
    return rows


def _compute_greedy_gains(values: CandidateValues, round_count: int) -> np.ndarray:
    """Return the marginal gain at which greedy would select each candidate, of shape (n_candidates,).

    Sorting by it gives greedy's first `round_count` selections. A candidate that has the highest gain in each of its
    slots is selected before its competitors, so its current gain is final. Each round finalizes all such candidates
    of all users. A candidate that is still undecided after the last round gets 0.
    """
    final_gains = values.exclusive_value.copy()
    candidate_count = len(final_gains)
    slot_count = values.slot.max(initial=0) + 1
    covered_value = np.zeros(slot_count)  # The maximum value among the finalized candidates.
    # (n_entries,) Only the entries that can still add value.
    candidate = values.candidate
    slot = values.slot
    value = values.value
    added_value = value
    for _ in range(round_count):
        if not len(candidate):
            break
        gain = values.exclusive_value[candidate] + np.bincount(candidate, added_value)[candidate]

        # A slot's winner is the first of its candidates with the highest gain.
        max_gain = np.zeros(slot_count)
        np.maximum.at(max_gain, slot, gain)
        top_entries = (gain == max_gain[slot]).nonzero()[0]
        winner = np.full(slot_count, candidate_count)
        np.minimum.at(winner, slot[top_entries], candidate[top_entries])

        loses_any_slot = np.zeros(candidate_count, bool)
        loses_any_slot[candidate.compress(winner[slot] != candidate)] = True
        final_entries = (~loses_any_slot[candidate]).nonzero()[0]
        final_gains[candidate[final_entries]] = gain[final_entries]
        covered_value[slot[final_entries]] = value[final_entries]

        added_value = value - covered_value[slot]
        remaining = (added_value > 0).nonzero()[0]
        candidate, slot, value, added_value = (column[remaining] for column in (candidate, slot, value, added_value))
    final_gains[candidate] = 0
    return final_gains


class _LazyGreedy:
    """Lazy greedy (Minoux, 1978) on Python lists, one user at a time.

    Marginal gains only decrease, so a stale gain is an upper bound. A candidate whose recomputed gain exceeds every
    other bound is therefore the best.
    """

    def __init__(self, values: CandidateValues, costs: list[int]) -> None:
        self._exclusive_values = values.exclusive_value.tolist()
        self._costs = costs
        self._slots = values.slot.tolist()
        self._values = values.value.tolist()
        self._entry_offsets = values.candidate.searchsorted(np.arange(len(costs) + 1)).tolist()
        self._covered_values = dict.fromkeys(self._slots, 0.0)

    def select_candidates(self, heap: list[tuple[float, int]], budget: int) -> tuple[list[int], list[float]]:
        """Return the selected rows and their gains. `heap` lists one user's (-gain / cost, row), and is consumed."""
        # The loop reads locals faster than attributes.
        exclusive_values = self._exclusive_values
        costs = self._costs
        slots = self._slots
        values = self._values
        entry_offsets = self._entry_offsets
        covered_values = self._covered_values
        rows = []
        gains = []
        heapify(heap)
        while heap and budget:
            row = heappop(heap)[1]
            entries = range(entry_offsets[row], entry_offsets[row + 1])
            gain = 0.0
            for entry in entries:
                added_value = values[entry] - covered_values[slots[entry]]
                if added_value > 0.0:
                    gain += added_value
            gain += exclusive_values[row]  # Added last, so that it rounds as in _compute_greedy_gains.
            if gain <= 0 or costs[row] > budget:
                continue
            priority = (-gain / costs[row], row)
            if heap and priority > heap[0]:
                heappush(heap, priority)
                continue
            for entry in entries:
                if values[entry] > covered_values[slots[entry]]:
                    covered_values[slots[entry]] = values[entry]
            budget -= costs[row]
            rows.append(row)
            gains.append(gain)
        return rows, gains
