"""Scores histories and selects profiles, for batch builds, cookie updates and the evaluation."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tbstore.keywords.models.utility import UtilityModel
from tbstore.keywords.selection.greedy import (
    CandidateValues,
    Selection,
    select_by_cost,
    select_by_count,
    select_for_single_user,
)
from tbstore.keywords.statistics.history import Histories
from tbstore.keywords.statistics.keyword_statistics import KeywordStatistics

SCORING_BATCH_SIZE = 8192  # In rows. It bounds memory, and keeps the arrays in the CPU cache.
_PINNED_GAIN = 1e30


def compute_candidate_values(
    statistics: KeywordStatistics,
    user: np.ndarray,
    keyword: np.ndarray,
    probabilities: np.ndarray,
    unseen_context_rate: float,
    is_eligible: np.ndarray | None = None,
) -> CandidateValues:
    """Return the terms of the paper's equation 2, with each (user, keyword) row as a candidate.

    Args:
        statistics: The graph and the ads.
        user: (n_rows,) Sorted.
        keyword: (n_rows,) Vocabulary indices.
        probabilities: (n_rows,) The probability of a click with the row's keyword as the context.
        unseen_context_rate: As in `UtilityModel`.
        is_eligible: (n_rows,) An ineligible row has no value, but is still a context for the others.
    """
    if statistics.graph.has_only_self_loops and statistics.ads is None:
        return CandidateValues(user, probabilities if is_eligible is None else probabilities * is_eligible)

    edges = statistics.neighbors.find_neighborhood(user, keyword)
    unseen_clicks = probabilities[edges.unseen_keyword_row] * edges.unseen_click_share
    unseen_probabilities = unseen_context_rate * np.bincount(edges.unseen_pair_id, unseen_clicks)

    # The first n_rows slots are the users' own keywords, and the rest are their unseen contexts.
    candidate = np.concatenate([edges.seen_keyword_row, edges.unseen_keyword_row])
    slot = np.concatenate([edges.seen_context_row, len(user) + edges.unseen_pair_id])
    value = np.concatenate([probabilities, unseen_probabilities])[slot]
    if statistics.ads is not None:
        context = np.concatenate([keyword[edges.seen_context_row], edges.unseen_context])
        entries, slot, factor = statistics.ads.split_slots_by_ad(slot, context, keyword[candidate])
        candidate = candidate[entries]
        value = value[entries] * factor
    if is_eligible is not None:
        value = value * is_eligible[candidate]
    return CandidateValues.from_entries(user, candidate, slot, value)


@dataclass(frozen=True)
class Profiler:
    model: UtilityModel
    statistics: KeywordStatistics
    eligible_ages: np.ndarray | None = None  # (MAX_AGE_DAYS + 1,) Whether each age reaches the minimum lift.

    def _score_candidates(self, histories: Histories) -> CandidateValues:
        probabilities = self.model.predict_probabilities(histories, self.statistics.log_statistics)
        is_eligible = None if self.eligible_ages is None else self.eligible_ages[histories.age]
        return compute_candidate_values(
            self.statistics,
            histories.user,
            histories.keyword,
            probabilities,
            self.model.unseen_context_rate,
            is_eligible,
        )

    def select_single_profile(self, history: Histories, size: int, is_pinned: np.ndarray) -> np.ndarray:
        """Return the row indices of one user's profile, starting with the rows that `is_pinned` (n_rows,) marks."""
        values = self._score_candidates(history)
        values.exclusive_value[is_pinned] = _PINNED_GAIN
        return np.array(select_for_single_user(values, size), np.intp)

    def select_profiles(self, histories: Histories, budget: int, costs: np.ndarray | None = None) -> Selection:
        """Select every user's profile. `budget` is a keyword count, or a sum of `costs` (n_keywords,) if given."""
        user = histories.user
        # Each batch starts at a user's first row.
        batch_starts = np.unique(user.searchsorted(user[::SCORING_BATCH_SIZE])).tolist() or [0]
        rows = []
        gains = []
        for start, end in pairwise([*batch_starts, len(user)]):
            batch = histories.select_rows(slice(start, end))
            values = self._score_candidates(batch)
            if costs is None:
                selection = select_by_count(values, budget)
            else:
                selection = select_by_cost(values, budget, costs[batch.keyword])
            rows.append(start + selection.rows)
            gains.append(selection.gains)
        return Selection(np.concatenate(rows), np.concatenate(gains))
