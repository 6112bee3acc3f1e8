"""Trains and tests the paper's recipe for each variant and campaign."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tbstore.db.connection import Connection
from tbstore.errors import TrainingError
from tbstore.features.formulas import Parameters
from tbstore.learning.metrics import Estimate
from tbstore.learning.parallel import map_parallel
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.cutoffs import TrainingPeriod
from tbstore.targeting.datasets.data_source import DataSource, open_data_source
from tbstore.targeting.datasets.dataset import Dataset, group_campaigns, read_dataset
from tbstore.targeting.models.evaluation import predict_test_examples
from tbstore.targeting.models.paper import PaperModel, PaperRecipe
from tbstore.targeting.models.tuning import CandidateFitter, tune_campaigns
from tbstore.targeting.options import SplitMethod
from tbstore.targeting.study.experiments import Variant
from tbstore.utils.progress import ProgressCallback, log, scale_progress, track_progress


class TrialResult(NamedTuple):
    auc: Estimate
    test_positive_weight: float
    conversion_count: int
    column_counts: dict[str, int]  # The number of nonzero weights, by feature.


# By variant, and then by campaign name.
TrialResults = dict[Variant, dict[str, TrialResult]]


def run_trials(
    connection: Connection,
    campaigns: Sequence[Campaign],
    variants: Sequence[Variant],
    period: TrainingPeriod,
    split_method: SplitMethod,
    seed: int,
) -> TrialResults:
    """Return the results of the distinct `variants`. Campaigns that cannot be tested are skipped with a warning."""
    results: TrialResults = {variant: {} for variant in variants}
    if not results:
        return results
    for group in group_campaigns(campaigns):
        try:
            with open_data_source(connection, period.end) as data_source:
                dataset = read_dataset(data_source, group, period, split_method=split_method, seed=seed)
                dataset = _exclude_untestable_campaigns(dataset)
                if dataset.campaigns:
                    for variant, group_results in _run_variants(dataset, data_source, list(results)).items():
                        results[variant] |= group_results
        except TrainingError as error:
            log.warning("%s: skipped, because %s.", ", ".join(campaign.name for campaign in group), error)
    if not any(results.values()):
        raise TrainingError("No campaign has enough conversions for a study.")
    return results


def _exclude_untestable_campaigns(dataset: Dataset) -> Dataset:
    problems = {}
    for campaign_index, campaign in enumerate(dataset.campaigns):
        if not all(
            dataset.count_conversions(campaign_index, mask) for mask in (dataset.split.train, dataset.split.test)
        ):
            problems[campaign.name] = "it has no conversions to train on, or none to test on"
    problems |= dataset.find_problems()
    for name, problem in problems.items():
        log.warning("%s: skipped, because %s.", name, problem)
    return dataset.exclude_campaigns(problems)


def _run_variants(dataset: Dataset, data_source: DataSource, variants: Sequence[Variant]) -> TrialResults:
    """Read the features once for each distinct set of feature parameters."""
    recipes_by_parameters: dict[Parameters, dict[Variant, PaperRecipe]] = defaultdict(dict)
    for variant in variants:
        recipe = PaperRecipe(techniques=variant.techniques, normalise=variant.normalise)
        recipes_by_parameters[variant.parameters][variant] = recipe
    results = {}
    for position, (parameters, recipes) in enumerate(recipes_by_parameters.items(), start=1):
        features = sorted({feature for recipe in recipes.values() for feature in recipe.features})
        normalizations = {recipe.normalise for recipe in recipes.values()}
        dataset.load_feature_columns(data_source, features, normalizations, parameters)
        with track_progress(f"Training with setting {position} of {len(recipes_by_parameters)}") as report_progress:
            for step, (variant, recipe) in enumerate(recipes.items()):
                results[variant] = _run_recipe(dataset, recipe, scale_progress(report_progress, step, len(recipes)))
    return results


def _run_recipe(dataset: Dataset, recipe: PaperRecipe, report_progress: ProgressCallback) -> dict[str, TrialResult]:
    tuning_results = tune_campaigns(dataset, [recipe], scale_progress(report_progress, 0, 3))
    candidates = [result.candidate for result in tuning_results]
    fitter = CandidateFitter(dataset, dataset.split.train, candidates, scale_progress(report_progress, 1, 3))
    evaluate = partial(_evaluate_campaign, dataset, fitter)
    results = map_parallel(evaluate, range(len(candidates)), scale_progress(report_progress, 2, 3), fork=True)
    return {campaign.name: result for campaign, result in zip(dataset.campaigns, results, strict=True) if result}


def _evaluate_campaign(dataset: Dataset, fitter: CandidateFitter, campaign_index: int) -> TrialResult | None:
    model = fitter.fit_campaign(campaign_index)
    assert isinstance(model, PaperModel)
    test = predict_test_examples(dataset, campaign_index, model)
    auc = dataset.estimate_auc(test.margins, test.examples)
    if auc is None:
        return None
    column_counts = {feature: len(weights) for feature, weights in model.weights.items()}
    return TrialResult(auc, test.examples.positive_weight, dataset.count_conversions(campaign_index), column_counts)
