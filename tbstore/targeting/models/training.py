"""Trains campaigns: tunes on the validation examples, evaluates on the test examples, then refits to all examples."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from tbstore.db.connection import Connection, acquire_write_lock
from tbstore.db.queries.models import Json
from tbstore.db.queries.targeting.inputs import replace_statistics
from tbstore.errors import TrainingError
from tbstore.features.views.definition import View
from tbstore.learning.parallel import map_parallel
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.cutoffs import TrainingPeriod, read_training_period
from tbstore.targeting.datasets.data_source import DataSource, open_data_source
from tbstore.targeting.datasets.dataset import (
    Dataset,
    find_conversion_shortage,
    format_conversion_shortage,
    group_campaigns,
    read_dataset,
)
from tbstore.targeting.datasets.view_inputs import select_training_views
from tbstore.targeting.models import evaluation
from tbstore.targeting.models.blend import BlendRecipe
from tbstore.targeting.models.logistic import LogisticRecipe
from tbstore.targeting.models.paper import BEST_MIX, DEFAULT_TOP_K, PaperRecipe
from tbstore.targeting.models.pooled import PooledRecipe
from tbstore.targeting.models.protocols import Recipe
from tbstore.targeting.models.publication import update_scores
from tbstore.targeting.models.registry import CampaignModel, list_model_inputs, save_models
from tbstore.targeting.models.tuning import Candidate, CandidateFitter, TuningResult, tune_campaigns
from tbstore.targeting.options import RECIPES, TrainOptions, TrainResult, validate_split_method
from tbstore.utils.days import from_day_number
from tbstore.utils.progress import format_count, scale_progress, track_progress

BASELINE = LogisticRecipe("recency-frequency", is_baseline=True)


def train_and_publish(
    connection: Connection, campaigns: Sequence[Campaign], options: TrainOptions
) -> list[TrainResult]:
    """Return a result for each of `campaigns`. Unless it is a dry run, save the models and publish their scores."""
    recipes = build_recipes(options)
    validate_split_method(options.split)
    read_training_period(connection)  # With no complete day, raise once instead of reporting it for each campaign.
    views = _resolve_views(connection, recipes, options.views)
    results: dict[str, TrainResult] = {}
    for group in group_campaigns(campaigns):
        results |= _train_group(connection, group, recipes, views, options)
    if any(result.version for result in results.values()):
        update_scores(connection)
    return [results[campaign.name] for campaign in campaigns]


def build_recipes(options: TrainOptions) -> list[Recipe]:
    """Return the recipes to compare. An option of the paper's recipe turns "auto" into "paper"."""
    has_paper_options = any(value is not None for value in (options.techniques, options.normalise, options.top_k))
    name = "paper" if has_paper_options and options.recipe == "auto" else options.recipe
    if name not in RECIPES:
        raise TrainingError(f"There is no recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    if name in ("paper", "paper-frequency"):
        default_techniques = BEST_MIX if name == "paper" else ("frequency",)
        recipe = PaperRecipe(
            name=name,
            techniques=default_techniques if options.techniques is None else options.techniques,
            normalise=True if options.normalise is None else options.normalise,
            top_k=DEFAULT_TOP_K if options.top_k is None else options.top_k,
        )
        return [recipe]
    if has_paper_options:
        raise TrainingError(f"--techniques, --no-normalise and --top-k require the paper's recipe; got {name!r}.")
    if name == "auto":
        return [BlendRecipe(includes_components=True), PaperRecipe()]
    recipes: list[Recipe] = [BlendRecipe(), PooledRecipe(), LogisticRecipe(), BASELINE]
    return [recipe for recipe in recipes if recipe.name == name]


def _needs_all_inputs(recipes: Sequence[Recipe]) -> bool:
    return not all(recipe is BASELINE or isinstance(recipe, PaperRecipe) for recipe in recipes)


def _resolve_views(connection: Connection, recipes: Sequence[Recipe], names: Sequence[str] | None) -> list[View]:
    """Return the declared views that `recipes` will read. `names` is the option `views`."""
    if not _needs_all_inputs(recipes):
        if names:
            raise TrainingError(
                f"--views requires the recipe auto, blend, pooled or logistic; got {recipes[0].name!r}."
            )
        return []
    with connection.open_snapshot() as snapshot:
        return select_training_views(snapshot, names)


def _train_group(
    connection: Connection,
    campaigns: list[Campaign],
    recipes: Sequence[Recipe],
    views: Sequence[View],
    options: TrainOptions,
) -> dict[str, TrainResult]:
    """Train one group from `group_campaigns`, and return its results by campaign name."""
    results: dict[str, TrainResult] = {}
    try:
        period = read_training_period(connection, campaigns)
        shortage_results = _check_conversion_counts(connection, campaigns, period)
        if shortage_results:
            return shortage_results
        with open_data_source(connection, period.end) as data_source:
            dataset = read_dataset(
                data_source,
                campaigns,
                period,
                split_method=options.split,
                seed=options.seed,
                add_auxiliary_campaigns=any(isinstance(recipe, BlendRecipe | PooledRecipe) for recipe in recipes),
                shuffle_labels=options.shuffle_labels,
                uses_moments=any(view.is_realtime for view in views),
            )
            results = _find_untrainable_campaigns(dataset)
            dataset = dataset.exclude_campaigns(results)
            if not dataset.campaigns:
                return results
            _load_features(dataset, data_source, period, recipes)
            if views:
                dataset.load_view_inputs(data_source, [view.name for view in views])
    except TrainingError as error:
        return {campaign.name: TrainResult(campaign.name, problem=str(error)) for campaign in campaigns} | results

    models = _fit_models(dataset, period, recipes, options)
    statistics_rows = dataset.statistics_rows
    last_cutoff = from_day_number(dataset.cutoffs[-1])
    del dataset  # Free the features before the models are serialized.
    versions = {}
    if options.saves_models:
        # Hold the write lock, because a refresh writes statistics too.
        with acquire_write_lock(connection) as transaction:
            versions = save_models(transaction, models)
            if statistics_rows:
                replace_statistics(transaction, statistics_rows, statistics_rows[0].day, last_cutoff)
    for model in models:
        name = model.campaign.name
        metrics = {
            field.name: model.metrics[field.name] for field in fields(TrainResult) if field.name in model.metrics
        }
        results[name] = TrainResult(name, model.settings["recipe"], versions.get(name), **metrics)
    return results


def _check_conversion_counts(
    connection: Connection, campaigns: list[Campaign], period: TrainingPeriod
) -> dict[str, TrainResult] | None:
    """Return failed results if every campaign has too few conversions, and otherwise None.

    This spares a scheduled run from building a dataset each time that it retries such campaigns.
    """
    results = {}
    for campaign in campaigns:
        count = find_conversion_shortage(connection, campaign, period)
        if count is None:
            return None
        results[campaign.name] = TrainResult(
            campaign.name, conversions=count, problem=format_conversion_shortage(count)
        )
    return results


def _find_untrainable_campaigns(dataset: Dataset) -> dict[str, TrainResult]:
    problems = dataset.find_problems()
    return {
        campaign.name: TrainResult(
            campaign.name, conversions=dataset.count_conversions(campaign_index), problem=problems[campaign.name]
        )
        for campaign_index, campaign in enumerate(dataset.campaigns)
        if campaign.name in problems
    }


def _load_features(
    dataset: Dataset, data_source: DataSource, period: TrainingPeriod, recipes: Sequence[Recipe]
) -> None:
    dataset.load_inputs(data_source, baseline_only=not _needs_all_inputs(recipes))
    for recipe in recipes:
        if isinstance(recipe, PaperRecipe):
            dataset.load_feature_columns(data_source, recipe.features, [recipe.normalise], period.parameters)


def _fit_models(
    dataset: Dataset, period: TrainingPeriod, recipes: Sequence[Recipe], options: TrainOptions
) -> list[CampaignModel]:
    campaign_count = len(dataset.campaigns)
    with track_progress(f"Tuning {format_count(campaign_count, 'campaign')} on validation examples") as report_progress:
        tuning_results = tune_campaigns(dataset, recipes, report_progress)
    candidates = [result.candidate for result in tuning_results]
    with track_progress("Fitting the shared models") as report_progress:
        train_mask = dataset.split.train
        train_fitter = CandidateFitter(dataset, train_mask, candidates, scale_progress(report_progress, 0, 2))
        baseline_candidates = [Candidate(BASELINE, 0)] * campaign_count
        baseline_fitter = CandidateFitter(dataset, train_mask, baseline_candidates, report_progress)
        final_fitter = None
        if options.saves_models:
            all_rows = np.ones(len(dataset.rows), bool)
            final_fitter = CandidateFitter(dataset, all_rows, candidates, scale_progress(report_progress, 1, 2))
    first_test_cutoff = dataset.rows.days[dataset.split.test].min(initial=dataset.cutoffs[-1])
    settings: Json = {
        "split": options.split,
        "seed": options.seed,
        "first_cutoff": from_day_number(dataset.cutoffs[0]),
        "first_test_cutoff": from_day_number(first_test_cutoff),
        "last_cutoff": from_day_number(dataset.cutoffs[-1]),
        "trained_before": period.end,
        "known_at": dataset.known_at,
    }
    if dataset.times is not None:
        settings["examples"] = "moments"
    with track_progress("Evaluating on test examples, and refitting to all") as report_progress:
        builder = _ModelBuilder(dataset, period, settings, train_fitter, baseline_fitter, final_fitter)
        return map_parallel(builder.build_model, list(enumerate(tuning_results)), report_progress, fork=True)


@dataclass(frozen=True)
class _ModelBuilder:
    """The state that the parallel tasks share. Without `final_fitter`, a task returns the model that it evaluated."""

    dataset: Dataset
    period: TrainingPeriod
    settings: Json
    train_fitter: CandidateFitter
    baseline_fitter: CandidateFitter
    final_fitter: CandidateFitter | None

    def build_model(self, task: tuple[int, TuningResult]) -> CampaignModel:
        campaign_index, tuning = task
        dataset = self.dataset
        model = self.train_fitter.fit_campaign(campaign_index)
        test = evaluation.predict_test_examples(dataset, campaign_index, model)
        metrics = evaluation.compute_test_metrics(
            dataset, model, test, tuning, self.baseline_fitter, self.period.parameters.history_days
        )
        if self.final_fitter is not None:
            model = self.final_fitter.fit_campaign(campaign_index)
        calibration = evaluation.calibrate_model(dataset, model, tuning.candidate.recipe, test)
        metrics["strongest"] = evaluation.rank_inputs(dataset, campaign_index, model, calibration.slope)
        if dataset.inputs.statistics:
            metrics["related_items"] = evaluation.find_related_items(dataset, campaign_index)
        settings = {"recipe": tuning.candidate.name, "setting": tuning.candidate.setting} | self.settings
        if fingerprints := dataset.features.view_inputs.select_fingerprints(list_model_inputs(model)):
            settings["declared_features"] = fingerprints
        return CampaignModel(
            campaign=dataset.campaigns[campaign_index],
            model=model,
            calibration=calibration,
            event_types=tuple(dataset.event_types),
            feature_parameters=self.period.parameters,
            settings=settings,
            metrics=metrics,
        )
