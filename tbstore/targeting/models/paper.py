"""The recipe of Aly et al.: a column for each feature and subject, shared feature selection, and an L1 linear SVM."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tbstore.db.queries.models import Json
from tbstore.errors import TrainingError
from tbstore.features.matrix import Subject
from tbstore.learning.svm import SvmSolver
from tbstore.targeting.datasets.batches import FeatureBatch
from tbstore.targeting.datasets.dataset import Dataset
from tbstore.targeting.datasets.examples import downsample_examples
from tbstore.targeting.datasets.input_ids import build_input_id
from tbstore.targeting.models.feature_selection import select_whitelist
from tbstore.targeting.models.protocols import Attribution, Learner, Model
from tbstore.utils.progress import ProgressCallback

FEATURES_BY_TECHNIQUE = {
    "frequency": ("frequency",),
    "intensity": ("intensity",),
    "recency": ("recency",),
    "abs_long": ("abs_long",),
    "abs_short": ("abs_short",),
    "rel_long": ("rel_long_pos", "rel_long_neg"),
    "rel_short": ("rel_short_pos", "rel_short_neg"),
}
BEST_MIX = ("frequency", "recency", "intensity", "rel_long", "rel_short")  # The paper's best result.
DEFAULT_TOP_K = 100

# The SVM's C times the number of examples, which makes a setting independent of that number. With class weights
# scaled to a mean of 1, the useful values of C are far below the paper's range.
C_TIMES_EXAMPLES = (100, 30, 300, 1000)


@dataclass(frozen=True)
class PaperModel:
    """A linear model. It references subjects by name, because their indices change as the store grows."""

    is_normalized: bool
    intercept: float
    subjects: dict[str, list[Subject]]  # By feature.
    weights: dict[str, list[float]]  # By feature, parallel to `subjects`.

    def _select_columns(self, batch: FeatureBatch) -> tuple[list[tuple[str, Subject]], sparse.csc_array, np.ndarray]:
        """Return the model's columns that occur in the feature set: their keys, values and weights.

        The values have shape (n_rows of the whole feature set, n_columns), and the weights (n_columns,).
        """
        columns = batch.features.columns
        assert columns is not None
        weights_by_key = {
            (feature, subject): weight
            for feature, weights in self.weights.items()
            for subject, weight in zip(self.subjects[feature], weights, strict=True)
            if subject in columns.subject_indices
        }
        selection = [(feature, columns.subject_indices[subject]) for feature, subject in weights_by_key]
        matrix = columns.select_columns(selection, self.is_normalized)
        return list(weights_by_key), matrix, np.array(list(weights_by_key.values()))

    def predict_margins(self, batch: FeatureBatch) -> np.ndarray:
        _, matrix, weights = self._select_columns(batch)
        return (matrix @ weights).take(batch.rows) + self.intercept

    def compute_attribution(self, batch: FeatureBatch) -> Attribution:
        keys, matrix, weights = self._select_columns(batch)
        input_ids = [
            build_input_id(f"{kind}_{feature}", event_type, name) for feature, (kind, event_type, name) in keys
        ]
        values = matrix[batch.rows].toarray()
        return Attribution(input_ids, values, values * weights, self.intercept)

    def to_json(self) -> Json:
        return {
            "normalise": self.is_normalized,
            "intercept": self.intercept,
            "subjects": self.subjects,
            "weights": self.weights,
        }

    @classmethod
    def from_json(cls, stored: Json) -> "PaperModel":
        subjects = {feature: list(map(tuple, subjects)) for feature, subjects in stored["subjects"].items()}
        return cls(stored["normalise"], stored["intercept"], subjects, stored["weights"])


@dataclass(frozen=True)
class PaperRecipe:
    name: str = "paper"
    techniques: Sequence[str] = BEST_MIX
    normalise: bool = True
    top_k: int = DEFAULT_TOP_K
    predicts_log_odds = False

    def __post_init__(self) -> None:
        if not self.techniques or set(self.techniques) - set(FEATURES_BY_TECHNIQUE):
            raise TrainingError(
                f"--techniques takes one or more of {', '.join(FEATURES_BY_TECHNIQUE)}; got {self.techniques!r}."
            )
        if self.top_k < 1:
            raise TrainingError(f"--top-k must be 1 or more; got {self.top_k}.")

    @property
    def features(self) -> list[str]:
        return [feature for technique in dict.fromkeys(self.techniques) for feature in FEATURES_BY_TECHNIQUE[technique]]

    @property
    def settings(self) -> list[Json]:
        common = {"techniques": list(self.techniques), "normalise": self.normalise, "top_k": self.top_k}
        return [common | {"c_times_examples": value} for value in C_TIMES_EXAMPLES]

    def prepare_learner(
        self,
        dataset: Dataset,
        row_mask: np.ndarray,
        setting_indices: Collection[int],
        report_progress: ProgressCallback,
    ) -> Learner:
        return _PaperLearner(self, dataset, row_mask)


class _PaperLearner:
    def __init__(self, recipe: PaperRecipe, dataset: Dataset, row_mask: np.ndarray) -> None:
        self._is_normalized = recipe.normalise
        self._dataset = dataset
        self._row_mask = row_mask
        self._solver_rows = np.cumsum(row_mask) - 1  # (n_rows,) each row's index in the solver's matrix

        columns = dataset.features.columns
        assert columns is not None
        examples = dataset.examples[: len(dataset.campaigns)]
        populations = [(campaign.exposure_type, campaign.exposure_items) for campaign in dataset.campaigns]
        whitelist = select_whitelist(
            columns, recipe.features, recipe.normalise, row_mask, examples, populations, recipe.top_k
        )
        self._column_keys = [(feature, columns.subjects[subject_index]) for feature, subject_index in whitelist]

        blocks = []
        self._scales: dict[str, float] = {}
        for feature in recipe.features:
            feature_columns = [column for column in whitelist if column[0] == feature]
            block = columns.select_columns(feature_columns, recipe.normalise)[row_mask]
            # Raw features differ in scale by a factor of 1,000, and share one penalty.
            self._scales[feature] = 1.0 if recipe.normalise else _compute_rms_scale(block.data)
            block.data /= self._scales[feature]
            blocks.append(block)
        subject_indices = np.array([subject_index for _, subject_index in whitelist], int)
        self._solver = SvmSolver(sparse.hstack(blocks, format="csc"), subject_indices)

    def __call__(self, campaign_index: int, setting_indices: Sequence[int]) -> list[Model]:
        examples = downsample_examples(
            self._dataset.select_examples(campaign_index, self._row_mask),
            self._dataset.create_rng(),
            max_positives=3000,
            negatives_per_positive=8,
            extra_negatives=4000,
        )
        c_values = [C_TIMES_EXAMPLES[index] for index in setting_indices]
        solutions = self._solver.solve_path(self._solver_rows[examples.rows], examples.labels, c_values)
        return [self._build_model(solution.columns, solution.weights, solution.intercept) for solution in solutions]

    def _build_model(self, column_indices: np.ndarray, weights: np.ndarray, intercept: float) -> PaperModel:
        """Return a model on unscaled features. Both arrays have shape (n_nonzero_weights,)."""
        model = PaperModel(self._is_normalized, intercept, {}, {})
        for column_index, weight in zip(column_indices.tolist(), weights.tolist(), strict=True):
            feature, subject = self._column_keys[column_index]
            model.subjects.setdefault(feature, []).append(subject)
            model.weights.setdefault(feature, []).append(weight / self._scales[feature])
        return model


def _compute_rms_scale(values: np.ndarray) -> float:
    """Return the root mean square of `values`, or 1 if all are 0."""
    return float(np.sqrt(np.mean(np.square(values, dtype=float)))) if values.any() else 1.0
