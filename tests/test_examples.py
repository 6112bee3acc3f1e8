"""Examples, labels, splits, inputs, solvers and metrics, each compared with a simpler reference implementation."""

import os
import runpy
import sys
from collections import defaultdict

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import Event
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mutual_info_score, roc_auc_score
from sklearn.svm import LinearSVC
from support import DAY, subtract_days, write_events

from tbstore.db.compiler.model_inputs import CAMPAIGN_ITEMS, HALF_LIFE_DAYS
from tbstore.db.queries.targeting.audiences import ConversionCounts
from tbstore.errors import TbstoreError, TrainingError
from tbstore.features.matrix import FeatureTable
from tbstore.features.users import UserDays
from tbstore.learning import parallel, svm
from tbstore.learning.calibration import fit_calibration
from tbstore.learning.metrics import estimate_auc
from tbstore.learning.regression import fit_logistic
from tbstore.targeting.audiences.lift import compute_difference_interval
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets import data_source, input_ids
from tbstore.targeting.datasets import examples as examples_module
from tbstore.targeting.datasets.cutoffs import choose_cutoffs, read_training_period, split_rows
from tbstore.targeting.datasets.data_source import open_data_source
from tbstore.targeting.datasets.dataset import find_conversion_shortage, read_dataset
from tbstore.targeting.datasets.examples import DAY_RADIX, Examples, downsample_examples, find_attributed_exposures
from tbstore.targeting.datasets.feature_columns import FeatureColumns
from tbstore.targeting.datasets.timelines import read_timelines
from tbstore.targeting.models.feature_selection import compute_mutual_information, select_whitelist
from tbstore.targeting.models.pooled import deduplicate_rows
from tbstore.utils.bundled import get_bundled_directory
from tbstore.utils.days import from_day_number, to_day_number


def generate_events(seed, count=1500):
    rng = np.random.default_rng(seed)
    return [
        Event(
            f"u{rng.integers(60)}", rng.choice(["view", "buy", "ad"]), rng.choice(list("abcd")), subtract_days(int(age))
        )
        for age in rng.integers(1, 100, count)
    ]


def build_dataset(store, campaigns, *, load_features=False, period=None):
    """Return the dataset, with the added attribute `user_ids`, and its training period."""
    with store.open_connection() as connection:
        period = period or read_training_period(connection)
    with open_data_source(store.database, period.end) as source:
        dataset = read_dataset(source, campaigns, period, split_method="time", seed=0)
        if load_features:
            dataset.load_inputs(source, baseline_only=False)
            dataset.load_feature_columns(source, ["frequency", "abs_short"], [True, False], period.parameters)
    dataset.user_ids = source.users.ids
    return dataset, period


def get_labels(dataset, campaign_index):
    """Return the label of each (user id, day)."""
    examples = dataset.examples[campaign_index]
    rows = dataset.rows[examples.rows]
    keys = zip(dataset.user_ids[rows.users], map(from_day_number, rows.days), strict=True)
    return dict(zip(keys, examples.labels, strict=True))


@pytest.mark.parametrize("window", [1, 7, 10])
def test_labels_mark_conversions_in_window(store, tmp_path, window):
    events = generate_events(window, 400)
    store.load(write_events(tmp_path / "events.csv", events))
    campaigns = [Campaign("two", "buy", ("a", "b"), window_days=window), Campaign("any", "buy", window_days=window)]
    dataset, _ = build_dataset(store, campaigns)
    cutoffs = list(map(from_day_number, dataset.cutoffs))
    assert cutoffs[-1] == subtract_days(window)
    eligible = {(e.user, cutoff) for e in events for cutoff in cutoffs if e.day < cutoff}
    for campaign_index, items in enumerate(["ab", "abcd"]):
        conversions = [e for e in events if e.event_type == "buy" and e.item in items]
        positives = {(e.user, cutoff) for e in conversions for cutoff in cutoffs if 0 <= (e.day - cutoff).days < window}
        assert get_labels(dataset, campaign_index) == {key: key in positives for key in eligible}


def test_exposure_campaign_has_only_exposed_examples(store, tmp_path):
    events = generate_events(3)
    store.load(write_events(tmp_path / "events.csv", events))
    campaign = Campaign("ads", "buy", ("a",), window_days=3, exposure_type="ad", exposure_items=("b",))
    dataset, _ = build_dataset(store, [campaign])
    exposure_days = defaultdict(set)
    for event in events:
        if (event.event_type, event.item) == ("ad", "b"):
            exposure_days[event.user].add(event.day)
    expected = {
        (user, day): False
        for user, days in exposure_days.items()
        for day in days
        if from_day_number(dataset.cutoffs[0]) <= day <= subtract_days(3)
        and any(e.user == user and e.day < day for e in events)
    }
    for event in events:
        last_touch = max((day for day in exposure_days[event.user] if day <= event.day), default=None)
        is_conversion = (event.event_type, event.item) == ("buy", "a")
        if is_conversion and (event.user, last_touch) in expected and (event.day - last_touch).days < 3:
            expected[event.user, last_touch] = True
    assert get_labels(dataset, 0) == expected
    assert 0 < sum(expected.values()) < len(expected)


def test_attribution_ignores_later_exposure_on_same_day():
    exposures = pd.Series({10: 100, 12: 900, DAY_RADIX + 12: 100})
    conversions = pd.Series({12: 500, DAY_RADIX + 12: 500, 2 * DAY_RADIX + 12: 500})
    assert find_attributed_exposures(conversions, exposures, 7).tolist() == [10, DAY_RADIX + 12]


def test_labels_exclude_open_day(store, tmp_path):
    store.load(write_events(tmp_path / "events.csv", generate_events(0)))
    store.fetch_rows("UPDATE tb_private.loads SET loaded_on = %s", [subtract_days(1)])
    store.refresh(DAY)
    dataset, _ = build_dataset(store, [Campaign("c", "buy")])
    assert from_day_number(dataset.cutoffs[-1]) == subtract_days(8)


def test_weights_correct_for_sampling(store, tmp_path, monkeypatch):
    store.load(write_events(tmp_path / "events.csv", generate_events(1)))
    campaigns = [Campaign("c", "buy", ("a",), window_days=1)]
    [population] = build_dataset(store, campaigns)[0].examples
    monkeypatch.setattr(examples_module, "SHARED_ROW_COUNT_RANGE", (1000, 1000))
    monkeypatch.setattr(examples_module, "MAX_POSITIVES_PER_CAMPAIGN", 50)
    [sample] = build_dataset(store, campaigns)[0].examples
    assert len(sample) < len(population) / 3
    assert sample.weights.sum() == pytest.approx(len(population), rel=0.1)
    assert sample.positive_weight == pytest.approx(population.positive_weight, rel=0.3)


def build_feature_matrix(dataset, last_day):
    """Return the inputs and the frequency columns of the rows up to the day number `last_day`."""
    rows = np.flatnonzero(dataset.rows.days <= last_day)
    columns = dataset.features.columns
    frequencies = columns.build_matrix(columns.values["frequency", False])[rows].toarray()
    return np.column_stack([*dataset.inputs.build_columns(0, rows).values(), frequencies])


def test_features_are_point_in_time_and_independent_of_chunking(store, tmp_path, monkeypatch):
    campaigns = [Campaign("c", "buy", ("a",))]
    store.load(write_events(tmp_path / "events.csv", generate_events(5)))
    before, period = build_dataset(store, campaigns, load_features=True)
    boundary = before.cutoffs[4]
    later_events = [e for e in generate_events(6) if e.day >= from_day_number(boundary)]
    store.load(write_events(tmp_path / "later.csv", later_events), add=True)
    after, _ = build_dataset(store, campaigns, load_features=True, period=period)

    expected = build_feature_matrix(before, boundary)
    np.testing.assert_allclose(build_feature_matrix(after, boundary), expected, rtol=1e-4, atol=1e-6)
    assert not np.allclose(build_feature_matrix(after, boundary + 7), build_feature_matrix(before, boundary + 7))

    monkeypatch.setattr(data_source, "MAX_COUNTS_PER_CHUNK", 400)
    monkeypatch.setattr(data_source, "MAX_USERS_PER_CHUNK", 30)
    chunked, _ = build_dataset(store, campaigns, load_features=True, period=period)
    np.testing.assert_array_equal(build_feature_matrix(chunked, np.inf), build_feature_matrix(after, np.inf))


@pytest.mark.parametrize("sort_by_key", [False, True])
def test_summaries_equal_event_sums(store, tmp_path, sort_by_key):
    rng = np.random.default_rng(0)
    events = [
        Event(f"u{rng.integers(8)}", "buy", rng.choice(list("abc")), subtract_days(int(age)), float(rng.integers(9)))
        for age in [*rng.integers(1, 900, 300), *rng.integers(1, 70, 200)]
    ]
    store.load(write_events(tmp_path / "events.csv", [*events, Event("old", "buy", "a", subtract_days(800))]))
    days = np.array([to_day_number(subtract_days(30)), to_day_number(DAY)])
    with open_data_source(store.database, DAY) as source:
        source = source.sort_by_key() if sort_by_key else source
        user_indices = np.arange(len(source.users))
        rows = UserDays(user_indices.repeat(2), np.tile(days, len(user_indices)))
        [chunk] = source.split_into_chunks(rows)
        with source.exported_snapshot.open_snapshot() as snapshot:
            timelines = read_timelines(snapshot, chunk.users, source.pairs, user_indices, *days)
            timelines = timelines.with_amounts(snapshot, chunk, source.pairs)
    [summaries] = timelines.group_keys(sparse.csr_array([[1], [1], [0]])).iter_summaries(rows)
    assert len(summaries.rows) == 16
    for row, actual in zip(summaries.rows, summaries.values, strict=True):
        user_events = [e for e in events if e.user == source.users.ids[rows.users[row]] and e.item != "c"]
        ages_and_values = [((from_day_number(rows.days[row]) - e.day).days, e.value) for e in user_events]
        ages = {age for age, _ in ages_and_values if 1 <= age <= 730}
        recent_values = [value for age, value in ages_and_values if 1 <= age <= 56]
        decayed_sums = [sum(0.5 ** (age / half_life) for age in ages) for half_life in HALF_LIFE_DAYS]
        expected = [*decayed_sums, len(ages), min(ages), max(ages), len(recent_values), sum(recent_values)]
        assert actual == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def input_id_migration():
    return runpy.run_path(str(get_bundled_directory("migrations") / "versions" / "0007_model_input_ids.py"))


def test_every_input_has_label_and_format_1_mapping(store, tmp_path, input_id_migration):
    store.load(write_events(tmp_path / "events.csv", generate_events(2, 300)))
    dataset, _ = build_dataset(store, [Campaign("c", "buy", window_days=6)], load_features=True)
    ids = set(dataset.inputs.list_input_ids())
    labels = {input_ids.format_input_label(input_id) for input_id in ids}
    assert len(labels - ids) == len(ids)
    typed_ids = {f"{name}:buy" for name in input_id_migration["NAMES_BY_LABEL_SUFFIX"].values()}
    assert {*input_id_migration["IDS_BY_LABEL"].values(), *typed_ids} <= ids


@given(st.text(), st.text())
@example("any event on any item: a of any item: days since the last", "100%3A (b): recency\n")
def test_input_ids_support_arbitrary_text(input_id_migration, event_type, item):
    summary_id = input_ids.build_summary_ids(CAMPAIGN_ITEMS, event_type)[4]
    assert input_ids.format_input_label(summary_id).startswith(f"{event_type} of ")
    assert (
        input_id_migration["convert_label"](f"{event_type} of the campaign's items: active days in all") == summary_id
    )

    column_id = input_ids.build_input_id("item_recency", event_type, item)
    assert input_ids.find_input_item(column_id) == item
    subjects = {"recency": [["category", event_type, item + "x"], ["item", event_type, item]]}
    for label in (f"{event_type} of {item}: recency", f"{event_type} of Name: (x) ({item}): recency"):
        assert input_id_migration["convert_svm_label"](label, subjects) == column_id


@pytest.mark.parametrize("window", [7, 10])
def test_conversion_precheck_rejects_only_untrainable_campaigns(store, tmp_path, window):
    sales = [Event(f"u{n}", "buy", f"i{item}", subtract_days(12 + 3 * n)) for item in range(1, 14) for n in range(item)]
    first_day_sales = [Event(f"new{n}", "buy", "i1", subtract_days(20)) for n in range(20)]
    store.load(write_events(tmp_path / "events.csv", generate_events(1) + sales + first_day_sales))
    campaigns = [Campaign(f"i{item}", "buy", (f"i{item}",), window_days=window) for item in range(1, 14)]
    dataset, period = build_dataset(store, campaigns)
    with store.open_connection() as connection:
        rejected = {c.name for c in campaigns if find_conversion_shortage(connection, c, period) is not None}
    assert {"i1", "i6"} <= rejected <= dataset.find_problems().keys()


def test_chunks_ignore_concurrent_load(store, tmp_path):
    store.load(write_events(tmp_path / "events.csv", generate_events(5)))
    with open_data_source(store.database, DAY) as source:
        store.load(write_events(tmp_path / "more.csv", [Event("u1", "buy", "new", subtract_days(3))]), add=True)
        with source.exported_snapshot.open_snapshot() as snapshot:
            if snapshot.is_distributed:
                pytest.skip("Citus has no snapshot that spans its nodes")
            assert set(snapshot.fetch_table("SELECT item FROM tb.loaded_counts")["item"].to_pylist()) == set("abcd")


def test_prune_between_chunks_raises(store, tmp_path):
    store.init(keep_days=56)
    store.load(write_events(tmp_path / "events.csv", [Event("u1", "buy", "a", subtract_days(age)) for age in (1, 200)]))
    store.refresh()
    with open_data_source(store.database, DAY) as source:
        store.prune()
        with pytest.raises(TbstoreError, match="pruned while"), source.exported_snapshot.open_snapshot() as snapshot:
            snapshot.fetch_table("SELECT item FROM tb.loaded_counts")


def test_l2_norm_is_one_per_user_and_event_type(store, tmp_path):
    store.load(write_events(tmp_path / "events.csv", generate_events(2)))
    dataset, _ = build_dataset(store, [Campaign("c", "buy")], load_features=True)
    columns = dataset.features.columns
    for feature in ("frequency", "abs_short"):
        for event_type in ("view", "buy"):
            selection = [(feature, index) for index, subject in enumerate(columns.subjects) if subject[1] == event_type]
            norms = np.linalg.norm(columns.select_columns(selection, is_normalized=True).toarray(), axis=1)
            assert set(norms.round(5)) == {0, 1}


def test_time_split_has_19_training_and_11_test_weeks():
    cutoffs = choose_cutoffs(0, 374, 7)
    split = split_rows(UserDays(np.zeros(30, int), cutoffs), np.zeros(1), cutoffs, 7, "time")
    assert cutoffs[-1] == 367
    assert split.train.tolist() == [True] * 19 + [False] * 11
    assert split.test.sum() == 11


@settings(max_examples=300)
@given(st.integers(1, 500), st.integers(1, 60))
def test_training_windows_end_before_test_days(day_count, window):
    if day_count <= 2 * window:
        with pytest.raises(TrainingError, match="shorten the window"):
            choose_cutoffs(0, day_count, window)
        return
    cutoffs = choose_cutoffs(0, day_count, window)
    rows = UserDays(np.tile([0, 1], len(cutoffs)), np.repeat(cutoffs, 2))
    split = split_rows(rows, np.array([0.1, 0.9]), cutoffs, window, "time")
    assert cutoffs[0] > 0
    assert rows.days[split.train].max() + window <= rows.days[split.test].min() <= day_count - window
    assert split.inner_train.any() and split.validation.any()
    assert not (split.inner_train & split.validation).any()
    assert not ((split.inner_train | split.validation) & ~split.train).any()


def test_user_split_is_disjoint():
    rows = UserDays(np.repeat(np.arange(3000), 2), np.tile([7, 14], 3000))
    split = split_rows(rows, np.random.default_rng(0).random(3000), np.array([7, 14]), 7, "users")
    assert not set(rows.users[split.train]) & set(rows.users[split.test])
    assert split.test.mean() == pytest.approx(0.34, abs=0.02)


def test_mutual_information_matches_sklearn():
    rng = np.random.default_rng(0)
    bins = rng.integers(0, 5, 500)
    labels = rng.random(500) < bins / 8
    positive_counts = np.bincount(bins[labels], minlength=5)[1:, None]
    total_counts = np.bincount(bins, minlength=5)[1:, None]
    [actual] = compute_mutual_information(positive_counts, total_counts, labels.sum(), 500)
    assert actual == pytest.approx(mutual_info_score(labels, bins))


def test_whitelist_is_union_of_top_columns():
    rng = np.random.default_rng(0)
    is_nonzero = rng.random((600, 12)) < 0.4
    dense = {feature: is_nonzero * rng.random(is_nonzero.shape) for feature in ("frequency", "recency")}
    pattern = sparse.csr_array(is_nonzero)
    subjects = pd.DataFrame({"kind": "item", "event_type": "e", "name": range(12)})
    entry_values = {feature: values[is_nonzero] for feature, values in dense.items()}
    columns = FeatureColumns([FeatureTable(subjects, pattern.indptr, pattern.indices, entry_values)], [False])
    row_mask = np.arange(600) < 400
    expected = set()
    examples = []
    for labels in (dense["recency"][:, 3] > 0.5, ~is_nonzero[:, 5] & (dense["frequency"][:, 7] > 0.3)):
        information = {}
        for feature, values in dense.items():
            edges = [0, *np.quantile(values[row_mask][is_nonzero[row_mask]], [0.25, 0.5, 0.75])]
            bins = np.searchsorted(edges, values[row_mask])
            information |= {(feature, n): mutual_info_score(labels[row_mask], bins[:, n]) for n in range(12)}
        expected |= set(sorted(information, key=information.get)[-4:])
        examples.append(Examples(np.arange(600), labels, np.ones(600)))
    assert set(select_whitelist(columns, list(dense), False, row_mask, examples, [0, 0], 4)) == expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("use_newton", [True, False])
def test_svm_objective_matches_sklearn(monkeypatch, seed, use_newton):
    if use_newton:
        monkeypatch.setattr(svm, "LinearSVC", None)
    else:
        monkeypatch.setattr(svm, "MAX_ACTIVE_COLUMNS", 10)
    rng = np.random.default_rng(seed)
    dense = (rng.random((900, 40)) < 0.1) * rng.normal(1, 1, (900, 40))
    dense = np.hstack([dense, dense[:, :5], np.zeros((900, 1))]).astype(np.float32)  # Duplicate and zero columns.
    rows = np.flatnonzero(rng.random(900) < 0.7)
    values = dense[rows].astype(float)
    labels = values[:, :6] @ rng.normal(size=6) + rng.normal(size=len(rows)) > 2

    def compute_objective(weights, intercept, c_times_rows):
        losses = np.maximum(1 - np.where(labels, 1, -1) * (values @ weights + intercept), 0) ** 2
        balanced_loss = (losses[labels].mean() + losses[~labels].mean()) / 2
        return np.abs(weights).sum() + abs(intercept) + c_times_rows * balanced_loss

    solver = svm.SvmSolver(sparse.csc_array(dense), np.arange(46) % 20)
    c_values = [100, 3, 1000]
    for tolerance, max_error in [(svm.TOLERANCE, 1e-4 if use_newton else 2e-3), (1e-4, 1e-5)]:
        for c, solution in zip(c_values, solver.solve_path(rows, labels, c_values, tolerance), strict=True):
            peer = LinearSVC(penalty="l1", C=c / len(rows), class_weight="balanced", tol=1e-6, max_iter=100_000)
            expected = compute_objective(peer.fit(values, labels).coef_[0], peer.intercept_[0], c)
            weights = np.bincount(solution.columns, solution.weights, dense.shape[1])
            assert compute_objective(weights, solution.intercept, c) == pytest.approx(expected, rel=max_error)


def test_auc_matches_sklearn_and_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    user_indices = np.arange(900) // 3
    covered_count = 0
    for _ in range(300):
        # Each user has three equal examples. An interval that treats them as independent would be too narrow.
        labels = np.repeat(rng.random(300) < 0.3, 3)
        margins = np.repeat(rng.normal(size=300), 3) + labels
        weights = np.where(labels, 1.0, 4.0)
        low, high = estimate_auc(margins, labels, weights, user_indices, 300).compute_interval()
        covered_count += low < 0.7602 < high
    assert 0.91 < covered_count / 300 < 0.98
    tied_margins = margins.round()
    estimate = estimate_auc(tied_margins, labels, weights, user_indices, 300)
    assert estimate.value == pytest.approx(roc_auc_score(labels, tied_margins))


def test_calibration_recovers_probabilities_from_sample():
    rng = np.random.default_rng(0)
    margins = rng.normal(size=200_000)
    labels = rng.random(200_000) < 1 / (1 + np.exp(5 - 1.5 * margins))
    population = Examples(np.arange(200_000), labels, np.ones(200_000))
    sample = downsample_examples(population, rng, max_positives=2000, negatives_per_positive=2, extra_negatives=0)
    assert fit_calibration(margins[sample.rows], sample.labels, sample.weights) == pytest.approx((1.5, -5), abs=0.15)


def test_calibration_slope_is_positive_for_inverted_margins():
    margins = np.arange(100.0)
    calibration = fit_calibration(margins, np.arange(100) < 20, np.ones(100))
    assert calibration.slope > 0
    assert calibration.predict_probability(margins).mean() == pytest.approx(0.2, abs=0.01)


def test_logistic_regression_matches_sklearn():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2000, 5)) * [1, 1, 1, 9, 0]
    weights = rng.random(2000)
    labels = values @ [2, -1, 0, 1, 1] + rng.logistic(size=2000) > 6
    peer = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-10).fit(values, labels, weights)
    actual = fit_logistic(np.vstack([values.T, np.ones(2000)]), labels, weights, np.zeros(6), np.array([2.0] * 5 + [0]))
    assert actual == pytest.approx([*peer.coef_[0], *peer.intercept_], abs=1e-3)


def test_row_deduplication_handles_hash_collisions():
    values = np.tile(np.float32([[1e9, 0], [1e9, 1e-3], [3, 4]]), (50, 1))  # The first two rows have equal hashes.
    rows, inverse = deduplicate_rows(values)
    assert len(rows) < 60
    np.testing.assert_array_equal(rows[inverse], values)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_forked_map_preserves_order_and_propagates_failures():
    items = range(parallel.MIN_TASKS_TO_FORK)
    parent_pid = os.getpid()
    with joblib.parallel_config(n_jobs=2):
        results = parallel.map_parallel(lambda n: (n, os.getpid() == parent_pid), items, fork=True)
        assert results == [(n, False) for n in items]
        with pytest.raises(ZeroDivisionError):
            parallel.map_parallel(lambda n: 1 / n, items, fork=True)
        with pytest.raises(TbstoreError, match="was killed"):
            parallel.map_parallel(lambda n: os.getpid() == parent_pid or os._exit(1), items, fork=True)
    with joblib.parallel_config("threading", n_jobs=2):
        assert set(parallel.map_parallel(lambda n: os.getpid(), items, fork=True)) == {parent_pid}


def test_difference_interval_matches_newcombe_example():
    actual = compute_difference_interval(ConversionCounts(56, 70), ConversionCounts(48, 80))
    assert actual == pytest.approx((0.0524, 0.3339), abs=1e-4)
