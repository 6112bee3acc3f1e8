"""The paper's three learners. Each returns its coefficients or trees as JSON, from which a scorer is built.

`inputs` has the shape (n_examples, n_inputs), and `labels` is a boolean array of shape (n_examples,).
"""

from collections.abc import Callable

import numpy as np

from tbstore.db.queries.models import Json
from tbstore.keywords.models.inputs import INPUT_NAMES
from tbstore.learning.forest import Forest
from tbstore.learning.trees import import_xgboost, serialize_trees

Scorer = Callable[[np.ndarray], np.ndarray]  # From inputs to margins.

# Relative to the summed loss on standardized inputs, so that their effect shrinks as the example count grows.
L1_PENALTY = 2.0
L2_PENALTY = 30.0
# SAGA stops when an epoch changes the weights by less than this ratio. On a large sample, the default of 1e-4 takes
# several times as long for the same AUC. On a small one, epochs are cheap and 1e-2 stops short of the optimum.
LARGE_SAMPLE_TOLERANCE = 1e-2
SMALL_SAMPLE_TOLERANCE = 1e-3
MIN_LARGE_SAMPLE_SIZE = 10_000

BOOSTING_ROUNDS = 60
XGBOOST_PARAMETERS = {
    "objective": "binary:logistic",
    "max_depth": 4,
    "eta": 0.15,
    "min_child_weight": 10,
    "max_bin": 64,
    "base_score": 0.5,  # A margin is then exactly the sum of the leaves.
}

# The fallback for a log with too few clicks to learn from. It prefers frequent, recent and popular keywords.
FIXED_RULE_WEIGHTS = {
    "search_logarithmic": 1.0,
    "click_logarithmic": 1.0,
    "log_recency": -0.3,
    "keyword_search_chance": 0.2,
}


def build_fixed_rule() -> Json:
    return {"weights": [FIXED_RULE_WEIGHTS.get(name, 0.0) for name in INPUT_NAMES], "intercept": -2.0}


def fit_learner(learner: str, inputs: np.ndarray, labels: np.ndarray) -> Json:
    """Fit `learner`, which is one of LEARNERS. A linear model's weights apply to unstandardized inputs."""
    if learner == "trees":
        return _fit_trees(inputs, labels)
    mean = inputs.mean(axis=0, dtype=float)
    std = inputs.std(axis=0, dtype=float)
    scale = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-6)
    standardized = (inputs - mean.astype(np.float32)) * scale.astype(np.float32)
    fit_linear = _fit_logistic if learner == "logistic" else _fit_perceptron
    standardized_weights, intercept = fit_linear(standardized, labels)
    weights = standardized_weights * scale
    return {"weights": weights, "intercept": intercept - weights @ mean}


def _fit_logistic(inputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weights and intercept of elastic-net logistic regression."""
    from sklearn.linear_model import LogisticRegression

    total_penalty = L1_PENALTY + L2_PENALTY
    model = LogisticRegression(
        C=1 / total_penalty,
        l1_ratio=L1_PENALTY / total_penalty,
        solver="saga",
        tol=LARGE_SAMPLE_TOLERANCE if len(labels) >= MIN_LARGE_SAMPLE_SIZE else SMALL_SAMPLE_TOLERANCE,
        max_iter=1000,
        random_state=0,
    ).fit(inputs, labels)
    return model.coef_[0].astype(float), float(model.intercept_[0])


def _fit_perceptron(inputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weights and intercept of the averaged max-margin perceptron: SGD on hinge loss at a constant step."""
    from sklearn.linear_model import SGDClassifier

    model = SGDClassifier(
        loss="hinge",
        penalty=None,
        learning_rate="constant",
        eta0=0.01,
        average=True,
        class_weight="balanced",
        max_iter=5,
        tol=None,
        random_state=0,
    ).fit(inputs, labels)
    return model.coef_[0].astype(float), float(model.intercept_[0])


def _fit_trees(inputs: np.ndarray, labels: np.ndarray) -> Json:
    xgboost = import_xgboost()
    booster = xgboost.train(XGBOOST_PARAMETERS, xgboost.DMatrix(inputs, labels), BOOSTING_ROUNDS)
    return {"trees": serialize_trees(booster)}


def build_scorer(fitted: Json) -> Scorer:
    if "trees" in fitted:
        return Forest(fitted["trees"]).predict_margins
    weights = np.array(fitted["weights"], np.float32)
    intercept = np.float32(fitted["intercept"])
    # A BLAS product's rounding depends on the row's index, but equal histories must get equal scores.
    return lambda inputs: np.einsum("ij,j->i", inputs, weights) + intercept
