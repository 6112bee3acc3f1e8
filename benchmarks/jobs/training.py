"""Training and scoring many campaigns with the paper's recipe."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import chi2
from sklearn.metrics import roc_auc_score
from sklearn.svm import LinearSVC

import tbstore
from benchmarks.harness import BenchmarkContext, JobResult, Measurement, compare_measurements, run_isolated
from tbstore.targeting.campaigns.repository import read_campaigns
from tbstore.targeting.datasets.cutoffs import read_training_period
from tbstore.targeting.datasets.data_source import open_data_source
from tbstore.targeting.datasets.dataset import Dataset, read_dataset
from tbstore.targeting.datasets.examples import Examples
from tbstore.targeting.models.paper import C_TIMES_EXAMPLES, PaperRecipe
from tbstore.targeting.options import compute_weighted_auc

CAMPAIGN_COUNT = 200
MAX_OUTLIER_COUNT = 3  # Some campaigns' AUCs differ by sampling error, mainly those with few conversions.
MAX_MEAN_AUC_DIFFERENCE = 0.02  # The AUCs of different campaigns vary by about 0.05.


def measure_tbstore(context: BenchmarkContext) -> Measurement:
    import tbstore.targeting.models.training  # Imports are not timed, for the peer either.

    measurement = Measurement()
    store = tbstore.connect(context.url)
    with measurement.time_block():
        results = store.train(recipe="paper")
    measurement.output = {result.campaign: result.auc or 0.5 for result in results}
    measurement.metrics["weighted AUC"] = compute_weighted_auc(results) or 0.5
    return measurement


def _read_peer_dataset(context: BenchmarkContext, recipe: PaperRecipe) -> tuple[Dataset, sparse.csr_array]:
    """Return tbstore's examples, and their features as a matrix of shape (n_rows, n_columns)."""
    store = tbstore.connect(context.url)
    with store.open_connection() as connection:
        period = read_training_period(connection)
        campaigns = read_campaigns(connection)
    with open_data_source(store.database, period.end) as data_source:
        dataset = read_dataset(data_source, campaigns, period, split_method="time", seed=0)
        dataset.load_feature_columns(data_source, recipe.features, [True], period.parameters)
    columns = dataset.features.columns
    assert columns is not None
    blocks = [columns.build_matrix(values) for values in columns.values.values()]
    return dataset, sparse.hstack(blocks, format="csc").tocsr()


def _fit_svm(values: sparse.csr_array, labels: np.ndarray, c_times_examples: float) -> LinearSVC:
    svm = LinearSVC(penalty="l1", C=c_times_examples / len(labels), class_weight="balanced", tol=1e-2, max_iter=100)
    return svm.fit(values, labels)


def _compute_auc(svm: LinearSVC, values: sparse.csr_array, labels: np.ndarray) -> float:
    return float(roc_auc_score(labels, svm.decision_function(values))) if labels.any() else 0.5


def _select_peer_columns(matrix: sparse.csr_array, examples: Examples, top_k: int) -> np.ndarray:
    """Return the top columns by chi-squared, because mutual_info_classif would take hours."""
    scores = np.nan_to_num(chi2(matrix[examples.rows], examples.labels)[0])
    return np.argpartition(-scores, top_k)[:top_k]


def measure_peer(context: BenchmarkContext) -> Measurement:
    """Time the same steps on the same examples with scikit-learn. Reading the features is not timed."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    recipe = PaperRecipe()
    dataset, matrix = _read_peer_dataset(context, recipe)
    split = dataset.split
    scoring_rows = np.arange(dataset.user_count) % len(dataset.rows)  # One row for each user.
    examples_by_campaign = {
        campaign.name: examples
        for campaign, examples in zip(dataset.campaigns, dataset.examples, strict=True)
        if examples.filter_rows(split.inner_train).labels.any()
    }

    measurement = Measurement()
    aucs = []
    weights = []
    with measurement.time_block():
        top_columns = [
            _select_peer_columns(matrix, examples.filter_rows(split.train), recipe.top_k)
            for examples in examples_by_campaign.values()
        ]
        whitelist_matrix = matrix[:, np.unique(top_columns)]
        scoring_matrix = whitelist_matrix[scoring_rows]
        for examples in examples_by_campaign.values():
            masks = (split.inner_train, split.validation, split.train, split.test)
            parts = [examples.filter_rows(mask) for mask in masks]
            inner_train, validation, train, test = ((whitelist_matrix[part.rows], part.labels) for part in parts)
            best_c = max(C_TIMES_EXAMPLES, key=lambda c: _compute_auc(_fit_svm(*inner_train, c), *validation))
            aucs.append(_compute_auc(_fit_svm(*train, best_c), *test))
            weights.append(parts[-1].positive_weight)
            _fit_svm(whitelist_matrix[examples.rows], examples.labels, best_c).decision_function(scoring_matrix)
    measurement.output = pd.DataFrame({"auc": aucs, "conversions": weights}, list(examples_by_campaign))
    measurement.metrics["weighted AUC"] = float(np.average(aucs, weights=weights))
    return measurement


def check_campaign_aucs(tbstore_aucs: dict[str, float], peer_results: pd.DataFrame) -> None:
    """Allow for sampling error, as the selected columns differ. An AUC's standard error is under 0.5 / √positives."""
    differences = (peer_results["auc"] - [tbstore_aucs[name] for name in peer_results.index]).abs()
    outliers = differences[differences * np.sqrt(peer_results["conversions"]) > 1]
    if len(outliers) > MAX_OUTLIER_COUNT:
        raise AssertionError(f"These campaigns' AUCs differ by over two standard errors: {outliers.to_dict()}")
    mean_difference = np.average(differences, weights=peer_results["conversions"])
    if mean_difference > MAX_MEAN_AUC_DIFFERENCE:
        raise AssertionError(f"The mean AUC difference is {mean_difference:.3f}, over {MAX_MEAN_AUC_DIFFERENCE}.")


def run_jobs(context: BenchmarkContext) -> Iterator[JobResult]:
    tbstore.connect(context.url).add_campaigns(top_items=CAMPAIGN_COUNT, event_type="purchase")
    measurement = run_isolated(measure_tbstore, context)
    peer_measurement = run_isolated(measure_peer, context)
    check_campaign_aucs(measurement.output, peer_measurement.output)
    measurement.output = measurement.metrics["weighted AUC"]
    peer_measurement.output = peer_measurement.metrics["weighted AUC"]
    job = f"Train and score {CAMPAIGN_COUNT} campaigns"
    yield compare_measurements(job, "a scikit-learn loop", 10, measurement, peer_measurement, tolerance=0.01)
