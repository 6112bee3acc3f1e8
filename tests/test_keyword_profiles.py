"""Training, building and evaluating, on a simulated log and on edge cases."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import xgboost
from keyword_support import load_rows
from scipy import stats
from support import Cli, fetch_rows, subtract_days

from tbstore.errors import TrainingError
from tbstore.keywords.defaults import LEARNERS
from tbstore.keywords.demo import run_keyword_demo
from tbstore.keywords.evaluation.backtest import compute_paired_test
from tbstore.keywords.models.learners import build_scorer, fit_learner
from tbstore.keywords.models.utility import load_utility_model
from tbstore.keywords.report import build_keyword_sections
from tbstore.keywords.statistics.source import open_keyword_source
from tbstore.learning.trees import deserialize_trees
from tbstore.reports.page import render_page
from tbstore.simulate.output import write_simulation
from tbstore.simulate.shop import Simulation

pytestmark = pytest.mark.xdist_group("keyword_profiles")
SIMULATION = Simulation(users=1000, items=20, days=84, seed=3)
END_DAY = SIMULATION.start + timedelta(SIMULATION.days)
PROFILES_QUERY = "SELECT user_id, rank, keyword, gain FROM tb.keyword_profiles ORDER BY 1, 2"


@pytest.fixture(scope="module")
def simulated_store(new_store, tmp_path_factory):
    """A store after the demo, with a graph, a model, profiles and an evaluation."""
    path = tmp_path_factory.mktemp("simulated") / "events.parquet"
    write_simulation(path, SIMULATION)
    with new_store() as store:
        store.load(path, where="event_type NOT IN ('view', 'cart')")
        store.refresh()
        run_keyword_demo(store.database)
        yield store


@pytest.fixture
def store_copy(new_store, simulated_store):
    with new_store(simulated_store) as store:
        yield store


def test_profiles_rank_user_keywords_by_gain(simulated_store):
    profiles = simulated_store.sql(PROFILES_QUERY).groupby("user_id")
    assert profiles.size().max() == 20
    for _, profile in profiles:
        assert profile["rank"].tolist() == list(range(1, len(profile) + 1))
        assert profile["gain"].is_monotonic_decreasing
        assert profile["gain"].min() > 0
    query = "SELECT user_id, keyword FROM tb.keyword_profiles EXCEPT SELECT user_id, keyword FROM tb.keyword_counts"
    assert fetch_rows(simulated_store, query) == []


def test_build_is_independent_of_batching_and_filtering(store_copy, simulated_store, monkeypatch):
    monkeypatch.setattr("tbstore.keywords.statistics.source.BATCH_ROW_COUNT", 5000)
    for share in (0, 1):
        monkeypatch.setattr("tbstore.keywords.statistics.source.MAX_SHARE_FOR_SQL_FILTER", share)
        store_copy.build_keyword_profiles()
        pd.testing.assert_frame_equal(store_copy.sql(PROFILES_QUERY), simulated_store.sql(PROFILES_QUERY), rtol=1e-4)


def test_build_applies_byte_budget_and_ads(store_copy):
    cli = Cli(store_copy.url)
    cli.run("keywords", "build", "--max-bytes", 100)
    sizes = store_copy.sql("SELECT sum(octet_length(keyword) + 1) AS bytes FROM tb.keyword_profiles GROUP BY user_id")
    assert 85 < sizes["bytes"].median() <= sizes["bytes"].max() <= 100

    raised, lowered = store_copy.sql("SELECT keyword FROM tb.keyword_stats ORDER BY users DESC LIMIT 2")["keyword"]
    store_copy.load_ads(pd.DataFrame({"ad": ["x", "y"], "keyword": [raised, lowered], "increment": [0.25, -0.5]}))
    cli.run("keywords", "build")
    assert fetch_rows(store_copy, "SELECT DISTINCT keyword FROM tb.keyword_profiles") == [(raised,)]


def test_build_reuses_last_options(store_copy):
    cli = Cli(store_copy.url)
    previous_profiles = [fetch_rows(store_copy, PROFILES_QUERY)]
    for options in ({"size": 3}, {"size": 3, "min_lift": 0.0}, {"max_bytes": 40}):
        store_copy.build_keyword_profiles(**options)
        assert fetch_rows(store_copy, PROFILES_QUERY) not in previous_profiles
        previous_profiles.append(fetch_rows(store_copy, PROFILES_QUERY))
        store_copy.build_keyword_profiles()
        assert fetch_rows(store_copy, PROFILES_QUERY) == previous_profiles[-1]
    store_copy.set_keyword_events(conversion_event="")
    cli.run_failing("keywords", "build", "--min-lift", 0)
    assert "last build: --max-bytes 40\n" in cli.run("keywords", "build").stderr
    assert fetch_rows(store_copy, PROFILES_QUERY) == previous_profiles[-1]


def test_build_warns_of_model_leakage(store_copy):
    cli = Cli(store_copy.url)
    assert "backtest" not in cli.run("keywords", "build").stderr
    store_copy.refresh(END_DAY - timedelta(1))
    assert "backtest" in cli.run("keywords", "build").stderr


def test_evaluation_excludes_edges_from_held_out_days(store, tmp_path):
    rows = [(f"reader{index}", "search", "news", subtract_days(9)) for index in range(100)]
    for index in range(6):
        rows += [(f"diver{index}", "search", "diving", subtract_days(day)) for day in (5, 1)]
        rows += [(f"diver{index}", kind, "snorkel", subtract_days(1)) for kind in ("search", "click")]
    load_rows(store, tmp_path, rows)
    store.set_keyword_events("search", "click")

    def evaluate_shares():
        return {row["matched_share"] for row in store.evaluate_keywords(days=2, sizes=[5], caches=[0])}

    assert store.build_keyword_graph() == 1
    assert evaluate_shares() == {0}
    store.load_keyword_graph(store.sql("SELECT * FROM tb.keyword_graph"))
    assert evaluate_shares() == {1}


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_is_calibrated_on_later_days(store_copy, learner):
    store_copy.refresh(END_DAY - timedelta(14))
    [summary] = Cli(store_copy.url).run_json("keywords", "train", "--learner", learner, "--cutoffs", 6)
    assert (summary["version"], summary["learner"]) == (2, learner)
    assert summary["trained_through"] == str(END_DAY - timedelta(15))
    assert summary["auc"] > 0.7
    with store_copy.open_connection() as connection, open_keyword_source(store_copy.database) as source:
        day = source.published_day
        events = source.sample_events(source.first_day, day + 7)
        histories = events.build_histories(day)
        log_statistics = source.read_statistics(day).log_statistics
        probabilities = load_utility_model(connection).predict_probabilities(histories, log_statistics)
    clicked = events.count_clicks(day, day + 7).mark_clicked(histories.user, histories.keyword)
    for rows in (probabilities > 0, probabilities > np.quantile(probabilities, 0.9)):
        expected_clicks = probabilities[rows].sum()
        assert abs(expected_clicks - clicked[rows].sum()) < 3 * expected_clicks**0.5


def test_forest_matches_xgboost_and_l1_is_sparse():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2000, 30)).round(1).astype(np.float32)
    labels = inputs[:, 0] + inputs[:, 1] * inputs[:, 2] > rng.logistic(size=2000)
    fitted = fit_learner("trees", inputs, labels)
    expected = deserialize_trees(fitted["trees"]).predict(xgboost.DMatrix(inputs), output_margin=True)
    np.testing.assert_allclose(build_scorer(fitted)(inputs), expected, atol=1e-5)
    weights = fit_learner("logistic", inputs[:200], labels[:200])["weights"]
    assert weights.argmax() == 0
    assert (weights == 0).sum() >= 3


def test_evaluation_ranks_methods_and_renders_report(simulated_store):
    rows = simulated_store.sql("SELECT * FROM tb.keyword_evaluation WHERE profile_size = 20").fillna({"cache_size": -1})
    assert set(rows["learner"].dropna()) == set(LEARNERS)
    share = rows[~rows["learner"].isin(LEARNERS[1:])].set_index(["method", "cache_size"])["matched_share"]
    server = share["server side", -1]
    assert share["server-side oracle", -1] >= share["client-side oracle", 50] > server > share["cache as profile", -1]
    assert share["client side", 187] >= 0.99 * server
    assert share["client side", 50] >= 0.97 * server > share["client side", 0]
    assert rows["revenue_gain"].tolist() == (0.25 * rows["matched_share"]).tolist()

    with simulated_store.open_connection() as connection:
        page = render_page("Simulated", "", {}, build_keyword_sections(connection))
    assert page.count("<svg") >= 3
    assert f"{server:.2%}" in page
    assert "new to the user" in page


def test_evaluation_equals_backdated_build(store_copy):
    [server] = [
        row
        for row in Cli(store_copy.url).run_json(
            "keywords", "evaluate", "--size", 5, "--cache", 200, "--learner", "logistic"
        )
        if row["method"] == "server side"
    ]
    store_copy.refresh(END_DAY - timedelta(7))
    store_copy.train_keywords()
    store_copy.build_keyword_profiles(5)
    query = """
        WITH profiles AS MATERIALIZED (SELECT user_id, keyword FROM tb.keyword_profiles),
        clicked AS MATERIALIZED (SELECT * FROM tb.keyword_counts WHERE day >= %s)
        SELECT sum(clicks), sum(clicks) FILTER (WHERE (user_id, keyword) IN (
            TABLE profiles UNION SELECT user_id, context FROM profiles JOIN tb.keyword_graph USING (keyword)
        )) FROM clicked
    """
    [(clicks, matched)] = fetch_rows(store_copy, query, [END_DAY - timedelta(7)])
    assert (server["clicks"], server["matched_share"]) == (clicks, pytest.approx(matched / clicks))


def test_paired_test_matches_scipy():
    first, second = np.random.default_rng(0).poisson([[3], [2.6]], (2, 80)).astype(float)
    margin, p_value = compute_paired_test(first - second, np.full(80, 10))
    expected = stats.ttest_rel(first, second)
    assert (10 * margin, p_value) == pytest.approx((np.ptp(expected.confidence_interval()) / 2, expected.pvalue))


@pytest.mark.parametrize("days", [1, 2, 3])
def test_short_log_uses_fixed_rule(store, cli, tmp_path, days):
    rows = [
        (user, "purchase", item, subtract_days(day + 1))
        for user in "ab"
        for item in ("x", "x", "y", "")
        for day in range(days)
    ]
    load_rows(store, tmp_path, rows)
    trained = cli.run("keywords", "train", "--search-event", "Purchase", "--click-event", "purchase")
    assert "too few to learn from" in trained.stderr
    cli.run("keywords", "build", "--size", 1)
    assert [row[:3] for row in fetch_rows(store, PROFILES_QUERY)] == [("a", 1, "x"), ("b", 1, "x")]
    if days == 1:
        assert "load more days" in cli.run_failing("keywords", "evaluate")
    else:
        evaluated = cli.run("keywords", "evaluate")
        assert "client side" in evaluated.stdout
        assert evaluated.stderr.count("too few to learn from") == 1
        assert set(store.sql("SELECT learner FROM tb.keyword_evaluation")["learner"].dropna()) == {"fixed rule"}
        with store.open_connection() as connection:
            assert "100.00%" in render_page("", "", {}, build_keyword_sections(connection))


def test_error_messages_include_hints(store, cli, tmp_path):
    assert "tbstore load" in cli.run_failing("keywords", "train", "--search-event", "a", "--click-event", "b")
    load_rows(
        store, tmp_path, [("ann", kind, "x", subtract_days(day)) for kind in ("search", "click") for day in (1, 2)]
    )
    load_rows(store, tmp_path, [("ann", "tap", "", subtract_days(1))])
    assert "--item" in cli.run_failing("keywords", "train", "--search-event", "search", "--click-event", "tap")
    for command in ("build", "evaluate", "build-graph"):
        assert "keywords train --search-event" in cli.run_failing("keywords", command)
    assert "--click-event" in cli.run_failing("keywords", "train", "--search-event", "search")
    assert "are: click, search" in cli.run_failing(
        "keywords", "train", "--search-event", "serch", "--click-event", "click"
    )
    cli.run("keywords", "events", "--search-event", "search", "--click-event", "click")
    assert "no keyword model" in cli.run_failing("keywords", "build")
    cli.run("keywords", "train")
    assert "Lower --horizon" in cli.run_failing("keywords", "train", "--horizon", 2)
    assert "must be a number" in cli.run_failing("keywords", "build", "--min-lift", "nan")
    assert "1 or more" in cli.run_failing("keywords", "build", "--size", 0)
    assert "mutually exclusive" in cli.run_failing("keywords", "build", "--size", 3, "--max-bytes", 50)
    assert "cookie holds" in cli.run_failing("keywords", "evaluate", "--size", 500)
    cli.run("keywords", "events", "--click-event", "search")
    assert "other event types" in cli.run_failing("keywords", "build")


def test_unknown_learner_changes_no_event_types(store, tmp_path):
    load_rows(store, tmp_path, [("ann", kind, "x", subtract_days(1)) for kind in ("search", "click")])
    with pytest.raises(TrainingError, match="no learner 'forest'"):
        store.train_keywords("search", "click", learner="forest")
    assert fetch_rows(store, "SELECT search_event FROM tb.keyword_settings") == []
    with pytest.raises(TrainingError, match="no learner 'forest'"):
        store.evaluate_keywords(learners=["logistic", "forest"])
