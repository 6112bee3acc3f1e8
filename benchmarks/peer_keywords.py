"""Profiles by predict_proba and plain greedy, a user at a time. The inputs and the utility's terms are tbstore's."""

from collections import defaultdict

import numpy as np
from sklearn.linear_model import LogisticRegression

import tbstore
from tbstore.db.queries.models import load_model
from tbstore.keywords.models.inputs import build_inputs
from tbstore.keywords.models.utility import MODEL_KIND, MODEL_NAME
from tbstore.keywords.selection.greedy import CandidateValues, Selection
from tbstore.keywords.selection.profiler import compute_candidate_values
from tbstore.keywords.statistics.history import Histories
from tbstore.keywords.statistics.keyword_statistics import KeywordStatistics


def select_naive_greedy(values: CandidateValues, size: int) -> tuple[list[int], list[float]]:
    """Return the selected rows and their gains. Each step recomputes every remaining candidate's gain."""
    exclusive_values = dict(enumerate(values.exclusive_value.tolist()))
    entries_by_row = [[] for _ in exclusive_values]
    for row, slot, value in zip(values.candidate.tolist(), values.slot.tolist(), values.value.tolist(), strict=True):
        entries_by_row[row].append((slot, value))
    covered_values: dict[int, float] = defaultdict(float)
    rows = []
    gains = []
    while len(rows) < size:
        best_row = None
        best_gain = 0.0
        for row, gain in exclusive_values.items():
            for slot, value in entries_by_row[row]:
                if value > covered_values[slot]:
                    gain += value - covered_values[slot]
            if gain > best_gain:
                best_row = row
                best_gain = gain
        if best_row is None:
            break
        del exclusive_values[best_row]
        covered_values.update((slot, value) for slot, value in entries_by_row[best_row] if value > covered_values[slot])
        rows.append(best_row)
        gains.append(best_gain)
    return rows, gains


class PeerProfiler:
    """A replacement for tbstore's `Profiler`, with the coefficients of the store's logistic model."""

    def __init__(self, url: str, statistics: KeywordStatistics) -> None:
        with tbstore.connect(url).open_connection() as connection:
            parameters = load_model(connection, MODEL_KIND, MODEL_NAME).parameters
        calibration_slope, calibration_intercept = parameters["calibration"]
        self.statistics = statistics
        self._unseen_context_rate = parameters["spill"]
        self._model = LogisticRegression()
        self._model.classes_ = np.arange(2)
        self._model.coef_ = calibration_slope * np.array([parameters["fitted"]["weights"]])
        self._model.intercept_ = calibration_slope * parameters["fitted"]["intercept"] + calibration_intercept

    def _select_rows(self, keywords: np.ndarray, inputs: np.ndarray, size: int) -> tuple[list[int], list[float]]:
        probabilities = self._model.predict_proba(inputs)[:, 1]
        user = np.zeros(len(keywords), np.int64)
        values = compute_candidate_values(self.statistics, user, keywords, probabilities, self._unseen_context_rate)
        return select_naive_greedy(values, size)

    def select_single_profile(self, history: Histories, size: int, is_pinned: np.ndarray) -> np.ndarray:
        assert not is_pinned.any()
        rows, _ = self._select_rows(history.keyword, build_inputs(history, self.statistics.log_statistics), size)
        return np.array(rows)

    def select_profiles(self, histories: Histories, size: int, costs: None) -> Selection:
        inputs = build_inputs(histories, self.statistics.log_statistics)
        rows_by_user = np.split(np.arange(len(inputs)), np.flatnonzero(np.diff(histories.user)) + 1)
        profiles = [self._select_rows(histories.keyword[rows], inputs[rows], size) for rows in rows_by_user]
        selected_rows = [rows[indices] for rows, (indices, _) in zip(rows_by_user, profiles, strict=True)]
        return Selection(np.concatenate(selected_rows), np.concatenate([gains for _, gains in profiles]))
