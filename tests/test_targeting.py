"""Training, scores, audiences, the study and the report, on simulated data."""

import csv
import json
import shutil
from datetime import date, timedelta

import joblib
import numpy as np
import pandas as pd
import pytest
from feast_support import apply_repo
from reference import Event
from scipy.special import logit
from support import Cli, fetch_rows, write_events

from tbstore.errors import TbstoreError
from tbstore.simulate.output import write_simulation
from tbstore.simulate.shop import BURST_CAMPAIGNS, PLANTED_CAMPAIGNS, STEADY_CAMPAIGNS, Simulation
from tbstore.targeting.datasets import data_source
from tbstore.targeting.models.paper import FEATURES_BY_TECHNIQUE
from tbstore.targeting.options import RECIPES, compute_weighted_auc

pytestmark = pytest.mark.xdist_group("targeting")

# The last week is after the published day, so that scores can be compared with its conversions.
PUBLISHED_DAY = date(2024, 4, 22)
CAMPAIGN = "burst-travel"
# Without a dashboard, a scheduler still has an HTTP health endpoint, which binds to every interface by default.
LOOPBACK_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}
BUYERS_QUERY = """
    SELECT DISTINCT user_id FROM tb.daily_counts WHERE event_type = 'purchase' AND item = %s AND day BETWEEN %s AND %s
"""


@pytest.fixture(scope="module")
def trained_store(new_store, tmp_path_factory):
    path = tmp_path_factory.mktemp("simulation") / "events.parquet"
    write_simulation(path, Simulation(users=2500, items=60, days=119, seed=1, keywords=False))
    with new_store() as store:
        store.load(path)
        store.refresh(PUBLISHED_DAY)
        for name in PLANTED_CAMPAIGNS:
            store.add_campaign(name, event_type="purchase", items=[name])
        store.add_campaign("unsold", event_type="purchase", items=["nothing"])
        store.train_output = Cli(store.url).run("train", "--format", "json")
        yield store


@pytest.fixture
def writable_store(new_store, trained_store):
    """A writable copy of `trained_store`."""
    with new_store(trained_store) as copy:
        yield copy


def fetch_buyers(store, item, first_day, last_day):
    return {user for (user,) in fetch_rows(store, BUYERS_QUERY, [item, first_day, last_day])}


def fetch_scores(store):
    return store.sql("SELECT * FROM tb.scores").pivot(index="user_id", columns="campaign", values="score")


def test_training_skips_campaign_with_too_few_conversions(trained_store):
    results = {row["campaign"]: row for row in json.loads(trained_store.train_output.stdout)}
    assert "unsold was not trained: it has 0 conversions" in trained_store.train_output.stderr
    assert all(results[name]["auc"] > 0.75 for name in PLANTED_CAMPAIGNS)
    assert all(results[name]["auc"] > results[name]["baseline_auc"] + 0.1 for name in BURST_CAMPAIGNS)
    assert "no model yet" in Cli(trained_store.url).run_failing("audience", "unsold", "--all")
    query = "SELECT figures -> 'validation_aucs' FROM tb.models WHERE name = %s"
    [(validation_aucs,)] = fetch_rows(trained_store, query, [CAMPAIGN])
    assert {"blend", "pooled", "logistic", "paper"} <= validation_aucs.keys()


@pytest.mark.parametrize("recipe", ["blend", "paper"])
def test_scores_are_calibrated_and_explained(writable_store, recipe):
    results = writable_store.train(PLANTED_CAMPAIGNS, recipe=recipe)
    assert {(result.recipe, result.version) for result in results} == {(recipe, 2)}
    scores = fetch_scores(writable_store)
    assert len(scores) == fetch_rows(writable_store, "SELECT count(*) FROM tb.user_stats")[0][0]
    np.testing.assert_allclose(scores[CAMPAIGN], writable_store.predict(CAMPAIGN)[CAMPAIGN], rtol=1e-9)

    week = (PUBLISHED_DAY, PUBLISHED_DAY + timedelta(days=6))
    converted = np.column_stack([scores.index.isin(fetch_buyers(writable_store, name, *week)) for name in scores])
    for mask in (scores.to_numpy() >= 0.05, scores.to_numpy() < 0.05):
        expected = scores.to_numpy()[mask].sum()
        assert abs(converted[mask].sum() - expected) < 3.5 * expected**0.5

    user = scores[CAMPAIGN].idxmax()
    effects = Cli(writable_store.url).run_json("explain", CAMPAIGN, user)
    assert sum(row["effect"] for row in effects) == pytest.approx(logit(scores[CAMPAIGN][user]), abs=1e-4)
    assert effects[0]["input"].startswith("view of")
    explanation = writable_store.explain(CAMPAIGN, user)
    assert repr(explanation).startswith(f"Explanation(campaign='{CAMPAIGN}', user_id='{user}', score=0.")
    assert explanation.to_frame().dtypes[["value", "effect"]].tolist() == ["float64", "float64"]


@pytest.mark.parametrize("recipe", RECIPES[2:])
def test_shuffled_labels_give_auc_of_one_half(trained_store, recipe):
    results = trained_store.train(PLANTED_CAMPAIGNS, recipe=recipe, shuffle_labels=True)
    assert compute_weighted_auc(results) == pytest.approx(0.5, abs=0.04)
    assert {result.version for result in results} == {None}


def test_custom_techniques_with_user_split(writable_store):
    cli = Cli(writable_store.url)
    [result] = cli.run_json("train", CAMPAIGN, "--techniques", "rel_long,recency", "--split", "users")
    assert result["auc"] > 0.8
    assert 0.25 < result["test_conversions"] / result["conversions"] < 0.43
    query = "SELECT parameters -> 'model' -> 'weights' FROM tb.models WHERE name = %s AND version = 2"
    [(weights,)] = fetch_rows(writable_store, query, [CAMPAIGN])
    assert set() < weights.keys() <= {"recency", "rel_long_pos", "rel_long_neg"}
    assert ", ".join(FEATURES_BY_TECHNIQUE) in cli.run_failing("train", "--techniques", "magic")


def test_retraining_preserves_other_scores(writable_store):
    before = fetch_scores(writable_store)
    writable_store.train(CAMPAIGN, recipe="recency-frequency")
    after = fetch_scores(writable_store)
    assert after.drop(columns=CAMPAIGN).equals(before.drop(columns=CAMPAIGN))
    assert after[CAMPAIGN].tolist() == pytest.approx(writable_store.predict(CAMPAIGN)[CAMPAIGN].tolist())
    assert not after[CAMPAIGN].equals(before[CAMPAIGN])


def test_refresh_rescores_and_feast_serves_scores(writable_store):
    day = writable_store.refresh()
    feast = apply_repo(writable_store)
    scores = writable_store.predict(CAMPAIGN)[CAMPAIGN]
    keys = [{"user_id": user, "campaign": CAMPAIGN} for user in [*scores.index[:5], "nobody"]]
    features = ["campaign_score:score", "campaign_score:as_of"]
    served = feast.get_online_features(features, keys).to_dict()
    assert served["score"] == [*map(pytest.approx, scores[:5]), None]
    assert served["as_of"][0] == day.isoformat()
    entities = pd.DataFrame(keys[:2]).assign(event_timestamp=pd.to_datetime([day, PUBLISHED_DAY], utc=True))
    assert feast.get_historical_features(entities, features).to_arrow()["score"].to_pylist() == [
        served["score"][0],
        None,
    ]

    writable_store.fetch_rows("CALL tb.refresh(%s)", [PUBLISHED_DAY])
    assert writable_store.audience(CAMPAIGN, top=1).as_of == PUBLISHED_DAY


def test_dask_run_equals_local_run(writable_store, monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    models_query = """
        SELECT name, settings, figures, parameters::jsonb - 'pooled' FROM tb.models
        WHERE kind = 'campaign' AND version = %s ORDER BY name
    """
    local_scores = fetch_scores(writable_store)
    monkeypatch.setattr(data_source, "MAX_USERS_PER_CHUNK", 600)
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, local_directory=tmp_path, **LOOPBACK_OPTIONS
        ) as cluster,
        distributed.Client(cluster) as client,
    ):

        def count_worker_tasks():
            return np.array(list(client.run(lambda dask_worker: dask_worker.state.executed_count).values()))

        Cli(writable_store.url).run("train", "--scheduler", cluster.scheduler_address)
        training_task_counts = count_worker_tasks()
        assert (training_task_counts > 0).tolist() == [True, True]
        assert fetch_rows(writable_store, models_query, [2]) == fetch_rows(writable_store, models_query, [1])
        assert fetch_rows(writable_store, "SELECT count(*) FROM tb.models WHERE kind = 'pooled'") == [(2,)]
        pd.testing.assert_frame_equal(fetch_scores(writable_store), local_scores, rtol=1e-9)

        with joblib.parallel_config(backend="dask"):
            # This user is in the last chunk, so the refresh fails after it has written the others' scores.
            with data_source.open_data_source(writable_store.database, PUBLISHED_DAY) as source:
                last_key = source.users.keys.max()
            writable_store.fetch_rows(
                f"ALTER TABLE tb_private.scores ADD CONSTRAINT injected_fault CHECK (user_key <> {last_key}) NOT VALID"
            )
            with pytest.raises(TbstoreError, match="injected_fault"):
                writable_store.refresh()
            assert fetch_rows(writable_store, "SELECT published_day FROM tb.settings") == [(PUBLISHED_DAY,)]
            pd.testing.assert_frame_equal(fetch_scores(writable_store), local_scores, rtol=1e-9)
            writable_store.fetch_rows("ALTER TABLE tb_private.scores DROP CONSTRAINT injected_fault")
            writable_store.refresh()
        assert (count_worker_tasks() > training_task_counts).all()
    pd.testing.assert_frame_equal(
        fetch_scores(writable_store),
        writable_store.predict(PLANTED_CAMPAIGNS),
        rtol=1e-9,
        check_like=True,
        check_names=False,
    )


def test_unusable_scheduler_is_reported(cli):
    distributed = pytest.importorskip("distributed")
    assert "no Dask scheduler" in cli.run_failing("score", "--scheduler", "nonsense://")
    with distributed.LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as cluster:
        assert "has no workers" in cli.run_failing("score", "--scheduler", cluster.scheduler_address)


def test_audience_size_options(writable_store):
    cli = Cli(writable_store.url)
    scores = fetch_scores(writable_store)[CAMPAIGN]
    ranked = [{"user_id": u, "score": s} for u, s in sorted(scores.items(), key=lambda row: (-row[1], row[0]))]
    assert cli.run_json("audience", CAMPAIGN, "--all") == ranked
    assert cli.run_json("audience", CAMPAIGN, "--share", 0.1) == ranked[: -(-len(ranked) // 10)]
    assert cli.run_json("audience", CAMPAIGN, "--threshold", 0.1) == [row for row in ranked if row["score"] >= 0.1]
    result = cli.run("audience", CAMPAIGN, "--top", 20)
    assert f"{scores.nlargest(20).sum():.1f} expected conversions" in result.stderr
    members_query = "SELECT user_id, as_of, model_version FROM tb.audience_members WHERE audience_id = 4 ORDER BY rank"
    assert fetch_rows(writable_store, members_query) == [(row["user_id"], PUBLISHED_DAY, 1) for row in ranked[:20]]
    assert "one of --top" in cli.run_failing("audience", CAMPAIGN)
    assert "at most 1" in cli.run_failing("audience", CAMPAIGN, "--share", 5)


def test_ranking_by_value_prefers_higher_spend(writable_store, tmp_path):
    user = fetch_scores(writable_store)[CAMPAIGN].nlargest(30).index[-1]
    writable_store.load(
        write_events(tmp_path / "big.csv", [Event(user, "purchase", CAMPAIGN, date(2024, 1, 5), 1e5)]), add=True
    )
    assert writable_store.audience(CAMPAIGN, top=1, by="value").rows.values[0][0] == user


def test_exclude_recent_covers_unpublished_days(writable_store):
    members = {row[0] for row in writable_store.audience(CAMPAIGN, exclude_recent=3).rows.values}
    recent = fetch_buyers(writable_store, CAMPAIGN, PUBLISHED_DAY - timedelta(days=3), date.max)
    assert recent & fetch_buyers(writable_store, CAMPAIGN, PUBLISHED_DAY, date.max)
    assert members == set(fetch_scores(writable_store).index) - recent


def test_where_uses_current_attributes_before_top(writable_store):
    cli = Cli(writable_store.url)
    users = [row[0] for row in writable_store.audience(CAMPAIGN, top=6).rows.values]
    countries = ["FR", "DE", "DE", "DE", "DE"]
    writable_store.load_users(
        pd.DataFrame({"user_id": users[1:], "valid_from": "2024-01-01", "country": countries, "consent": True})
    )
    writable_store.load_users(pd.DataFrame({"user_id": [users[2]], "consent": False}))

    def select_users(where):
        return [row["user_id"] for row in cli.run_json("audience", CAMPAIGN, "--top", 2, "--where", where)]

    assert select_users("country = 'DE' and consent") == users[3:5]
    assert select_users("country is null or country like 'D%'") == [users[0], users[2]]
    for where, message in [("contry = 'DE'", "no user attribute 'contry'"), ("(select true)", "not supported")]:
        assert message in cli.run_failing("audience", CAMPAIGN, "--all", "--where", where)


def test_users_query_filters_audience_and_adds_columns(writable_store, tmp_path):
    cli = Cli(writable_store.url)
    query = "SELECT '=' || md5(user_id) AS email, user_id FROM tb.users WHERE user_id LIKE '%7';"
    for name in ("out.csv", "out.parquet"):
        cli.run("audience", CAMPAIGN, "--top", 10, "--users", query, "--output", tmp_path / name)
    parquet_frame = pd.read_parquet(tmp_path / "out.parquet")
    assert list(parquet_frame) == ["user_id", "score", "email"]
    assert (
        parquet_frame["score"].tolist()
        == fetch_scores(writable_store)[CAMPAIGN].filter(regex="7$").nlargest(10).tolist()
    )
    with (tmp_path / "out.csv").open() as file:
        assert [row["email"] for row in csv.DictReader(file)] == ["'" + email for email in parquet_frame["email"]]
    assert "column named user_id" in cli.run_failing("audience", CAMPAIGN, "--all", "--users", "SELECT 1 AS id")
    assert "read-only" in cli.run_failing(
        "audience", CAMPAIGN, "--all", "--users", "DELETE FROM tb_private.users RETURNING *"
    )


def test_audience_frame_has_pandas_dtypes(writable_store):
    query = """
        SELECT user_id, 1.5::numeric(4, 2) AS spend, first_day, now() AS seen_at, NULL::integer AS age,
            ARRAY[1.5]::numeric(4, 2)[] AS prices
        FROM tb.users
    """
    audience = writable_store.audience(CAMPAIGN, top=3, users=query)
    assert audience.to_frame()["spend"].tolist() == [1.5] * 3
    assert repr(audience).startswith(
        f"Audience(audience_id=1, campaign='{CAMPAIGN}', as_of='2024-04-22', user_count=3,"
    )
    empty_audience = writable_store.audience(CAMPAIGN, threshold=1, users=query)
    for frame, limit in [(audience.to_frame(), 3), (empty_audience.to_frame(), 0)]:
        assert frame.pop("score").dtype == "float64"
        assert frame.pop("prices").dtype == object
        expected = writable_store.sql(f"SELECT {', '.join(frame)} FROM ({query}) AS users LIMIT {limit}")
        assert frame.dtypes.equals(expected.dtypes)


def test_invalid_options_are_named_in_errors(trained_store):
    with pytest.raises(TbstoreError, match=r"mutually exclusive; got top=100, share=0\.1"):
        trained_store.audience(CAMPAIGN, top=100, share=0.1)
    with pytest.raises(TbstoreError, match="got 'days'"):
        trained_store.study(CAMPAIGN, split="days")
    with pytest.raises(TbstoreError, match="top must be 0 or more; got -1"):
        trained_store.explain(CAMPAIGN, "user-1", top=-1)


def test_holdout_is_stable_and_lift_detects_effect(writable_store, tmp_path):
    def fetch_holdout(audience):
        query = "SELECT user_id FROM tb.audience_members WHERE audience_id = %s AND holdout"
        return {user for (user,) in fetch_rows(writable_store, query, [audience.audience_id])}

    full_audience = writable_store.audience(CAMPAIGN, holdout=0.3)
    top_audience = writable_store.audience(CAMPAIGN, top=400, holdout=0.3)
    targeted = [row[0] for row in top_audience.rows.values]
    assert full_audience.holdout_users / (len(full_audience) + full_audience.holdout_users) == pytest.approx(
        0.3, abs=0.04
    )
    assert fetch_holdout(top_audience) <= fetch_holdout(full_audience) and not fetch_holdout(full_audience) & set(
        targeted
    )

    converters = fetch_buyers(writable_store, CAMPAIGN, PUBLISHED_DAY, PUBLISHED_DAY + timedelta(days=6))
    [before] = Cli(writable_store.url).run_json("lift", top_audience.audience_id)
    assert (before["converted"], before["holdout_converted"]) == (
        len(converters & set(targeted)),
        len(converters & fetch_holdout(top_audience)),
    )
    purchases = [Event(user, "purchase", CAMPAIGN, PUBLISHED_DAY) for user in targeted[::2]]
    writable_store.load(write_events(tmp_path / "purchases.csv", purchases), add=True)
    after = writable_store.lift(top_audience.audience_id)
    assert after.converted == len(converters & set(targeted) | set(targeted[::2]))
    assert before["low"] < 0.1 < after.low < after.difference < after.high
    with pytest.raises(TbstoreError, match="needs complete days"):
        writable_store.lift(top_audience.audience_id, days=8)


def test_add_campaigns_in_bulk(writable_store, tmp_path):
    cli = Cli(writable_store.url)
    cli.run("campaign", "remove", "unsold", *PLANTED_CAMPAIGNS)
    assert fetch_rows(writable_store, "SELECT count(*) FROM tb.scores") == [(0,)]
    (tmp_path / "items.csv").write_text("item,category\nitem-1,A > B\nitem-2,A > C\nitem-3,D\n")
    (tmp_path / "campaigns.csv").write_text("Name,Item,Window\npair,item-1,3\npair,007,\nall,,\n")
    cli.run("items", "load", tmp_path / "items.csv")
    for arguments in (
        ["--file", tmp_path / "campaigns.csv"],
        ["--top-items", 1],
        ["--category", "A>C"],
        ["--level", 1],
    ):
        cli.run("campaign", "add-many", *arguments, "--event-type", "Purchase")
    assert {
        row["campaign"]: (row["items"], row["category"], row["window_days"]) for row in cli.run_json("campaign", "list")
    } == {
        "pair": (["007", "item-1"], None, 3),
        "all": ([], None, 7),
        CAMPAIGN: ([CAMPAIGN], None, 7),
        "item-2": (["item-2"], None, 7),
        "A": ([], "A", 7),
        "D": ([], "D", 7),
    }
    assert "--replace" in cli.run_failing("campaign", "add", "pair", "--event-type", "purchase", "--item", "a", "b")
    cli.run("campaign", "add", "seen", "--event-type", "purchase", "--exposure", "cart", "--window", 1)
    assert all(row["auc"] > 0.5 for row in cli.run_json("train", "A", "all", "seen", "--recipe", "logistic"))
    writable_store.add_campaign("shown", event_type="purchase", items=[CAMPAIGN], exposure_type="view", window_days=3)
    assert all(row["auc"] > 0.8 for row in cli.run_json("train", CAMPAIGN, "pair", "shown", "--recipe", "paper"))


def test_study_detects_effects_only_in_burst_campaigns(writable_store, tmp_path):
    findings = writable_store.study(PLANTED_CAMPAIGNS, experiments=["campaigns", "shares", "histories"])
    bursts = [f for f in findings if f.campaigns in BURST_CAMPAIGNS and f.verdict]
    assert [f.verdict for f in bursts if f.variant == "intensity"] == ["better"] * 4
    assert all(f.change > 0 for f in bursts)
    assert "better" not in {f.verdict for f in findings if f.campaigns in STEADY_CAMPAIGNS}
    assert sum(f.value for f in findings if f.experiment == "histories") == pytest.approx(1)
    assert sum(f.value for f in findings if (f.experiment, f.campaigns) == ("shares", "all")) == pytest.approx(2)

    shorter = writable_store.study(list(STEADY_CAMPAIGNS), experiments=["shorter"])
    assert {f.verdict for f in shorter if f.variant.endswith("history 7")} == {"worse"}
    page = writable_store.report(tmp_path / "report.html").read_text()
    assert "Campaign by campaign" in page and "What a shorter history costs" in page


def test_report_renders_offline_and_escapes_html(writable_store, tmp_path):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    name = "<script>document.title = 'run'</script> 100% \"it's\""
    (tmp_path / "items.csv").write_text(f"item,name\n{CAMPAIGN},<img src=x onerror=alert(1)>\n")
    writable_store.load_items(tmp_path / "items.csv")
    writable_store.add_campaign(name, event_type="purchase", items=[CAMPAIGN])
    writable_store.train(name, recipe="paper-frequency")
    Cli(writable_store.url).run("report", tmp_path / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 400, "height": 800})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert len(requests) == 1
        assert page.locator("script, img").count() == 0
        assert name in page.locator("h2").all_inner_texts()
        assert "view of <img src=x onerror=alert(1)> (burst-travel): frequency" in page.inner_text("main")
        assert page.locator("figure.line figcaption").all_inner_texts() == ["Gains", "Lift", "ROC", "Calibration"] * 5
        assert page.locator("polyline").first.bounding_box()["width"] > 100
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
