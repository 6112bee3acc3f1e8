"""Logistic regression with a Gaussian prior, for small problems, of which a training run solves thousands.

The method is Newton's, with step halving (iteratively reweighted least squares). Unlike scikit-learn's
LogisticRegression, it supports a prior mean, a precision per coefficient and an offset, which calibration needs.
"""

import numpy as np

MAX_ITERATIONS = 50
# The bound on the squared Newton decrement, in log-likelihood. A final full step reduces it to about its square.
TOLERANCE = 1e-3
HESSIAN_JITTER = 1e-9  # Keeps the Hessian invertible where a prior precision is 0.


def fit_logistic(
    inputs: np.ndarray,
    targets: np.ndarray,
    sample_weights: np.ndarray,
    prior_mean: np.ndarray,
    prior_precision: np.ndarray,
    offset: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Return the maximum a posteriori coefficients, shape (n_inputs,).

    Args:
        inputs: Shape (n_inputs, n_examples). An intercept needs a row of ones.
        targets: Labels or probabilities, shape (n_examples,).
        sample_weights: Shape (n_examples,).
        prior_mean: Shape (n_inputs,). The iteration starts here.
        prior_precision: Shape (n_inputs,). 0 leaves a coefficient unpenalized.
        offset: Added to the logits. A scalar, or shape (n_examples,).
    """

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log posterior, and the predicted probabilities, shape (n_examples,)."""
        logits = coefficients @ inputs + offset
        # Several times faster than np.logaddexp and scipy.special.expit.
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        log_loss = sample_weights @ (softplus - targets * logits)
        penalty = prior_precision @ (coefficients - prior_mean) ** 2 / 2
        return log_loss + penalty, np.exp(logits - softplus)

    coefficients = prior_mean
    loss, probabilities = compute_loss(coefficients)
    for _ in range(MAX_ITERATIONS):
        residuals = sample_weights * (probabilities - targets)  # (n_examples,)
        curvatures = sample_weights * probabilities * (1 - probabilities)  # (n_examples,)
        gradient = inputs @ residuals + prior_precision * (coefficients - prior_mean)  # (n_inputs,)
        hessian = (inputs * curvatures) @ inputs.T + np.diag(prior_precision + HESSIAN_JITTER)  # (n_inputs, n_inputs)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < TOLERANCE:
            return coefficients - step

        new_loss, probabilities = compute_loss(coefficients - step)
        while new_loss > loss:
            step /= 2
            new_loss, probabilities = compute_loss(coefficients - step)
        coefficients = coefficients - step
        loss = new_loss
    return coefficients
