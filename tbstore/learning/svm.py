"""L1-regularized linear SVMs with balanced classes, for many problems that take their rows from one matrix.

The objective is that of scikit-learn's LinearSVC(penalty="l1", class_weight="balanced"): the L1 norm of the weights,
including the intercept, plus C times the weighted squared hinge loss. Most solutions have a few dozen nonzero weights.
An orthant-based Newton method on that active set takes a few small steps, where LinearSVC's coordinate descent makes
many passes over the whole matrix.
"""

import threading
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpotrf, dtrtrs
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from tbstore.utils.arrays import concatenate_ranges

TOLERANCE = 0.01  # The largest allowed violation of the optimality (KKT) conditions, relative to the penalty.
MAX_ITERATIONS = 100
MAX_STEP_HALVINGS = 20
BASE_NEW_COLUMNS = 16  # A step adds at most this many columns, plus the size of the active set.
MAX_ACTIVE_COLUMNS = 250  # A step's cost is cubic in the size of the active set. Above this size, LinearSVC is faster.
# Added to the Hessian's diagonal, which duplicate columns would make singular.
RELATIVE_DAMPING = 1e-4
ABSOLUTE_DAMPING = 1e-7

# LIBLINEAR has one random generator per process, so concurrent fits would not be reproducible.
_LIBLINEAR_LOCK = threading.Lock()


class SvmSolution(NamedTuple):
    columns: np.ndarray  # (n_nonzero,) The columns with nonzero weights.
    weights: np.ndarray  # (n_nonzero,)
    intercept: float


class SvmSolver:
    def __init__(self, matrix: sparse.csc_array, column_groups: np.ndarray) -> None:
        """`matrix` has shape (n_rows, n_columns), and `column_groups` (n_columns,).

        Highly correlated columns should share a group id. The groups affect only the speed of convergence.
        """
        # The last column is constant, and its weight is the intercept.
        ones = sparse.csc_array(np.ones((matrix.shape[0], 1), np.float32))
        self._matrix = sparse.hstack([matrix, ones], format="csc", dtype=np.float32).tocsr()
        _, group_indices = np.unique(column_groups, return_inverse=True)
        self._column_groups = np.append(group_indices, len(column_groups))

    def solve_path(
        self, rows: np.ndarray, labels: np.ndarray, loss_weights: Sequence[float], tolerance: float = TOLERANCE
    ) -> list[SvmSolution]:
        """Return a solution for each of `loss_weights`, which are C * n_examples.

        `rows` (indices into the matrix) and `labels` (booleans) have shape (n_examples,).
        """
        if labels.all() or not labels.any():
            return [SvmSolution(np.empty(0, int), np.empty(0), 0.0)] * len(loss_weights)
        matrix = self._matrix[rows]
        newton = _ActiveSetNewton(matrix, labels, self._column_groups)
        solutions = {}
        for loss_weight in sorted(loss_weights):  # Each solution warm-starts the next.
            weights = newton.minimize_objective(1 / loss_weight, tolerance)
            if weights is None:
                weights = _fit_liblinear(matrix, labels, loss_weight, tolerance)
            columns = np.flatnonzero(weights[:-1] != 0)
            solutions[loss_weight] = SvmSolution(columns, weights[columns], float(weights[-1]))
        return [solutions[loss_weight] for loss_weight in loss_weights]


def _fit_liblinear(matrix: sparse.csr_array, labels: np.ndarray, loss_weight: float, tolerance: float) -> np.ndarray:
    """Return the weights, shape (n_columns,), by coordinate descent."""
    svm = LinearSVC(
        penalty="l1",
        C=loss_weight / len(labels),
        class_weight="balanced",
        fit_intercept=False,
        tol=tolerance,
        max_iter=MAX_ITERATIONS,
        random_state=0,
    )
    # A fit that has not converged is still a candidate, which the caller evaluates on validation data.
    with _LIBLINEAR_LOCK, warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return svm.fit(matrix, labels).coef_[0]


class _ActiveSetNewton:
    """Minimizes penalty * sum(|weights|) + sum(sample_weights * slacks ** 2) / 2.

    A residual is 1 - label * margin, with labels of -1 and 1, and a slack is max(residual, 0). Each class's sample
    weights sum to 1. The active set is the columns with nonzero weights.
    """

    def __init__(self, matrix: sparse.csr_array, labels: np.ndarray, column_groups: np.ndarray) -> None:
        self._transposed = matrix.T  # (n_columns, n_examples)
        self._csc_matrix = matrix.tocsc()  # (n_examples, n_columns)
        self._column_groups = column_groups  # (n_columns,)
        self._label_signs = np.where(labels, 1.0, -1.0)  # (n_examples,)
        self._sample_weights = np.where(labels, 1 / labels.sum(), 1 / (~labels).sum())  # (n_examples,)
        self._gradient_factors = -self._label_signs * self._sample_weights  # (n_examples,)
        self._set_iterate(np.empty(0, int), np.empty(0), np.ones(len(labels)))

    def minimize_objective(self, penalty: float, tolerance: float) -> np.ndarray | None:
        """Return the weights, shape (n_columns,), or None if the active set grows too large or a step fails."""
        for _ in range(MAX_ITERATIONS):
            # At the optimum, |gradient| <= penalty off the active set, and gradient = -penalty * sign(weight) on it.
            inactive_gradients = np.abs(self._gradient)  # (n_columns,)
            inactive_gradients[self._columns] = 0
            active_violations = np.abs(self._gradient[self._columns] + penalty * np.sign(self._weights))
            max_violation = active_violations.max(initial=inactive_gradients.max() - penalty)
            if max_violation <= tolerance * penalty:
                weights = np.zeros(len(self._gradient))
                weights[self._columns] = self._weights
                return weights

            candidates = self._find_candidate_columns(inactive_gradients, penalty)
            expected_active_count = len(self._columns) + len(candidates) // 4  # Most candidates never become active.
            if expected_active_count > MAX_ACTIVE_COLUMNS:
                return None
            order = np.argsort(-inactive_gradients[candidates], kind="stable")
            new_columns = candidates[order[: BASE_NEW_COLUMNS + len(self._columns)]]
            if not self._try_step(new_columns, penalty):
                return None
        return None

    def _find_candidate_columns(self, inactive_gradients: np.ndarray, penalty: float) -> np.ndarray:
        """Return the inactive columns that violate optimality most in their group. The rest seldom become active."""
        violators = np.flatnonzero(inactive_gradients > penalty)
        groups = self._column_groups[violators]
        max_by_group = np.zeros(len(inactive_gradients), np.float32)
        np.maximum.at(max_by_group, groups, inactive_gradients[violators])
        return violators[inactive_gradients[violators] == max_by_group[groups]]

    def _compute_objective(self, weights: np.ndarray, slacks: np.ndarray, penalty: float) -> float:
        return penalty * np.abs(weights).sum() + self._sample_weights @ np.square(slacks) / 2

    def _set_iterate(self, columns: np.ndarray, weights: np.ndarray, residuals: np.ndarray) -> None:
        is_active = weights != 0
        self._columns = columns[is_active]  # (n_active,)
        self._weights = weights[is_active]  # (n_active,)
        self._residuals = residuals  # (n_examples,)
        self._slacks = np.maximum(residuals, 0)  # (n_examples,)
        self._gradient = self._transposed @ (self._gradient_factors * self._slacks).astype(np.float32)  # (n_columns,)

    def _compute_hessian(self, columns: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the loss's Hessian in `columns`, shape (n_working, n_working), and those columns, transposed."""
        # SciPy's sparse indexing would take longer than the arithmetic. Shapes: (n_nonzero,)
        starts = self._csc_matrix.indptr[columns]
        counts = self._csc_matrix.indptr[columns + 1] - starts
        entries = concatenate_ranges(starts, counts)
        rows = self._csc_matrix.indices.take(entries)
        values = self._csc_matrix.data.take(entries)
        offsets = np.append(0, counts.cumsum()).astype(rows.dtype)
        block = sparse.csr_array((values, rows, offsets), (len(columns), len(self._slacks)))  # (n_working, n_examples)

        # Only examples inside the margin contribute curvature.
        curvatures = (self._sample_weights * (self._slacks > 0)).astype(np.float32)  # (n_examples,)
        rows = rows.astype(np.intp)
        flat_indices = rows * len(columns) + np.arange(len(columns)).repeat(counts)
        weighted_block = np.zeros(block.shape[::-1], np.float32)  # (n_examples, n_working)
        weighted_block.ravel()[flat_indices] = values * curvatures.take(rows)
        return block @ weighted_block, block

    def _try_step(self, new_columns: np.ndarray, penalty: float) -> bool:
        """Take a Newton step in the active set and `new_columns`. Return False if no step lowers the objective."""
        # Shapes in this block: (n_working,)
        columns = np.concatenate([self._columns, new_columns])
        magnitudes = np.concatenate([np.abs(self._weights), np.zeros(len(new_columns))])
        signs = np.sign(np.concatenate([self._weights, -self._gradient[new_columns]]))
        gradient = signs * self._gradient[columns] + penalty  # Of the objective, with respect to the magnitudes.

        hessian, block = self._compute_hessian(columns)
        hessian = hessian * signs * signs[:, None]
        hessian.flat[:: len(columns) + 1] += RELATIVE_DAMPING * hessian.diagonal() + ABSOLUTE_DAMPING

        # With the signs fixed and hessian = R.T @ R, minimizing the quadratic model is non-negative least squares:
        # min |R @ x - (R @ magnitudes - inv(R.T) @ gradient)| for x >= 0. Calling LAPACK directly skips input checks.
        cholesky_factor, error_code = dpotrf(hessian)
        if error_code:
            return False
        scaled_gradient, _ = dtrtrs(cholesky_factor, gradient, trans=1)
        try:
            target_magnitudes, _ = nnls(cholesky_factor, cholesky_factor @ magnitudes - scaled_gradient)
        except RuntimeError:
            return False
        step = target_magnitudes - magnitudes

        # Backtracking line search.
        residual_decrease = self._label_signs * (block.T @ (signs * step).astype(np.float32))  # (n_examples,)
        objective = self._compute_objective(magnitudes, self._slacks, penalty)
        for halving_count in range(MAX_STEP_HALVINGS):
            new_magnitudes = magnitudes + step / 2**halving_count
            residuals = self._residuals - residual_decrease / 2**halving_count
            if self._compute_objective(new_magnitudes, np.maximum(residuals, 0), penalty) < objective:
                self._set_iterate(columns, signs * new_magnitudes, residuals)
                return True
        return False
