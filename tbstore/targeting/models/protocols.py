"""The interfaces of a recipe, which is a training procedure, and of the models that it fits."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tbstore.db.queries.models import Json
from tbstore.targeting.datasets.batches import FeatureBatch, Predictor
from tbstore.targeting.datasets.dataset import Dataset
from tbstore.utils.progress import ProgressCallback


class Attribution(NamedTuple):
    """An additive decomposition of margins: a row's margin is `base_margin` plus the sum of its `contributions`."""

    input_ids: Sequence[str]
    values: np.ndarray  # (n_rows, n_inputs)
    contributions: np.ndarray  # (n_rows, n_inputs)
    base_margin: float


class Model(Predictor, Protocol):
    def compute_attribution(self, batch: FeatureBatch) -> Attribution: ...

    def to_json(self) -> Json: ...


# Takes a campaign index and setting indices, and returns a fitted model for each setting. It must be picklable or
# survive a fork.
Learner = Callable[[int, Sequence[int]], list[Model]]


class Recipe(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> Sequence[Json]:
        """The hyperparameter settings to compare on the validation examples. The first is the default."""

    @property
    def predicts_log_odds(self) -> bool:
        """Whether the margins approximate log-odds before calibration."""

    def prepare_learner(
        self,
        dataset: Dataset,
        row_mask: np.ndarray,
        setting_indices: Collection[int],
        report_progress: ProgressCallback,
    ) -> Learner:
        """Fit what all campaigns share. This and the learner use only the rows in `row_mask`, of shape (n_rows,)."""
