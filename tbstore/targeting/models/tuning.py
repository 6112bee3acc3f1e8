"""Model selection: compares recipes and settings on the validation examples, and selects one for each campaign."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tbstore.db.queries.models import Json
from tbstore.learning.metrics import Estimate, compute_weighted_mean
from tbstore.learning.parallel import map_parallel
from tbstore.targeting.datasets.dataset import MIN_CONVERSIONS, Dataset
from tbstore.targeting.models.protocols import Learner, Model, Recipe
from tbstore.utils.progress import ProgressCallback, scale_progress

# With few conversions, the highest AUC is mostly noise. So a candidate must exceed the default by this many standard
# errors: over all campaigns to become the default, and within one campaign to replace the default there.
OVERALL_Z_THRESHOLD = 1.0
CAMPAIGN_Z_THRESHOLD = 2.0
# With fewer converting users, the standard error is unreliable.
MIN_CONVERTING_USERS = 15


class Candidate(NamedTuple):
    recipe: Recipe
    setting_index: int

    @property
    def setting(self) -> Json:
        return self.recipe.settings[self.setting_index]

    @property
    def name(self) -> str:
        return self.setting.get("recipe", self.recipe.name)


class TuningResult(NamedTuple):
    candidate: Candidate
    validation_margins: np.ndarray  # (n_validation_examples,)
    validation_aucs: dict[str, float]  # The maximum for each candidate name.


class _Validation(NamedTuple):
    """One campaign's results, by candidate."""

    margins: list[np.ndarray]
    aucs: list[Estimate]  # Empty unless the validation examples have both classes.


def _select_candidate(aucs: Sequence[Estimate], default_index: int, z_threshold: float) -> int:
    """Return the index of the highest AUC that exceeds the default's by `z_threshold` standard errors, if any."""
    gains = [auc - aucs[default_index] for auc in aucs]
    significant = [index for index, gain in enumerate(gains) if gain.value > z_threshold * gain.standard_error]
    return max(significant, key=lambda index: gains[index].value, default=default_index)


def _validate_campaign(dataset: Dataset, learners: Sequence[tuple[Learner, range]], campaign_index: int) -> _Validation:
    examples = dataset.select_examples(campaign_index, dataset.split.validation)
    batch = dataset.build_batch(campaign_index, examples)
    margins_by_candidate = [
        batch.get_margins(model)
        for learner, setting_indices in learners
        for model in learner(campaign_index, setting_indices)
    ]
    aucs = [dataset.estimate_auc(margins, examples) for margins in margins_by_candidate]
    return _Validation(margins_by_candidate, [auc for auc in aucs if auc is not None])


def _validate_recipes(
    dataset: Dataset, recipes: Sequence[Recipe], report_progress: ProgressCallback
) -> list[_Validation]:
    step_count = len(recipes) + 1
    learners = []
    for step, recipe in enumerate(recipes):
        setting_indices = range(len(recipe.settings))
        report_step = scale_progress(report_progress, step, step_count)
        learner = recipe.prepare_learner(dataset, dataset.split.inner_train, setting_indices, report_step)
        learners.append((learner, setting_indices))
    report_step = scale_progress(report_progress, len(recipes), step_count)
    validate = partial(_validate_campaign, dataset, learners)
    return map_parallel(validate, range(len(dataset.campaigns)), report_step, fork=True)


def _select_default(validations: Sequence[_Validation], positive_weights: Sequence[float]) -> int:
    """Return the index of the candidate that is best by the weighted mean AUC over campaigns."""
    indices = [index for index, validation in enumerate(validations) if validation.aucs]
    if not indices:
        return 0
    weights = [positive_weights[index] for index in indices]
    aucs_by_candidate = zip(*(validations[index].aucs for index in indices), strict=True)
    return _select_candidate(
        [compute_weighted_mean(aucs, weights) for aucs in aucs_by_candidate], 0, OVERALL_Z_THRESHOLD
    )


def tune_campaigns(
    dataset: Dataset, recipes: Sequence[Recipe], report_progress: ProgressCallback
) -> list[TuningResult]:
    """Return the selected candidate of each campaign, from all settings of `recipes`."""
    candidates = [Candidate(recipe, index) for recipe in recipes for index in range(len(recipe.settings))]
    validations = _validate_recipes(dataset, recipes, report_progress)
    campaign_examples = dataset.examples[: len(dataset.campaigns)]
    positives = [examples.positives.filter_rows(dataset.split.validation) for examples in campaign_examples]
    converter_counts = [len(np.unique(dataset.rows.users[examples.rows])) for examples in positives]
    default_index = 0
    if sum(converter_counts) >= MIN_CONVERTING_USERS:
        default_index = _select_default(validations, [examples.positive_weight for examples in positives])

    results = []
    for campaign_index, (margins, aucs) in enumerate(validations):
        selected_index = default_index
        if dataset.count_conversions(campaign_index, dataset.split.inner_train) < MIN_CONVERSIONS:
            selected_index = 0  # If any candidate pools campaigns, the first does.
        if aucs and converter_counts[campaign_index] >= MIN_CONVERTING_USERS:
            selected_index = _select_candidate(aucs, selected_index, CAMPAIGN_Z_THRESHOLD)
        max_aucs: dict[str, float] = {}
        for candidate, auc in zip(candidates, aucs, strict=False):
            max_aucs[candidate.name] = max(auc.value, max_aucs.get(candidate.name, -np.inf))
        results.append(TuningResult(candidates[selected_index], margins[selected_index], max_aucs))
    return results


class CandidateFitter:
    """Fits each campaign's candidate to the rows in `row_mask`. The constructor fits what the campaigns share."""

    def __init__(
        self,
        dataset: Dataset,
        row_mask: np.ndarray,
        candidates: Sequence[Candidate],
        report_progress: ProgressCallback,
    ) -> None:
        self._candidates = candidates
        self._learners: dict[str, Learner] = {}
        recipes = {candidate.recipe.name: candidate.recipe for candidate in candidates}
        for step, (name, recipe) in enumerate(recipes.items()):
            setting_indices = {candidate.setting_index for candidate in candidates if candidate.recipe is recipe}
            report_step = scale_progress(report_progress, step, len(recipes))
            self._learners[name] = recipe.prepare_learner(dataset, row_mask, setting_indices, report_step)

    def fit_campaign(self, campaign_index: int) -> Model:
        recipe, setting_index = self._candidates[campaign_index]
        [model] = self._learners[recipe.name](campaign_index, [setting_index])
        return model
