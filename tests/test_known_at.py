"""Reads with known_at reproduce the results of that time, despite later loads, corrections and unloads."""

from datetime import UTC, datetime, time

import pandas as pd
import pytest
from event_support import generate_events, read_server_time, write_event_log
from feast_support import apply_repo
from support import DAY, fetch_rows, subtract_days

from tbstore.features.transformer import FeatureMatrix
from tbstore.features.views.builtin import VIEWS

FUNCTION_CALLS = [
    f"features_at('{DAY}'{{}})",
    f"features_at('{subtract_days(9)}', history_days => 70, only_user => 'u1'{{}})",
    f"category_features_at('{DAY}'{{}})",
    f"counts_between('{subtract_days(20)}', '{DAY}'{{}})",
    f"keyword_stats_at('{DAY}'{{}})",
    f"keyword_user_stats_at('{DAY}'{{}})",
    f"user_keywords_at('{DAY}'{{}})",
    f"keyword_lift_at('{DAY}'{{}})",
]
USERS = [f"u{number}" for number in range(14)]
KEYS = {"event_type": "view", "item": "i1", "category": "Even", "keyword": "i1"}
FEAST_VIEWS = [name for name, view in VIEWS.items() if view.follows_refresh and "campaign" not in view.keys]
MATRIX_ROWS = pd.DataFrame(
    [(user, day) for user in USERS for day in (subtract_days(15), DAY)], columns=["user_id", "day"]
)


def read_function(store, call, known_at=None):
    rows = fetch_rows(store, "SELECT * FROM tb." + call.format(f", known_at => '{known_at}'" if known_at else ""))
    return sorted((tuple(round(v, 9) if isinstance(v, float) else v for v in row) for row in rows), key=str)


def read_view(feast, name, **options):
    entities = pd.DataFrame({"user_id": USERS, **KEYS, "event_timestamp": datetime.combine(DAY, time(12), UTC)})
    features = [f"{name}:{field}" for field in VIEWS[name].fields]
    return feast.get_historical_features(entities, features, full_feature_names=True, **options).to_arrow().to_pylist()


def read_matrix(store, **options):
    transformer = FeatureMatrix(store.url, **options)
    return transformer.fit_transform(MATRIX_ROWS).toarray().tolist(), transformer.get_feature_names_out().tolist()


@pytest.fixture(scope="module")
def history(new_store, tmp_path_factory):
    """The store, its Feast repo, a known_at time, and the results at that time. Later loads have changed them."""
    directory = tmp_path_factory.mktemp("history")
    events = generate_events(subtract_days(40), 12, day_count=40, user_count=12, item_count=4)
    with new_store() as store:
        store.load(write_event_log(directory / "history.csv", events))
        erroneous_load = store.load(
            write_event_log(directory / "odd.csv", [events[0]._replace(user_id="u12")]), source="odd"
        )
        (directory / "items.csv").write_text("item,category\ni0,Even\ni1,Odd\ni2,Even\n")
        store.load_items(directory / "items.csv")
        store.refresh()
        store.train_keywords("view", "buy", conversion_event="buy")
        store.add_campaign("buyers", event_type="buy", window_days=3)
        store.train(recipe="paper")
        feast = apply_repo(store)
        # Feast uses an entity row's time as known_at, so backdate the loads to before that time.
        for relation, column in [("changes", "committed_at"), ("segment_origins", "known_from")]:
            store.fetch_rows(f"UPDATE tb_private.{relation} SET {column} = %s", [datetime.combine(DAY, time(3), UTC)])
        known_at = read_server_time(store)
        expected = {call: read_function(store, call) for call in FUNCTION_CALLS}
        expected |= {name: read_view(feast, name) for name in FEAST_VIEWS}
        expected["matrix"] = read_matrix(store)

        store.unload(erroneous_load.load_id)
        corrected = [event._replace(value=7.0) for event in events if event.user_id != "u2"]
        store.load(write_event_log(directory / "history.csv", corrected), replace=True, force=True)
        backfill = generate_events(subtract_days(60), 3, day_count=60, seed=1, user_count=14, item_count=5)
        store.load(write_event_log(directory / "backfill.csv", backfill), source="backfill")
        store.refresh()
        yield store, feast, known_at, expected


@pytest.mark.parametrize("call", FUNCTION_CALLS)
def test_sql_function_respects_known_at(history, call):
    store, _, known_at, expected = history
    assert read_function(store, call, known_at) == expected[call] != read_function(store, call)
    assert read_function(store, call, read_server_time(store)) == read_function(store, call)
    assert read_function(store, call, subtract_days(1)) == []


@pytest.mark.parametrize("name", FEAST_VIEWS)
def test_feast_uses_entity_time_as_known_at(history, name):
    _, feast, _, expected = history
    assert read_view(feast, name, filter_by_created_timestamp=True) == expected[name] != read_view(feast, name)


def test_feature_matrix_respects_known_at(history):
    store, _, known_at, expected = history
    assert read_matrix(store, known_at=known_at) == expected["matrix"] != read_matrix(store)


def test_model_known_at_reproduces_training_counts(store, tmp_path):
    store.load(write_event_log(tmp_path / "1.csv", generate_events(subtract_days(40), 12, day_count=40)))
    store.refresh()
    store.add_campaign("buyers", event_type="buy", window_days=3)
    store.train(recipe="pooled")
    store.train_keywords("view", "buy")
    expected = read_function(store, FUNCTION_CALLS[0])
    store.load(write_event_log(tmp_path / "2.csv", generate_events(subtract_days(9), 12, seed=1)), add=True)
    known_at_times = [known_at for (known_at,) in fetch_rows(store, "SELECT known_at FROM tb.models")]
    assert [read_function(store, FUNCTION_CALLS[0], known_at) for known_at in known_at_times] == [expected] * 3
    assert read_function(store, FUNCTION_CALLS[0]) != expected


def test_feast_caps_day_at_publication_of_entity_time(store, tmp_path):
    store.load(write_event_log(tmp_path / "1.csv", generate_events(subtract_days(5), 20)))
    store.refresh()
    entities = pd.DataFrame({"user_id": USERS, "event_timestamp": read_server_time(store)})
    feast = apply_repo(store)
    features = ["user_stats:days_since_last", "user_stats:as_of"]
    expected = feast.get_historical_features(entities, features).to_arrow()
    store.load(write_event_log(tmp_path / "2.csv", generate_events(subtract_days(4), 20, day_count=2)))
    store.refresh()
    assert feast.get_historical_features(entities, features, filter_by_created_timestamp=True).to_arrow() == expected
    assert feast.get_historical_features(entities, features).to_arrow() != expected
