"""One gradient-boosted tree model for all campaigns, so that one with few conversions benefits from the others."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast
from uuid import UUID, uuid4

import numpy as np

from tbstore.db.queries.models import Json
from tbstore.learning.forest import Forest
from tbstore.learning.trees import deserialize_trees, import_xgboost, serialize_trees
from tbstore.targeting.datasets.batches import FeatureBatch
from tbstore.targeting.datasets.dataset import Dataset
from tbstore.targeting.datasets.examples import Examples, downsample_examples
from tbstore.targeting.models.protocols import Attribution, Learner
from tbstore.utils.progress import ProgressCallback

if TYPE_CHECKING:
    from xgboost import Booster

TREE_COUNT = 160
BIN_COUNT = 64
MAX_TOTAL_POSITIVES = 40_000
# With at most this many campaigns, each may have UPWEIGHT_FACTOR times the positives of an auxiliary campaign.
MAX_UPWEIGHTED_CAMPAIGNS = 20
UPWEIGHT_FACTOR = 4
XGBOOST_PARAMETERS = {
    "objective": "binary:logistic",
    "base_score": 0.5,  # A base margin of 0, so that a prediction is the sum of the trees.
    "eta": 0.08,
    "max_depth": 5,
    "min_child_weight": 10,
    "reg_lambda": 20,
    "subsample": 0.7,
    "colsample_bytree": 0.5,
    "max_bin": BIN_COUNT,
}


def deduplicate_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` and `inverse` such that `rows[inverse]` equals `values`, of shape (n_rows, n_inputs).

    Rows are grouped by a linear hash, and some duplicates may remain. np.unique would cost more than it saves.
    """
    hashes = values @ np.sqrt(np.arange(2, values.shape[1] + 2, dtype=values.dtype))
    _, first_indices, groups = np.unique(hashes, return_index=True, return_inverse=True)
    all_indices = np.arange(len(values))
    if 2 * len(first_indices) > len(values):
        return values, all_indices
    representatives = first_indices.take(groups)  # (n_rows,)
    columns = values.T
    equals_representative = (columns == columns.take(representatives, axis=1)).all(axis=0)
    kept_indices, inverse = np.unique(
        np.where(equals_representative, representatives, all_indices), return_inverse=True
    )
    return values[kept_indices], inverse


@dataclass(frozen=True, eq=False)
class PooledModel:
    input_ids: list[str]
    intercept: float
    trees: Booster | Forest  # A Forest only scores.
    uuid: UUID = field(default_factory=uuid4)  # Identifies the copies that worker processes return.

    def __post_init__(self) -> None:
        if not isinstance(self.trees, Forest):
            # Callers run in parallel, and OpenMP threads would contend with them.
            self.trees.set_param({"nthread": 1})

    def predict_margins(self, batch: FeatureBatch) -> np.ndarray:
        def predict_block(values: np.ndarray) -> np.ndarray:
            rows, inverse = deduplicate_rows(values)  # Users with a single active day often have equal inputs.
            rows = np.ascontiguousarray(rows, np.float32)  # XGBoost is faster on row-major input.
            if isinstance(self.trees, Forest):
                return self.trees.predict_margins(rows).take(inverse)
            return self.trees.inplace_predict(rows, predict_type="margin").take(inverse)

        return batch.map_blocks(predict_block, self.input_ids) + self.intercept

    def compute_attribution(self, batch: FeatureBatch) -> Attribution:
        """Return exact Shapley values for one row, and XGBoost's faster path approximation for several."""
        values = batch.build_input_matrix(self.input_ids)
        matrix = import_xgboost().DMatrix(values)
        # (n_rows, n_inputs + 1), where the last column is the bias.
        contributions = cast("Booster", self.trees).predict(matrix, pred_contribs=True, approx_contribs=len(values) > 1)
        return Attribution(self.input_ids, values, contributions[:, :-1], float(contributions[0, -1]) + self.intercept)

    def to_json(self) -> Json:
        trees = serialize_trees(cast("Booster", self.trees))
        return {"names": self.input_ids, "intercept": self.intercept, "trees": trees}

    @classmethod
    def from_json(cls, stored: Json) -> PooledModel:
        return cls(stored["names"], stored["intercept"], deserialize_trees(stored["trees"]))


class PooledRecipe:
    name = "pooled"
    settings = ({"trees": TREE_COUNT, "depth": XGBOOST_PARAMETERS["max_depth"]},)
    predicts_log_odds = True

    def prepare_learner(
        self,
        dataset: Dataset,
        row_mask: np.ndarray,
        setting_indices: Collection[int],
        report_progress: ProgressCallback,
    ) -> Learner:
        xgboost = import_xgboost()

        class ProgressReporter(xgboost.callback.TrainingCallback):  # type: ignore[name-defined]
            def after_iteration(self, model: object, epoch: int, evals_log: object) -> bool:
                report_progress((epoch + 1) / TREE_COUNT)
                return False

        input_ids = dataset.list_input_ids()
        samples = _sample_campaigns(dataset, row_mask)
        labels = np.concatenate([sample.labels for sample in samples])  # (n_examples,)
        values = np.empty((len(labels), len(input_ids)), np.float32)
        start = 0
        for campaign_index, sample in enumerate(samples):
            batch = dataset.build_batch(campaign_index, sample)
            values[start : start + len(sample)] = batch.build_input_matrix(input_ids)
            start += len(sample)

        # Campaigns are sampled at different rates. With those offsets as base margins, the trees fit the true odds.
        offsets = np.concatenate([np.full(len(sample), sample.sampling_offset) for sample in samples])
        intercept = float(np.log((labels.sum() + 0.5) / (np.exp(offsets[~labels]).sum() + 0.5)))
        # Overlapping windows duplicate examples, which would weaken the regularization.
        weights = np.full(len(labels), 1 / dataset.duplication)
        matrix = xgboost.QuantileDMatrix(
            values, labels, weight=weights, base_margin=offsets + intercept, max_bin=BIN_COUNT
        )
        parameters = XGBOOST_PARAMETERS | {"seed": dataset.seed}
        trees = xgboost.train(parameters, matrix, TREE_COUNT, callbacks=[ProgressReporter()])
        model = PooledModel(input_ids, intercept, trees)
        return lambda campaign_index, setting_indices: [model]


def _sample_campaigns(dataset: Dataset, row_mask: np.ndarray) -> list[Examples]:
    """Return a sample of the examples in `row_mask` for each campaign, including the auxiliary ones."""
    rng = dataset.create_rng()
    positives_per_campaign = max(100, MAX_TOTAL_POSITIVES // len(dataset.examples))
    samples = []
    for campaign_index, examples in enumerate(dataset.examples):
        is_upweighted = campaign_index < len(dataset.campaigns) <= MAX_UPWEIGHTED_CAMPAIGNS
        sample = downsample_examples(
            examples.filter_rows(row_mask),
            rng,
            max_positives=positives_per_campaign * (UPWEIGHT_FACTOR if is_upweighted else 1),
            negatives_per_positive=6,
            extra_negatives=200,
        )
        samples.append(sample)
    return samples
