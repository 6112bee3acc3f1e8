"""The features that are passed to a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tbstore.targeting.datasets.feature_columns import FeatureColumns
from tbstore.targeting.datasets.inputs import InputColumns, InputTable
from tbstore.targeting.datasets.view_inputs import ViewInputTable

ROW_BLOCK_SIZE = 8192


@dataclass
class FeatureSet:
    """The features of some (user, day) rows. Each part is read only if a model needs it."""

    inputs: InputTable | None = None
    columns: FeatureColumns | None = None  # For the paper's recipe.
    view_inputs: ViewInputTable = field(default_factory=ViewInputTable)


class Predictor(Protocol):
    def predict_margins(self, batch: "FeatureBatch") -> np.ndarray:
        """Return the uncalibrated score of each row, of shape (n_rows,)."""


class FeatureBatch:
    """The ascending `rows` of a feature set for one campaign. It caches dense inputs and margins across models."""

    def __init__(self, features: FeatureSet, campaign_index: int, rows: np.ndarray) -> None:
        self.features = features
        self.campaign_index = campaign_index
        self.rows = rows
        self._columns: InputColumns = {}
        self._margins_by_model_id: dict[int, tuple[Predictor, np.ndarray]] = {}

    @classmethod
    def from_columns(cls, columns: InputColumns) -> "FeatureBatch":
        """Return a batch of dense inputs that have already been computed."""
        batch = cls(FeatureSet(), 0, np.arange(len(next(iter(columns.values())))))
        batch._columns = columns
        return batch

    def build_input_matrix(self, input_ids: Sequence[str], block: slice = slice(None)) -> np.ndarray:
        """Return a column-major float32 matrix of shape (n_rows in `block`, len(input_ids))."""
        if not self._columns:
            assert self.features.inputs is not None
            self._columns = self.features.inputs.build_columns(self.campaign_index, self.rows)
            self._columns |= self.features.view_inputs.build_columns(self.campaign_index, self.rows)
        return np.array([self._columns[input_id][block] for input_id in input_ids], np.float32).T

    def map_blocks(self, function: Callable[[np.ndarray], np.ndarray], input_ids: Sequence[str]) -> np.ndarray:
        """Apply `function` to the input matrix of each block of rows, and return the results, of shape (n_rows,)."""
        results = np.empty(len(self.rows))
        for start in range(0, len(results), ROW_BLOCK_SIZE):
            block = slice(start, start + ROW_BLOCK_SIZE)
            results[block] = function(self.build_input_matrix(input_ids, block))
        return results

    def get_margins(self, model: Predictor) -> np.ndarray:
        """Return the margins of `model`, cached because tuning evaluates a model both alone and in a blend."""
        if id(model) not in self._margins_by_model_id:
            # The reference to the model prevents its id from being reused.
            self._margins_by_model_id[id(model)] = (model, model.predict_margins(self))
        return self._margins_by_model_id[id(model)][1]
