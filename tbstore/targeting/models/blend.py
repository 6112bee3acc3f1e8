"""A weighted mean, in log-odds, of the pooled trees and the campaign's logistic regression."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tbstore.db.queries.models import Json
from tbstore.targeting.datasets.batches import FeatureBatch
from tbstore.targeting.datasets.dataset import Dataset
from tbstore.targeting.models.logistic import LogisticModel, LogisticRecipe
from tbstore.targeting.models.pooled import PooledModel, PooledRecipe
from tbstore.targeting.models.protocols import Attribution, Learner, Model, Recipe
from tbstore.utils.progress import ProgressCallback

# The regression's weight approaches 1/2 as conversions increase, and is 1/4 at this many.
HALF_SATURATION_CONVERSIONS = 50


@dataclass(frozen=True)
class BlendModel:
    pooled: PooledModel
    logistic: LogisticModel
    logistic_weight: float

    def predict_margins(self, batch: FeatureBatch) -> np.ndarray:
        pooled_margins = batch.get_margins(self.pooled)
        logistic_margins = batch.get_margins(self.logistic)
        return (1 - self.logistic_weight) * pooled_margins + self.logistic_weight * logistic_margins

    def compute_attribution(self, batch: FeatureBatch) -> Attribution:
        pooled = self.pooled.compute_attribution(batch)
        logistic = self.logistic.compute_attribution(batch)
        # The regression's inputs are a subset of the trees' inputs.
        logistic_columns = [self.pooled.input_ids.index(input_id) for input_id in logistic.input_ids]
        contributions = (1 - self.logistic_weight) * pooled.contributions.astype(float)
        contributions[:, logistic_columns] += self.logistic_weight * logistic.contributions
        base_margin = (1 - self.logistic_weight) * pooled.base_margin + self.logistic_weight * logistic.base_margin
        return Attribution(pooled.input_ids, pooled.values, contributions, base_margin)

    def to_json(self) -> Json:
        """Omit the pooled model, which is stored once for all its campaigns."""
        return {"own": self.logistic.to_json(), "own_share": self.logistic_weight}

    @classmethod
    def from_json(cls, stored: Json, pooled: PooledModel) -> "BlendModel":
        return cls(pooled, LogisticModel.from_json(stored["own"]), stored["own_share"])


@dataclass(frozen=True)
class BlendRecipe:
    """With `includes_components`, each of the two models is a setting too, which requires no further fit."""

    includes_components: bool = False
    name = "blend"
    predicts_log_odds = True

    @property
    def settings(self) -> list[Json]:
        names = ["blend", "pooled", "logistic"] if self.includes_components else ["blend"]
        return [{"recipe": name} for name in names]

    def prepare_learner(
        self,
        dataset: Dataset,
        row_mask: np.ndarray,
        setting_indices: Collection[int],
        report_progress: ProgressCallback,
    ) -> Learner:
        names = [self.settings[index]["recipe"] for index in setting_indices]
        components: list[Recipe] = [PooledRecipe(), LogisticRecipe()]
        learners = {
            component.name: component.prepare_learner(dataset, row_mask, [0], report_progress)
            for component in components
            if "blend" in names or component.name in names
        }
        return partial(self._fit_campaign, dataset, row_mask, learners)

    def _fit_campaign(
        self,
        dataset: Dataset,
        row_mask: np.ndarray,
        learners: dict[str, Learner],
        campaign_index: int,
        setting_indices: Sequence[int],
    ) -> list[Model]:
        names = [self.settings[index]["recipe"] for index in setting_indices]
        models = {
            name: learner(campaign_index, [0])[0]
            for name, learner in learners.items()
            if "blend" in names or name in names
        }
        if "blend" in names:
            pooled = models["pooled"]
            logistic = models["logistic"]
            assert isinstance(pooled, PooledModel) and isinstance(logistic, LogisticModel)
            conversion_count = dataset.count_conversions(campaign_index, row_mask)
            logistic_weight = conversion_count / (conversion_count + HALF_SATURATION_CONVERSIONS) / 2
            models["blend"] = BlendModel(pooled, logistic, logistic_weight)
        return [models[name] for name in names]
