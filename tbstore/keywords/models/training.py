"""Trains the utility model by simulating profile construction on earlier days."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tbstore.db.connection import Connection
from tbstore.db.queries.models import Json, add_model_versions
from tbstore.errors import TrainingError
from tbstore.keywords.arrays import pack_pairs
from tbstore.keywords.defaults import HORIZON_DAYS, LEARNERS, check_minimum
from tbstore.keywords.models.inputs import INPUT_NAMES, build_inputs
from tbstore.keywords.models.learners import build_fixed_rule, build_scorer, fit_learner
from tbstore.keywords.models.utility import MODEL_KIND, MODEL_NAME, UtilityModel
from tbstore.keywords.settings import require_event_types
from tbstore.keywords.statistics.events import Clicks
from tbstore.keywords.statistics.history import Histories
from tbstore.keywords.statistics.keyword_statistics import KeywordStatistics
from tbstore.keywords.statistics.source import KeywordSource, open_keyword_source
from tbstore.learning.calibration import fit_calibration
from tbstore.utils.days import from_day_number
from tbstore.utils.progress import format_count, log, track_progress

FIXED_RULE = "fixed rule"
MAX_POSITIVES = 40_000
NEGATIVES_PER_POSITIVE = 5
MIN_EXAMPLES_PER_CLASS = 30
CALIBRATION_SHARE = 0.2
UNSEEN_RATE_PRIOR = 0.5
UNSEEN_RATE_PRIOR_WEIGHT = 5  # In expected clicks.
MAX_UNSEEN_RATE_ROWS = 100_000


def check_learner(learner: str) -> None:
    if learner not in LEARNERS:
        raise TrainingError(f"There is no learner {learner!r}. The learners are: {', '.join(LEARNERS)}")


@dataclass(frozen=True)
class TrainingOptions:
    learner: str
    horizon_days: int | None
    max_cutoffs: int

    def __post_init__(self) -> None:
        check_minimum(1, horizon=self.horizon_days, cutoffs=self.max_cutoffs)
        check_learner(self.learner)


class CutoffData(NamedTuple):
    """What was known on a cutoff day, and the clicks in the horizon after it."""

    histories: Histories
    statistics: KeywordStatistics
    clicks: Clicks


@dataclass(frozen=True)
class Examples:
    """An example is a keyword that a user had before a cutoff day. It is positive if they click within the horizon."""

    inputs: np.ndarray  # (n_examples, n_inputs)
    labels: np.ndarray  # (n_examples,)
    weights: np.ndarray  # (n_examples,) The inverse of the sampling rate.
    is_held_out: np.ndarray  # (n_examples,) The calibration set, which is split by user.
    cutoff_days: list[int]
    latest_cutoff: CutoffData | None

    @property
    def are_too_few(self) -> bool:
        class_counts = np.bincount(self.labels[~self.is_held_out], minlength=2)
        return bool(class_counts.min() < MIN_EXAMPLES_PER_CLASS)


def choose_default_horizon(source: KeywordSource) -> int:
    """Return HORIZON_DAYS, or fewer days if the log would not span five horizons."""
    return min(HORIZON_DAYS, max(1, (source.end_day - source.first_day) // 5))


def build_examples(source: KeywordSource, end_day: int, horizon_days: int, max_cutoffs: int) -> Examples:
    """Build examples from the events before `end_day`. A log that is too large for memory is sampled by user."""
    cutoff_days = list(range(end_day - horizon_days, source.first_day, -horizon_days))[:max_cutoffs]
    # The empty batch sets the dtypes and shapes if there is no cutoff.
    batches = [(np.zeros((0, len(INPUT_NAMES)), np.float32), np.zeros(0, bool), np.zeros(0), np.zeros(0, bool))]
    latest_cutoff = None
    with track_progress("Making examples") as report_progress:
        first_day = source.compute_history_start(min(cutoff_days, default=end_day))
        events = source.sample_events(first_day, end_day).sort_users_by_fingerprint()
        rng = np.random.default_rng(0)
        is_held_out_user = rng.random(len(events.user_keys)) < CALIBRATION_SHARE
        for index, day in enumerate(cutoff_days):
            histories = events.build_histories(day)
            clicks = events.count_clicks(day, day + horizon_days)
            statistics = source.read_statistics(day)
            if index == 0:
                latest_cutoff = CutoffData(histories, statistics, clicks)
            labels = clicks.mark_clicked(histories.user, histories.keyword)
            sampling_rates = _compute_sampling_rates(labels, MAX_POSITIVES / len(cutoff_days))
            rows = np.flatnonzero(rng.random(len(labels)) < sampling_rates)
            inputs = build_inputs(histories.select_rows(rows), statistics.log_statistics)
            batches.append((inputs, labels[rows], 1 / sampling_rates[rows], is_held_out_user[histories.user[rows]]))
            report_progress((index + 1) / len(cutoff_days))
    inputs, labels, weights, is_held_out = map(np.concatenate, zip(*batches, strict=True))
    return Examples(inputs, labels, weights, is_held_out, cutoff_days, latest_cutoff)


def _compute_sampling_rates(labels: np.ndarray, max_positives: float) -> np.ndarray:
    """Return each example's probability of being kept when the classes are downsampled, of shape (n_examples,)."""
    positive_count = min(max(labels.sum(), MIN_EXAMPLES_PER_CLASS), max_positives)
    target_counts = np.array([NEGATIVES_PER_POSITIVE * positive_count, positive_count])
    class_counts = np.maximum(np.bincount(labels, minlength=2), 1)
    return np.minimum(1, target_counts / class_counts)[labels.astype(int)]


def fit_model(examples: Examples, learner: str) -> tuple[Json, Json]:
    """Fit and calibrate `learner`, and return the parameters of a `UtilityModel` and its metrics."""
    from sklearn.metrics import roc_auc_score

    labels = examples.labels
    is_held_out = examples.is_held_out
    positive_count = int(labels.sum())
    metrics: Json = {"learner": learner, "examples": len(labels), "positives": positive_count, "auc": None}
    if examples.are_too_few:
        log.warning(
            "The log gives %s with a click and %s without, too few to learn from. "
            "Using a fixed rule on frequency and recency instead: train again when there are more days.",
            format_count(positive_count, "example"),
            f"{len(labels) - positive_count:,}",
        )
        fitted = build_fixed_rule()
        metrics["learner"] = FIXED_RULE
    else:
        fitted = fit_learner(learner, examples.inputs[~is_held_out], labels[~is_held_out])

    parameters: Json = {"fitted": fitted, "calibration": (1.0, 0.0), "spill": UNSEEN_RATE_PRIOR}
    if len(labels):
        held_out_has_both_classes = len(np.unique(labels[is_held_out])) == 2
        rows = is_held_out if held_out_has_both_classes else np.ones(len(labels), bool)
        margins = build_scorer(fitted)(examples.inputs[rows])
        parameters["calibration"] = fit_calibration(margins, labels[rows], examples.weights[rows])
        if held_out_has_both_classes:
            metrics["auc"] = float(roc_auc_score(labels[rows], margins, sample_weight=examples.weights[rows]))
    if examples.latest_cutoff:
        parameters["spill"] = _estimate_unseen_context_rate(UtilityModel(parameters), examples.latest_cutoff)
    return parameters, metrics


def _estimate_unseen_context_rate(model: UtilityModel, cutoff: CutoffData) -> float:
    """Return the ratio of observed to expected clicks in contexts that users had not had, shrunk to the prior."""
    histories = cutoff.histories.select_rows(slice(MAX_UNSEEN_RATE_ROWS))
    neighborhood = cutoff.statistics.neighbors.find_neighborhood(histories.user, histories.keyword)
    user = histories.user[neighborhood.unseen_keyword_row]
    is_clicked = cutoff.clicks.mark_clicked(user, neighborhood.unseen_context)
    observed = len(np.unique(pack_pairs(user, neighborhood.unseen_context)[is_clicked]))
    probabilities = model.predict_probabilities(histories, cutoff.statistics.log_statistics)
    expected = probabilities[neighborhood.unseen_keyword_row] @ neighborhood.unseen_click_share
    return float((observed + UNSEEN_RATE_PRIOR_WEIGHT * UNSEEN_RATE_PRIOR) / (expected + UNSEEN_RATE_PRIOR_WEIGHT))


def train_model(connection: Connection, options: TrainingOptions) -> dict[str, Any]:
    """Train and store the model's next version, and return its version number, metrics and training period."""
    with open_keyword_source(connection) as source:
        log_days = source.end_day - source.first_day
        if options.horizon_days and options.horizon_days >= log_days:
            raise TrainingError(
                f"The log spans {format_count(log_days, 'day')}, so a horizon of {options.horizon_days} leaves no "
                "history. Lower --horizon, or load more days."
            )
        horizon_days = options.horizon_days or choose_default_horizon(source)
        examples = build_examples(source, source.end_day, horizon_days, options.max_cutoffs)
    with track_progress("Training"):
        parameters, metrics = fit_model(examples, options.learner)
    period = {
        "horizon_days": horizon_days,
        "cutoffs": len(examples.cutoff_days),
        "trained_through": from_day_number(source.end_day - 1),
    }
    event_types = require_event_types(connection).by_kind
    settings = period | {"event_types": event_types, "inputs": INPUT_NAMES, "known_at": source.known_at}
    [(_, _, version)] = add_model_versions(connection, MODEL_KIND, {MODEL_NAME: (settings, metrics, parameters)})
    return {"version": version} | metrics | period
