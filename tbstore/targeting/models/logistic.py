"""An L2-regularized logistic regression for each campaign, on all inputs or on recency and frequency only."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logit

from tbstore.db.compiler.model_inputs import ANY_ITEM, CAMPAIGN_ITEMS, STATISTIC_LABELS
from tbstore.db.queries.models import Json
from tbstore.learning.regression import fit_logistic
from tbstore.targeting.datasets.batches import FeatureBatch
from tbstore.targeting.datasets.dataset import Dataset
from tbstore.targeting.datasets.examples import downsample_examples
from tbstore.targeting.datasets.input_ids import build_summary_ids
from tbstore.targeting.datasets.timelines import ACTIVE_DAYS, DAYS_SINCE_LAST
from tbstore.targeting.models.protocols import Attribution, Learner, Model
from tbstore.utils.progress import ProgressCallback

MIN_STANDARD_DEVIATION = 0.3  # Standardization would otherwise amplify an almost constant input.


def _apply_asinh_transform(values: np.ndarray, scales: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return asinh(values / scales), which is linear near 0 and logarithmic beyond. Shape (n_rows, n_inputs)."""
    scaled = values / np.array(scales, np.float32)
    return np.arcsinh(scaled, out=scaled)


@dataclass(frozen=True)
class LogisticModel:
    """The margin is `intercept` plus the sum over inputs x of weight * (asinh(x / scale) - center)."""

    input_ids: list[str]
    scales: list[float]
    centers: list[float]
    weights: list[float]
    intercept: float

    def predict_margins(self, batch: FeatureBatch) -> np.ndarray:
        def predict_block(values: np.ndarray) -> np.ndarray:
            return np.einsum("ij,j->i", _apply_asinh_transform(values, self.scales), self.weights)

        offset = self.intercept - np.dot(self.centers, self.weights)
        return batch.map_blocks(predict_block, self.input_ids) + offset

    def compute_attribution(self, batch: FeatureBatch) -> Attribution:
        values = batch.build_input_matrix(self.input_ids)
        contributions = (_apply_asinh_transform(values, self.scales) - self.centers) * self.weights
        return Attribution(self.input_ids, values, contributions, self.intercept)

    def to_json(self) -> Json:
        return {
            "names": self.input_ids,
            "scales": self.scales,
            "centres": self.centers,
            "weights": self.weights,
            "intercept": self.intercept,
        }

    @classmethod
    def from_json(cls, stored: Json) -> "LogisticModel":
        return cls(stored["names"], stored["scales"], stored["centres"], stored["weights"], stored["intercept"])


@dataclass(frozen=True)
class LogisticRecipe:
    name: str = "logistic"
    is_baseline: bool = False  # Use only recency and frequency.
    predicts_log_odds = True

    @property
    def settings(self) -> list[Json]:
        """The key "c" is the inverse regularization strength, as in scikit-learn."""
        return [{"c": 1.0 if self.is_baseline else 0.02}]

    def prepare_learner(
        self,
        dataset: Dataset,
        row_mask: np.ndarray,
        setting_indices: Collection[int],
        report_progress: ProgressCallback,
    ) -> Learner:
        return partial(self._fit_campaign, dataset, row_mask, self._select_inputs(dataset))

    def _select_inputs(self, dataset: Dataset) -> list[str]:
        if self.is_baseline:
            summaries = [build_summary_ids(CAMPAIGN_ITEMS, dataset.event_types[0]), build_summary_ids(ANY_ITEM)]
            return [input_ids[column] for input_ids in summaries for column in (DAYS_SINCE_LAST, ACTIVE_DAYS)]
        # Within one campaign, an input that is equal for all users would only identify the week.
        excluded_ids = {*STATISTIC_LABELS, *dataset.features.view_inputs.user_independent_ids}
        return [input_id for input_id in dataset.list_input_ids() if input_id not in excluded_ids]

    def _fit_campaign(
        self,
        dataset: Dataset,
        row_mask: np.ndarray,
        input_ids: list[str],
        campaign_index: int,
        setting_indices: Sequence[int],
    ) -> list[Model]:
        examples = downsample_examples(
            dataset.select_examples(campaign_index, row_mask),
            dataset.create_rng(),
            max_positives=4000,
            negatives_per_positive=6,
            extra_negatives=2000,
        )
        input_count = len(input_ids)
        if not examples.has_both_classes:
            negative_weight = examples.weights.sum() - examples.positive_weight
            log_odds = float(np.log((examples.positive_weight + 0.5) / (negative_weight + 0.5)))
            return [LogisticModel(input_ids, [1.0] * input_count, [0.0] * input_count, [0.0] * input_count, log_odds)]

        values = dataset.build_batch(campaign_index, examples).build_input_matrix(input_ids)  # (n_examples, n_inputs)
        scales = np.abs(values).mean(axis=0, dtype=float) / 3 + 1e-9
        transformed = _apply_asinh_transform(values, scales).astype(float)
        centers = transformed.mean(axis=0)
        deviations = np.maximum(transformed.std(axis=0), MIN_STANDARD_DEVIATION)
        ones = np.ones(len(examples))
        design = np.vstack([((transformed - centers) / deviations).T, ones])  # (n_inputs + 1, n_examples)

        # The intercept is last, and unpenalized. The penalty grows with the overlap, which duplicates examples.
        prior_mean = np.append(np.zeros(input_count), logit(examples.labels.mean()))
        prior_precision = np.append(np.full(input_count, dataset.duplication / self.settings[0]["c"]), 0)
        coefficients = fit_logistic(design, examples.labels * ones, ones, prior_mean, prior_precision)
        weights = coefficients[:-1] / deviations
        intercept = float(coefficients[-1] - examples.sampling_offset)
        return [LogisticModel(input_ids, scales.tolist(), centers.tolist(), weights.tolist(), intercept)]
