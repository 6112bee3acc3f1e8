"""Evaluates a tuned model on the test examples, calibrates it, and summarizes it for the report."""

from typing import NamedTuple

import numpy as np

from tbstore.db.queries.models import Json
from tbstore.learning.calibration import Calibration, fit_calibration
from tbstore.learning.metrics import compute_curves
from tbstore.targeting.datasets.batches import FeatureBatch
from tbstore.targeting.datasets.dataset import Dataset
from tbstore.targeting.datasets.examples import Examples, downsample_examples
from tbstore.targeting.datasets.item_statistics import CLOSELY_RELATED
from tbstore.targeting.models.protocols import Model, Recipe
from tbstore.targeting.models.tuning import CandidateFitter, TuningResult

MAX_REPORTED_INPUTS = 8
MAX_REPORTED_ITEMS = 5
IDENTITY_CALIBRATION = Calibration(1, 0)


class HeldOutPredictions(NamedTuple):
    """One campaign's examples in the rows of `row_mask`, with the margins of a model that was not fitted to them."""

    row_mask: np.ndarray  # (n_rows,)
    examples: Examples
    batch: FeatureBatch
    margins: np.ndarray  # (n_examples,)


def predict_test_examples(dataset: Dataset, campaign_index: int, model: Model) -> HeldOutPredictions:
    examples = dataset.select_examples(campaign_index, dataset.split.test)
    batch = dataset.build_batch(campaign_index, examples)
    return HeldOutPredictions(dataset.split.test, examples, batch, model.predict_margins(batch))


def calibrate_model(dataset: Dataset, model: Model, recipe: Recipe, held_out: HeldOutPredictions) -> Calibration:
    """Return a Platt scaling of `model`, which was refitted with the examples of `held_out`.

    The in-sample margins of `model` would overestimate the slope, so they determine only the intercept.
    """
    examples = held_out.examples
    if examples.has_both_classes and np.ptp(held_out.margins) != 0:
        slope_margins = held_out.margins
        model_margins = model.predict_margins(held_out.batch)
    else:
        campaign_index = held_out.batch.campaign_index
        examples = dataset.select_examples(campaign_index, dataset.split.train | held_out.row_mask)
        if not len(examples):
            return IDENTITY_CALIBRATION
        model_margins = model.predict_margins(dataset.build_batch(campaign_index, examples))
        slope_margins = model_margins
    prior = IDENTITY_CALIBRATION if recipe.predicts_log_odds else None
    slope = fit_calibration(slope_margins, examples.labels, examples.weights, prior=prior).slope
    return fit_calibration(model_margins, examples.labels, examples.weights, prior=prior, slope=slope)


def compute_test_metrics(
    dataset: Dataset,
    model: Model,
    test: HeldOutPredictions,
    tuning: TuningResult,
    baseline_fitter: CandidateFitter,
    history_days: int,
) -> Json:
    """Return the stored metrics of `model`, which predicted `test`. A user is active within `history_days`."""
    campaign_index = test.batch.campaign_index
    active_row_mask = dataset.inputs.days_since_last_event <= history_days
    metrics: Json = {
        "conversions": dataset.count_conversions(campaign_index),
        "test_conversions": dataset.count_conversions(campaign_index, dataset.split.test),
        "active_test_conversions": dataset.count_conversions(campaign_index, dataset.split.test & active_row_mask),
        "test_examples": round(test.examples.weights.sum()),
        "validation_aucs": tuning.validation_aucs,
    }
    auc = dataset.estimate_auc(test.margins, test.examples)
    if auc is None:
        return metrics | {"caveat": "it could not be tested, as no test example converts, or all do"}
    if not dataset.count_conversions(campaign_index, dataset.split.train) and np.ptp(test.margins) == 0:
        return metrics | {"caveat": "it could not be tested, as all its conversions are among the test examples"}
    if auc.compute_interval()[0] <= 0.5:
        metrics["caveat"] = "its test does not show that it ranks users better than chance"

    # The calibration curve must not be fitted to the test examples.
    validation_examples = dataset.select_examples(campaign_index, dataset.split.validation)
    validation_batch = dataset.build_batch(campaign_index, validation_examples)
    validation = HeldOutPredictions(
        dataset.split.validation, validation_examples, validation_batch, tuning.validation_margins
    )
    probabilities = calibrate_model(dataset, model, tuning.candidate.recipe, validation).predict_probability(
        test.margins
    )

    baseline_margins = baseline_fitter.fit_campaign(campaign_index).predict_margins(test.batch)
    baseline_probabilities = IDENTITY_CALIBRATION.predict_probability(baseline_margins)
    baseline_auc = dataset.estimate_auc(baseline_margins, test.examples)
    assert baseline_auc is not None
    is_active = active_row_mask[test.examples.rows]
    active_auc = dataset.estimate_auc(test.margins[is_active], test.examples[is_active])
    return metrics | {
        "auc": auc.value,
        "auc_interval": np.clip(auc.compute_interval(), 0, 1),
        "auc_active": None if active_auc is None else active_auc.value,
        "baseline_auc": baseline_auc.value,
        "gain_interval": (auc - baseline_auc).compute_interval(),
        "curves": compute_curves(probabilities, test.examples.labels, test.examples.weights),
        "baseline_curves": compute_curves(baseline_probabilities, test.examples.labels, test.examples.weights),
    }


def rank_inputs(dataset: Dataset, campaign_index: int, model: Model, slope: float) -> list[tuple[str, float]]:
    """Return the ids and importances of the most important inputs.

    An importance is the mean contribution to positives minus that to negatives, scaled to log-odds by `slope`.
    """
    examples = downsample_examples(
        dataset.examples[campaign_index],
        dataset.create_rng(),
        max_positives=300,
        negatives_per_positive=1,
        extra_negatives=300,
    )
    attribution = model.compute_attribution(dataset.build_batch(campaign_index, examples))
    labels = examples.labels
    contrast = np.where(labels, 1 / max(1, labels.sum()), -1 / max(1, (~labels).sum()))  # (n_examples,)
    importances = slope * (contrast @ attribution.contributions)  # (n_inputs,)

    # Merge inputs with equal values into the first, such as campaign_items and any_item in a campaign for any item.
    first_indices: dict[bytes, int] = {}
    groups = [first_indices.setdefault(values.tobytes(), index) for index, values in enumerate(attribution.values.T)]
    importances = np.bincount(np.array(groups, int), importances, len(importances))
    top = np.argsort(-importances, kind="stable")[:MAX_REPORTED_INPUTS]
    return [(attribution.input_ids[index], float(importances[index])) for index in top if importances[index] > 0]


def find_related_items(dataset: Dataset, campaign_index: int) -> list[str]:
    """Return the items that are most similar to the campaign's as of the last statistics day."""
    statistics = dataset.inputs.statistics[-1][campaign_index]
    similarities = statistics.relation_weights[:, CLOSELY_RELATED]
    order = np.argsort(-similarities, kind="stable")[: np.count_nonzero(similarities)]
    items = dataset.pairs.table["item"].iloc[statistics.related_pairs[order]]
    return list(items.unique()[:MAX_REPORTED_ITEMS])
