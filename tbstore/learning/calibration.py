"""Platt scaling, which maps a model's margins to probabilities.

Platt (1999), "Probabilistic outputs for support vector machines and comparisons to regularized likelihood methods".
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from tbstore.learning.regression import fit_logistic

# The fit uses standardized margins, so slopes here are in log-odds per standard deviation.
MIN_SLOPE = 1e-3
DEFAULT_PRIOR_SLOPE = 0.5
# The prior precisions of (slope, intercept), without and with a caller's prior.
DEFAULT_PRIOR_PRECISION = np.array([1.0, 0.0])
INFORMATIVE_PRIOR_PRECISION = np.array([20.0, 5.0])


class Calibration(NamedTuple):
    slope: float
    intercept: float

    def predict_probability(self, margins: np.ndarray) -> np.ndarray:
        """Return the calibrated probability of each of `margins`."""
        return expit(self.slope * np.asarray(margins, float) + self.intercept)


def fit_calibration(
    margins: np.ndarray,
    labels: np.ndarray,
    sample_weights: np.ndarray,
    *,
    prior: Calibration | None = None,
    slope: float | None = None,
) -> Calibration:
    """Fit a sigmoid to held-out examples. The fitted slope is positive, so calibration preserves the ranking.

    Args:
        margins: Shape (n_examples,).
        labels: Booleans, shape (n_examples,).
        sample_weights: Inverse sampling probabilities, shape (n_examples,).
        prior: The prior mean, for margins that are approximately log-odds. It weighs as much as a few positives.
        slope: A fixed slope. Only the intercept is then fitted.
    """
    margins = np.asarray(margins, float)
    positive_weight = sample_weights[labels].sum()
    negative_weight = sample_weights[~labels].sum()
    # Platt's smoothed targets keep the fit finite if the classes are separable, or one is absent.
    targets = np.where(labels, (positive_weight + 1) / (positive_weight + 2), 1 / (negative_weight + 2))

    mean = np.average(margins, weights=sample_weights)
    scale = margins.std() or 1.0
    standardized = (margins - mean) / scale
    if prior:
        prior_mean = np.array([prior.slope * scale, prior.slope * mean + prior.intercept])
        prior_precision = INFORMATIVE_PRIOR_PRECISION
    else:
        base_log_odds = np.log((positive_weight + 0.5) / (negative_weight + 0.5))
        prior_mean = np.array([DEFAULT_PRIOR_SLOPE, base_log_odds])
        prior_precision = DEFAULT_PRIOR_PRECISION

    ones = np.ones((1, len(margins)))

    def fit_intercept(fixed_slope: float) -> float:
        offset = fixed_slope * standardized
        return fit_logistic(ones, targets, sample_weights, prior_mean[1:], prior_precision[1:], offset)[0]

    if slope is None:
        inputs = np.vstack([standardized, ones])  # (2, n_examples)
        standardized_slope, intercept = fit_logistic(inputs, targets, sample_weights, prior_mean, prior_precision)
        if standardized_slope < MIN_SLOPE:
            standardized_slope = MIN_SLOPE
            intercept = fit_intercept(standardized_slope)
    else:
        standardized_slope = slope * scale
        intercept = fit_intercept(standardized_slope)
    return Calibration(float(standardized_slope / scale), float(intercept - standardized_slope * mean / scale))
