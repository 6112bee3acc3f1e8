"""ROC AUC with its standard error, and evaluation curves. Example weights correct each metric for sampling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import ndtri

# The x values of the gains and ROC curves. Stored models have only the y values, so these must not change.
CURVE_SHARES = np.array([0, 0.005, 0.01, 0.02, 0.03, *np.linspace(0.05, 1, 20)])
CALIBRATION_BIN_COUNT = 6


@dataclass(frozen=True)
class Estimate:
    """A statistic with its influence function, clustered by user because one user's examples are correlated."""

    value: float
    influence: sparse.csr_array  # (1, n_users)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.influence - other.influence)

    @property
    def standard_error(self) -> float:
        return float(np.sqrt(np.square(self.influence.data).sum()))

    def compute_interval(self, comparison_count: int = 1) -> tuple[float, float]:
        """Return the 95% normal confidence interval, with a Bonferroni correction for `comparison_count` intervals."""
        half_width = -ndtri(0.025 / comparison_count) * self.standard_error
        return self.value - half_width, self.value + half_width


def compute_weighted_mean(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    shares = np.divide(weights, sum(weights))  # (n_estimates,)
    influences = sparse.vstack([estimate.influence for estimate in estimates], format="csr")  # (n_estimates, n_users)
    value = float(shares @ [estimate.value for estimate in estimates])
    return Estimate(value, sparse.csr_array(shares[None]) @ influences)


def _sum_weights_by_rank(ranks: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the total weight of the positives and of the negatives at each rank, each of shape (n_ranks,)."""
    totals = np.bincount(2 * ranks + labels, weights, 2 * ranks.max() + 2)
    return totals[1::2], totals[::2]


def estimate_auc(
    margins: np.ndarray, labels: np.ndarray, weights: np.ndarray, user_indices: np.ndarray, user_count: int
) -> Estimate | None:
    """Return the weighted ROC AUC with the influences of DeLong's method, or None unless both classes occur.

    All arrays have shape (n_examples,). `labels` is boolean, and `user_indices` is below `user_count`.
    """
    if labels.all() or not labels.any():
        return None
    # Only the positives are sorted. Their distinct margins get the odd ranks, highest first, and all negatives between
    # two of them share an even rank.
    sort_keys = -margins
    positive_keys = np.append(np.unique(sort_keys[labels]), np.inf)
    insertion_points = positive_keys.searchsorted(sort_keys)
    ranks = 2 * insertion_points + (positive_keys.take(insertion_points) == sort_keys)

    # DeLong's placement values, of shape (n_ranks,). Ties count as a half.
    positive, negative = _sum_weights_by_rank(ranks, labels, weights)
    negatives_below = 1 - (np.cumsum(negative) - negative / 2) / negative.sum()
    positives_above = (np.cumsum(positive) - positive / 2) / positive.sum()
    auc = float(positive @ negatives_below / positive.sum())

    negative_influence = (positives_above - auc) / negative.sum()
    positive_influence = (negatives_below - auc) / positive.sum()
    unit_influence = np.column_stack([negative_influence, positive_influence])  # (n_ranks, 2), by rank and label
    example_influence = (weights * unit_influence.take(2 * ranks + labels)).astype(np.float32)
    user_influence = sparse.csr_array((example_influence, user_indices, [0, len(labels)]), (1, user_count), copy=True)
    user_influence.sum_duplicates()
    return Estimate(auc, user_influence)


def compute_curves(probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, list[float]]:
    """Return "gains" and "roc" at CURVE_SHARES, and the "predicted" and "observed" rates of a calibration curve.

    All arrays have shape (n_examples,). Each calibration bin has the same expected number of positives.
    """
    _, ranks = np.unique(-probabilities, return_inverse=True)
    positive, negative = _sum_weights_by_rank(ranks, labels, weights)
    # Cumulative weights from the highest probability down, of shape (n_ranks + 1,).
    true_positives = np.append(0, np.cumsum(positive))
    false_positives = np.append(0, np.cumsum(negative))
    expected_positives = np.append(0, np.cumsum(np.bincount(ranks, weights * probabilities)))
    selected = true_positives + false_positives

    expected_at_edges = np.linspace(0, expected_positives[-1], CALIBRATION_BIN_COUNT + 1)
    bin_edges = np.interp(expected_at_edges, expected_positives, selected)
    recall = true_positives / true_positives[-1]
    curves = {
        "gains": np.interp(CURVE_SHARES, selected / selected[-1], recall),
        "roc": np.interp(CURVE_SHARES, false_positives / false_positives[-1], recall) * (CURVE_SHARES > 0),
        "predicted": np.diff(np.interp(bin_edges, selected, expected_positives)) / np.diff(bin_edges),
        "observed": np.diff(np.interp(bin_edges, selected, true_positives)) / np.diff(bin_edges),
    }
    return {name: [float(f"{value:.4g}") for value in curve] for name, curve in curves.items()}
