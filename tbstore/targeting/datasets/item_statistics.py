"""Point-in-time statistics of a campaign's items over all users: their popularity, and the items related to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from tbstore.db.compiler.model_inputs import HALF_LIFE_DAYS
from tbstore.features.users import UserDays
from tbstore.targeting.datasets.timelines import (
    ACTIVE_DAYS,
    HALF_LIFE_10D,
    HALF_LIFE_120D,
    Summaries,
    Timelines,
)
from tbstore.utils.arrays import mark_run_starts

STATISTICS_LOOKBACK_DAYS = 365  # Three times the longest half-life, after which a day has little weight.
MAX_RELATED_PAIRS = 400
MAX_RIDGE_PAIRS = 1200
RIDGE_PENALTY = 300

# The columns of `CampaignStatistics.relation_weights`: cosine similarity, its cube, and ridge coefficients.
RELATION_COUNT = 3
LOOSELY_RELATED, CLOSELY_RELATED, PREDICTIVE = range(RELATION_COUNT)


@dataclass(frozen=True)
class CampaignStatistics:
    """The statistics of one campaign as of one day."""

    values: np.ndarray  # (n_statistics,) in the order of model_inputs.STATISTIC_LABELS
    related_pairs: np.ndarray  # (n_related,) ascending pair indices
    relation_weights: np.ndarray  # (n_related, RELATION_COUNT)


class _WeightedPairs(NamedTuple):
    pairs: np.ndarray  # (n,) pair indices
    weights: np.ndarray  # (n,)


def _build_matrix(batches: Sequence[Summaries], column: int, shape: tuple[int, int]) -> sparse.csc_array:
    """Return one summary column as a matrix of shape (n_rows, n_keys)."""
    if not batches:
        return sparse.csc_array(shape, dtype=np.float32)
    rows = np.concatenate([batch.rows for batch in batches])
    keys = np.concatenate([batch.keys for batch in batches])
    values = np.concatenate([batch.values[:, column] for batch in batches])
    return sparse.csc_array((values, (rows, keys)), shape)


def _find_top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest values, unordered."""
    return np.arange(len(values)) if len(values) <= count else np.argpartition(-values, count)[:count]


class ItemStatistics:
    """Computes campaign statistics from a sample of users. Those of one campaign do not depend on the others."""

    def __init__(
        self, sample: Timelines, conversion_membership: sparse.csr_array, excluded_pairs: Sequence[np.ndarray]
    ) -> None:
        """
        Args:
            sample: Timelines by pair.
            conversion_membership: (n_pairs, n_campaigns), with 1 where the pair is a conversion.
            excluded_pairs: For each campaign, the indices of the pairs that must not count as related.
        """
        self._sample = sample
        self._excluded_pairs = excluded_pairs
        self._conversions = sample.group_keys(conversion_membership)
        self._all_activity = sample.group_keys(sparse.csr_array(np.ones((sample.key_count, 1), np.int8)))
        self._item_counts = conversion_membership.sum(axis=0)  # (n_campaigns,)
        self._users = sample.users[mark_run_starts(sample.users)]

    def compute_statistics(self, day: int) -> list[CampaignStatistics]:
        """Return the statistics of each campaign as of `day`."""
        rows = UserDays(self._users, np.full(len(self._users), day))
        conversion_summaries = list(self._conversions.iter_summaries(rows))
        # Square roots of decayed active days, of shapes (n_users, n_pairs) and (n_users, n_campaigns).
        interests = _build_matrix(
            list(self._sample.iter_summaries(rows)), HALF_LIFE_120D, (len(rows), self._sample.key_count)
        ).sqrt()
        conversions = _build_matrix(conversion_summaries, HALF_LIFE_120D, (len(rows), len(self._item_counts))).sqrt()

        popularity = self._compute_popularity(rows, conversion_summaries, np.diff(conversions.indptr))
        similar = self._find_similar_pairs(interests, conversions)
        predictive = self._find_predictive_pairs(interests, conversions)
        return [_merge_relations(*parts) for parts in zip(popularity, similar, predictive, strict=True)]

    def _compute_popularity(
        self, rows: UserDays, conversion_summaries: Sequence[Summaries], converter_counts: np.ndarray
    ) -> np.ndarray:
        """Return (n_campaigns, n_statistics). `converter_counts` has shape (n_campaigns,)."""
        half_life_count = len(HALF_LIFE_DAYS)
        total_activity = np.ones(half_life_count)  # Starting at 1 avoids a division by zero.
        for batch in self._all_activity.iter_summaries(rows):
            total_activity += batch.values[:, :half_life_count].sum(axis=0, dtype=float)
        shape = (len(rows), len(self._item_counts))
        totals = [_build_matrix(conversion_summaries, column, shape).sum(axis=0) for column in range(ACTIVE_DAYS + 1)]
        shares = np.column_stack(totals[:half_life_count]) / total_activity  # (n_campaigns, n_half_lives)
        trends = (shares[:, HALF_LIFE_10D] + 1e-6) / (shares[:, HALF_LIFE_120D] + 1e-6)
        repeat_rates = totals[ACTIVE_DAYS] / (converter_counts + 1)
        return np.column_stack([shares, trends, repeat_rates, self._item_counts]).astype(np.float32)

    def _find_similar_pairs(self, interests: sparse.csc_array, conversions: sparse.csc_array) -> list[_WeightedPairs]:
        """Return each campaign's nearest pairs by cosine similarity over users, scaled to a maximum of 1.

        Users are weighted by their inverse squared norm, so that one with many interests counts for less.
        """
        user_weights = sparse.diags_array(1 / (interests.power(2).sum(axis=1) + 10))
        pair_norms = np.sqrt((user_weights @ interests.power(2)).sum(axis=0) + 0.05)  # (n_pairs,)
        dot_products = sparse.csc_array(interests.T @ (user_weights @ conversions))  # (n_pairs, n_campaigns)
        dot_products.sort_indices()
        results = []
        for campaign_index, excluded_pairs in enumerate(self._excluded_pairs):
            column = slice(*dot_products.indptr[campaign_index : campaign_index + 2])
            pairs = dot_products.indices[column]
            is_allowed = ~np.isin(pairs, excluded_pairs)
            cosines = (dot_products.data[column] / pair_norms[pairs])[is_allowed]
            top = _find_top_indices(cosines, MAX_RELATED_PAIRS)
            results.append(_WeightedPairs(pairs[is_allowed][top], cosines[top] / cosines.max(initial=1e-9)))
        return results

    def _find_predictive_pairs(
        self, interests: sparse.csc_array, conversions: sparse.csc_array
    ) -> list[_WeightedPairs]:
        """Return the largest coefficients of a ridge regression of each campaign's conversions on the top pairs.

        Unlike cosine similarity, it discounts pairs that are correlated with each other. The normal equations are
        solved once for all campaigns, by Cholesky factorization.
        """
        pair_totals = interests.sum(axis=0)
        pairs = _find_top_indices(pair_totals, min(MAX_RIDGE_PAIRS, int(np.count_nonzero(pair_totals))))
        design = interests[:, pairs].astype(float)  # (n_users, n_top_pairs)
        gram = (design.T @ design).toarray() + RIDGE_PENALTY * np.eye(len(pairs))
        factor = linalg.cho_factor(gram, check_finite=False)
        # (n_top_pairs, n_campaigns)
        solutions = linalg.cho_solve(factor, (design.T @ conversions).toarray(), check_finite=False)

        exclusion_masks = [np.isin(pairs, excluded_pairs) for excluded_pairs in self._excluded_pairs]
        is_excluded_by_any = np.any(exclusion_masks, axis=0)
        # The columns of the inverse Gram matrix for the excluded pairs.
        inverse = linalg.cho_solve(factor, np.eye(len(pairs))[:, is_excluded_by_any], check_finite=False)
        results = []
        for solution, is_excluded in zip(solutions.T, exclusion_masks, strict=True):
            # Restricted least squares: constrain the coefficients of the excluded pairs to 0 without refitting.
            inverse_columns = inverse[:, is_excluded[is_excluded_by_any]]
            multipliers = np.linalg.solve(inverse_columns[is_excluded], solution[is_excluded])
            coefficients = (solution - inverse_columns @ multipliers)[~is_excluded]
            top = _find_top_indices(np.abs(coefficients), MAX_RELATED_PAIRS)
            results.append(_WeightedPairs(pairs[~is_excluded][top], coefficients[top]))
        return results


def _merge_relations(values: np.ndarray, similar: _WeightedPairs, predictive: _WeightedPairs) -> CampaignStatistics:
    related_pairs = np.union1d(similar.pairs, predictive.pairs)
    weights = np.zeros((len(related_pairs), RELATION_COUNT), np.float32)
    similar_indices = np.searchsorted(related_pairs, similar.pairs)
    for relation, similarities in [(LOOSELY_RELATED, similar.weights), (CLOSELY_RELATED, similar.weights**3)]:
        weights[similar_indices, relation] = similarities / (similarities.sum() + 1e-9)
    weights[np.searchsorted(related_pairs, predictive.pairs), PREDICTIVE] = predictive.weights
    return CampaignStatistics(values, related_pairs, weights)
