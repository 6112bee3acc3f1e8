"""Campaigns that train on real-time views, and scores on request in Python and Feast."""

import asyncio
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from declared_support import define_view
from fastapi.testclient import TestClient
from feast import Field, feature_server
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Float64
from feast_support import apply_repo
from programs import create_role
from support import fetch_rows

from tbstore.errors import TbstoreError
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.batches import FeatureBatch
from tbstore.targeting.datasets.cutoffs import read_training_period
from tbstore.targeting.datasets.data_source import open_data_source
from tbstore.targeting.datasets.dataset import read_dataset
from tbstore.targeting.datasets.moments import find_attributed_moments
from tbstore.targeting.models import live_scoring
from tbstore.targeting.models.registry import list_model_inputs

# A zone with a half-hour offset, in which today does not end during the tests.
ZONE = "Asia/Kolkata" if datetime.now(UTC).hour < 16 else "Pacific/Marquesas"
TODAY = pd.Timestamp.now(ZONE).normalize()
DAY_COUNT = 30
LIVE = {
    "carts": {"event_type": "cart", "function": "count", "windows": ["30m"]},
    "events": {"function": "count", "windows": ["3h"]},
    "idle": {"function": "seconds_since_last"},
    "last_item": {"function": "last", "column": "item"},
}
VIEW_NAMES = ["live", "live_pair", "user_attributes"]
SCORE_FEATURES = ["live_score:score", "live_score:model_version", "live_score:as_of"]


def generate_events(user_count=300):
    """A session has up to 6 views. Half of the carts are followed by a purchase of "a", 20 minutes later.

    Orders of "noise" are a Poisson process, which no earlier event predicts.
    """
    random = np.random.default_rng(0)
    rows = []
    for user in range(user_count):
        first_second = random.integers(20 * 86_400) * (user % 3 == 0)
        for start in random.integers(first_second, DAY_COUNT * 86_400 - 3600, 8):
            rows += [(user, "view", "abc"[view % 3], start + 60 * view) for view in range(random.integers(1, 7))]
            if random.random() < 0.3:
                rows.append((user, "cart", "a", start + 400))
                rows += [(user, "buy", "a", start + 1600)] * random.integers(2)
        rows += [
            (user, "order", "noise", second) for second in random.integers(DAY_COUNT * 86_400, size=random.poisson(6))
        ]
    events = pd.DataFrame(rows, columns=["user_id", "event_type", "item", "time"])
    times = TODAY - pd.Timedelta(days=DAY_COUNT) + pd.to_timedelta(events["time"], "s")
    return events.assign(user_id="u" + events["user_id"].astype(str), time=times)


EVENTS = generate_events()


def create_store(store, events, **load_options):
    store.init(timezone=ZONE)
    store.load(events, **load_options)
    store.apply_definitions([define_view("live", LIVE, realtime=True)])
    store.refresh(TODAY.date())
    store.add_campaign("buyers", event_type="buy", items=["a"], window_days=1)


@pytest.fixture(scope="module")
def trained_store(new_store):
    with new_store() as store:
        create_store(store, EVENTS, keep_events=True)
        store.apply_definitions(define_view("live_pair", LIVE, ("user_id", "item"), realtime=True))
        attributes = pd.DataFrame({"user_id": [f"u{index}" for index in range(0, 300, 2)], "joined": "2020-01-01"})
        store.load_users(attributes.assign(tier="gold", valid_from="2020-01-01"))
        store.refresh(TODAY.date())
        [store.result] = store.train(recipe="blend", views=VIEW_NAMES)
        yield store


def push_cart(store, user_id):
    time = datetime.now(UTC) - timedelta(seconds=1)
    store.push([{"user_id": user_id, "event_type": "cart", "item": "a", "event_timestamp": time}])


def read_moment_dataset(store, campaign, view_names=()):
    """Return the dataset, and the user id and time of each of its rows."""
    with store.database.open_connection() as connection:
        period = read_training_period(connection)
    with open_data_source(store.database, period.end) as source:
        dataset = read_dataset(source, [campaign], period, split_method="time", seed=0, uses_moments=True)
        if view_names:
            dataset.load_inputs(source, baseline_only=False)
            dataset.load_view_inputs(source, view_names)
    times = pd.to_datetime(dataset.times, utc=True)
    return dataset, pd.DataFrame({"user_id": source.users.ids[dataset.rows.users], "time": times})


def test_model_learns_from_the_last_minutes(trained_store):
    assert trained_store.result.auc > 0.7
    assert trained_store.result.baseline_auc < 0.6
    purchase_count = (EVENTS["event_type"] == "buy").sum()
    assert purchase_count / 5 < trained_store.result.conversions < purchase_count


def test_log_without_signal_has_chance_auc(new_store, trained_store):
    with new_store(trained_store) as store:
        store.add_campaign("noise", event_type="order", window_days=1)
        [result] = store.train("noise", recipe="logistic", views="live", dry_run=True)
    assert result.auc == pytest.approx(0.5, abs=0.05)


def test_labels_start_at_the_moment_and_splits_do_not_overlap(trained_store):
    dataset, moments = read_moment_dataset(trained_store, Campaign("buyers", "buy", ("a",), window_days=2))
    [examples] = dataset.examples
    pairs = moments.reset_index().merge(EVENTS[EVENTS["event_type"] == "buy"], on="user_id", suffixes=("", "_buy"))
    delays = pairs["time_buy"] - pairs["time"]
    is_label = delays.between(pd.Timedelta(0), pd.Timedelta(days=2), inclusive="left")
    assert set(examples.positives.rows) == set(pairs["index"][is_label])
    assert set(pairs["index"][delays.between(pd.Timedelta(hours=-1), pd.Timedelta(0))]) - set(examples.positives.rows)

    days = moments["time"].dt.tz_convert(ZONE).dt.tz_localize(None).to_numpy("datetime64[D]")
    np.testing.assert_array_equal(days.astype(int), dataset.rows.days)
    assert moments["time"].max() + pd.Timedelta(days=2) <= TODAY
    split = dataset.split
    for earlier, later in [(split.inner_train, split.validation), (split.train, split.test)]:
        assert moments["time"][earlier].max() + pd.Timedelta(days=2) <= moments["time"][later].min()


def test_exposures_are_the_moments_of_an_exposure_campaign(trained_store):
    assert find_attributed_moments(np.array([10, 20, 50]), np.array([5, 20, 25, 60]), 10).tolist() == [20]
    campaign = Campaign("carts", "buy", ("a",), window_days=1, exposure_type="cart")
    dataset, moments = read_moment_dataset(trained_store, campaign)
    [examples] = dataset.examples
    carts = EVENTS[EVENTS["event_type"] == "cart"]
    assert set(moments.iloc[examples.rows].itertuples(index=False)) <= set(
        zip(carts["user_id"], carts["time"], strict=True)
    )
    assert examples.labels.mean() == pytest.approx(0.5, abs=0.07)


def test_training_needs_recent_event_times_and_server_role_scores(spare_store):
    store = spare_store
    events = EVENTS[EVENTS["user_id"] < "u17"]
    create_store(store, events)
    [result] = store.train(recipe="logistic", views="live")
    assert result.version is None and "--keep-events" in result.problem
    assert store.train(recipe="logistic", dry_run=True)[0].problem is None

    recent_events = events[events["time"] >= TODAY - pd.Timedelta(days=20)]
    store.load(recent_events, keep_events=True, replace=True)
    store.refresh(TODAY.date())
    assert store.train(recipe="logistic", views="live")[0].version == 1
    push_cart(store, "new")
    _, server = create_role(store, "server")
    for at in (None, datetime.now(UTC)):
        assert list(server.score_users("buyers", ["u1", "new", "unknown"], at)) == ["u1", "new"]


def test_inputs_on_request_equal_training_inputs(trained_store):
    model = live_scoring.load_current_model(trained_store.url, "buyers")
    dataset, moments = read_moment_dataset(trained_store, model.model.campaign, VIEW_NAMES)
    is_new_user = dataset.inputs.days_since_last_event > DAY_COUNT
    rows = np.union1d(np.flatnonzero(is_new_user)[:10], np.arange(0, len(moments), 150))
    assert is_new_user[rows].sum() > 5
    user_ids, times = moments["user_id"][rows].tolist(), moments["time"][rows]
    with trained_store.database.open_snapshot() as snapshot:
        presence, *results = [live_scoring.read_past_inputs(snapshot, read, user_ids, times) for read in model.reads]
    batch, is_complete = model.inputs.build_batch(results)
    assert all(presence) and is_complete.all()
    training_batch = FeatureBatch(dataset.features, 0, rows)
    input_ids = list_model_inputs(model.model.model)
    assert {"declared_value:live_pair:carts_30m", "declared_value:user_attributes:joined"} <= set(input_ids)
    for input_id in input_ids:
        actual, expected = (source.build_input_matrix([input_id]) for source in (batch, training_batch))
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=input_id)


@pytest.mark.parametrize("recipe", ["blend", "paper", "recency-frequency"])
def test_score_at_midnight_equals_published_score(new_store, trained_store, recipe):
    with new_store(trained_store) as store:
        store.score_users("buyers", "u1")  # Caches version 1.
        if recipe != "blend":
            store.train(recipe=recipe)
        expected = dict(fetch_rows(store, "SELECT user_id, score FROM tb.scores WHERE user_id < 'u14'"))
        assert len(set(expected.values())) > 10
        assert store.score_users("buyers", [*expected, "unknown"], at=TODAY) == pytest.approx(expected, rel=1e-4)
        if recipe != "blend":
            assert store.score_users("buyers", expected) == pytest.approx(expected, rel=1e-4)
            push_cart(store, "new")
            assert 0 < store.score_users("buyers", "new")["new"] < 1


def test_push_changes_the_next_score_and_erasure_removes_it(new_store, trained_store):
    with new_store(trained_store) as store:
        before_push = datetime.now(UTC) - timedelta(seconds=2)
        earlier_scores = store.score_users("buyers", ["u1", "u2", "new", None])
        assert list(earlier_scores) == ["u1", "u2"]
        for user_id in ("u1", "new"):
            push_cart(store, user_id)
        scores = store.score_users("buyers", ["u1", "u2", "new"])
        assert min(scores["u1"], scores["new"]) > 3 * earlier_scores["u1"]
        assert scores["u2"] == pytest.approx(earlier_scores["u2"], rel=0.01)
        store.refresh(TODAY.date())
        assert list(store.score_users("buyers", ["u1", "new"])) == ["u1", "new"]
        assert store.score_users("buyers", ["u1", "new"], at=before_push).keys() == {"u1"}

        store.erase(["u1", "new"])
        push_cart(store, "new")
        for at in (None, datetime.now(UTC)):
            assert list(store.score_users("buyers", ["u1", "u2", "new"], at)) == ["u2"]


def test_requests_without_a_valid_model_fail(new_store, trained_store):
    with new_store(trained_store) as store:
        assert store.score_users("buyers", []) == {}
        with pytest.raises(TbstoreError, match="'other' has no published model"):
            store.score_users("other", "u1")
        with pytest.raises(TbstoreError, match=f"at must be on {TODAY.date()} or later"):
            store.score_users("buyers", "u1", at=TODAY - pd.Timedelta(seconds=1))
        store.apply_definitions(
            define_view("live", LIVE | {"idle": LIVE["idle"] | {"event_type": "view"}}, realtime=True), force=True
        )
        with pytest.raises(TbstoreError, match="changed or dropped"):
            store.score_users("buyers", "u1")


@pytest.mark.parametrize("online_store", [None, "sqlite"])
def test_feast_scores_on_request(new_store, trained_store, tmp_path, online_store):
    keys = [("new", "buyers"), ("u2", "buyers"), ("unknown", "buyers"), ("u2", "other")]
    entities = pd.DataFrame(keys, columns=["user_id", "campaign"])
    with new_store(trained_store) as store:
        settings = online_store and {"type": online_store, "path": str(tmp_path / "online.db")}
        feast = apply_repo(store, online_store=settings, directory=tmp_path / "repo")
        feast.materialize_incremental(datetime.now(UTC), ["live_score", "user_stats"])
        push_cart(store, "new")
        features = [*SCORE_FEATURES, "user_stats:events"]
        online = feast.get_online_features(features, entities.to_dict("records")).to_dict()
        assert online["model_version"] == [1, 1, None, None]
        assert online["score"][0] > 3 * online["score"][1] and online["events"][1] > 0

        if online_store:  # The remaining reads take the same path with either store.
            return

        async_response = asyncio.run(feast.get_online_features_async(SCORE_FEATURES, entities.to_dict("records")))
        assert async_response.to_dict()["model_version"] == online["model_version"]
        with TestClient(feature_server.get_app(feast)) as client:
            body = {"features": ["live_score:model_version"], "entities": entities.to_dict("list")}
            assert client.post("/get-online-features", json=body).json()["results"][-1]["values"] == [1, 1, None, None]

        def read_offline_scores(time, **options):
            job = feast.get_historical_features(entities.assign(event_timestamp=time), SCORE_FEATURES, **options)
            return job.to_arrow()["score"].to_pylist()

        time = pd.Timestamp(online["as_of"][0])
        assert read_offline_scores(time) == pytest.approx(online["score"])
        assert read_offline_scores(time, filter_by_created_timestamp=True) == pytest.approx(online["score"])
        assert read_offline_scores(TODAY - pd.Timedelta(seconds=1)) == [None] * 4
        assert read_offline_scores(TODAY, filter_by_created_timestamp=True) == [None] * 4

        @on_demand_feature_view(
            entities=[feast.get_entity("user"), feast.get_entity("campaign")],
            sources=[feast.get_feature_view("live_score")],
            schema=[Field(name="bid", dtype=Float64)],
            write_to_online_store=True,
        )
        def stored_bid(rows):
            return (rows["score"] * 2).to_frame("bid")

        feast.apply(stored_bid)
        with pytest.raises(TbstoreError, match="stale values of the real-time view live_score"):
            feast.get_online_features(["stored_bid:bid"], entities.to_dict("records"))
