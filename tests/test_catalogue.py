"""Item names, categories and their features, and the scikit-learn transformer."""

import pickle
from datetime import UTC, datetime, time

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from feast_support import apply_repo
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import create_role
from reference import NINE, Event
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from support import DAY, assert_close, build_history_strategy, draw_parameters, fetch_rows, subtract_days, write_events

from tbstore.errors import TbstoreError
from tbstore.features.transformer import FeatureMatrix

CATEGORIES = {"a": ["Home", "Home > Lamps"], "B": ["Home", "Home > Rugs"]}


def map_items_to_categories(events):
    return [event._replace(item=category) for event in events for category in CATEGORIES[event.item]]


@settings(max_examples=10)
@given(data=st.data())
def test_category_features_match_reference(store, tmp_path, file, data):
    for (load_id,) in fetch_rows(store, "SELECT load_id FROM tb.loads"):
        store.unload(load_id)
    parameters = data.draw(draw_parameters())
    events = data.draw(build_history_strategy(parameters["period"], parameters["history"]))
    store.load(write_events(tmp_path / "events.csv", events))
    store.load_items(file("sku,Category 1,Category 2\na,Home,Lamps\nB,Home,Rugs\n", "items.csv"))
    rows = fetch_rows(store, "SELECT * FROM tb.category_features_at(%s, %s, %s, %s)", [DAY, *parameters.values()])
    actual = {row[:3]: dict(zip(NINE, row[3:], strict=True)) for row in rows}
    assert_close(actual, reference.compute_features(map_items_to_categories(events), DAY, **parameters))


def test_category_counts_shared_day_once_in_sql_and_feast(store, tmp_path, file):
    events = [Event("ann", "view", item, subtract_days(age)) for item, age in [("a", 1), ("B", 1), ("B", 40)]]
    store.load(write_events(tmp_path / "events.csv", events))
    store.load_items(file("item,name,category\na,Lamp,Home > Lamps\nB,Rug,Home > Rugs\n", "items.csv"))
    store.refresh()
    expected = reference.compute_features(map_items_to_categories(events), DAY)["ann", "view", "Home"]
    assert fetch_rows(store, "SELECT frequency FROM tb.category_features WHERE category = 'Home'") == [(2,)]
    assert fetch_rows(store, "SELECT name FROM tb.named_features WHERE item = 'a'") == [("Lamp",)]

    feast = apply_repo(store)
    key = {"user_id": "ann", "event_type": "view", "category": "Home"}
    entities = pd.DataFrame([key]).assign(event_timestamp=datetime.combine(DAY, time(9), UTC))
    for view, get_scalar in [("user_category", lambda value: value), ("user_categories", lambda values: values[0])]:
        features = [f"{view}:{feature}" for feature in NINE]
        online = feast.get_online_features(features, [key]).to_dict()
        offline = feast.get_historical_features(entities, features).to_arrow().to_pydict()
        for response in (online, offline):
            assert {feature: get_scalar(response[feature][0]) for feature in NINE} == pytest.approx(expected)


def test_category_tree_tolerates_cycle_and_resolves_item_references(cli, store, file):
    result = cli.run("items", "load", file("id,parent,name\n3,2,Lamps\n2,1,Home\n1,2,All\n9,8,Lost\n", "items.csv"))
    assert "own ancestor" in result.stderr and "unknown parent '8'" in result.stderr
    assert fetch_rows(store, "SELECT category FROM tb.items WHERE item = '3'") == [("Home > Lamps",)]
    store.load_items(file("sku,category_id\n007,3.0\n", "items.csv"))
    store.load_items(file("sku,title\n007,\n007,Desk lamp\n007,Desk lamp\n007,Lmap\n", "items.csv"))
    assert fetch_rows(store, "SELECT * FROM tb.items") == [("007", "Desk lamp", "Home > Lamps")]
    assert "Its columns are: x, y" in cli.run_failing("items", "load", file("x,y\n1,2\n", "items.csv"))


@pytest.mark.parametrize(
    ("name", "node", "category"),
    [
        ("Ad Product Taxonomy 2.0", "1000", "Ad Safety Risk"),
        ("Content Taxonomy 3.1", "151", "Attractions > Amusement and Theme Parks"),
        ("Audience Taxonomy 1.1", "3", "Demographic > Age Range > 18-20"),
    ],
)
def test_iab_taxonomies_load(store, data_set, name, node, category):
    assert store.load_items(data_set("iab_taxonomy") / f"{name}.tsv").items > 500
    assert fetch_rows(store, "SELECT category FROM tb.items WHERE item = %s", [node]) == [(category,)]


@pytest.mark.parametrize("history", [56, 57, 112, 730])
def test_feature_matrix_matches_reference(store, tmp_path, file, history):
    rng = np.random.default_rng(0)
    events = [
        Event(str(rng.integers(5)), "view", rng.choice(["a", "B"]), subtract_days(int(age)))
        for age in rng.integers(0, 170, 400)
    ]
    store.load(write_events(tmp_path / "events.csv", events))
    store.load_items(file("item,category\na,Home > Lamps\nB,Home > Rugs\n", "items.csv"))
    rows = [
        (3, DAY),
        ("nobody", DAY),
        ("1", subtract_days(20)),
        (3, DAY),
        ("2", subtract_days(160)),
        ("0", subtract_days(200)),
    ]
    transformer = pickle.loads(pickle.dumps(FeatureMatrix(store.url, decay=1.3, history_days=history).fit(rows)))
    store.load(write_events(tmp_path / "new.csv", [Event("3", "view", "A new item", subtract_days(1))]), add=True)
    matrix = pd.DataFrame(transformer.transform(rows).toarray(), columns=transformer.get_feature_names_out())
    all_events = events + [event._replace(item=f"category={event.item}") for event in map_items_to_categories(events)]
    for row_index, (user, day) in enumerate(rows):
        reference_features = reference.compute_features(all_events, day, decay=1.3, history=history)
        expected = {
            f"view:{item}:{feature}": value
            for (user_id, _, item), values in reference_features.items()
            for feature, value in values.items()
            if user_id == str(user) and value
        }
        assert matrix.loc[row_index][lambda row: row != 0].to_dict() == pytest.approx(expected)
    assert matrix.loc[0].any() and matrix.loc[2].any()
    with pytest.raises(TbstoreError, match="features must be"):
        FeatureMatrix(store.url, features=["magic"]).fit(rows)


def load_long_history(store, tmp_path, file):
    """Load 900 days of events: 12 users with increasing event counts, and 20 with one exclusive item each."""
    rng = np.random.default_rng(1)
    events = [
        Event(f"u{user}", rng.choice(["view", "buy"]), rng.choice(["a", "B", "é"]), subtract_days(int(age)))
        for user in range(12)
        for age in rng.integers(0, 900, user**2 + 1)
    ]
    events += [Event(f"u{user}", "view", f"exclusive{user}", subtract_days(user)) for user in range(12, 32)]
    events += [Event("u13", "view", item, subtract_days(13)) for item in ("é", "a", "B")]  # Equal intensities.
    store.load(write_events(tmp_path / "events.csv", events))
    store.load_items(file("item,category\na,Home > Lamps\nB,Home > Rugs\n", "items.csv"))


def test_offline_arrays_are_bit_identical_to_online(store, tmp_path, file, monkeypatch):
    monkeypatch.setattr("tbstore.features.offline.requests.BATCH_SIZE", 16)  # The last query has one user.
    load_long_history(store, tmp_path, file)
    store.init(decay=1.01, period_days=100, history_days=730)
    store.refresh(DAY)
    feast = apply_repo(store)
    rows = [{"user_id": f"u{user}"} for user in [*range(32, 11, -1), *range(12), 3]]
    entities = pd.DataFrame(rows).assign(event_timestamp=datetime.combine(DAY, time(9), UTC))
    for view, subject in [("user_interests", "item"), ("user_categories", "category")]:
        features = [f"{view}:{field}" for field in ["event_type", subject, *NINE, "as_of"]]
        offline = feast.get_historical_features(entities, features).to_arrow().drop_columns("event_timestamp")
        assert offline.to_pydict() == feast.get_online_features(features, rows).to_dict()
        assert 0 < offline["intensity"].null_count < 25


def test_feature_matrix_matches_sql_with_small_batches_and_analyst_role(spare_store, tmp_path, file, monkeypatch):
    monkeypatch.setattr("tbstore.features.windows.USER_BATCH_SIZE", 3)
    monkeypatch.setattr("tbstore.features.windows.ENTRY_BATCH_SIZE", 10)
    load_long_history(spare_store, tmp_path, file)
    _, analyst = create_role(spare_store, "analyst")
    for users, history, period in [(range(30), 730, 100), ([11, 2, 7], 9, 2), ([10], 200, 57)]:
        rows = pd.DataFrame([(f"u{n}", subtract_days(age)) for age in (-30, 0, 1, 300, 950) for n in users])
        features = FeatureMatrix(analyst.url, decay=1.01, period_days=period, history_days=history)
        matrix = pd.DataFrame(features.fit_transform(rows).toarray(), columns=features.get_feature_names_out())
        actual = matrix.set_index(pd.MultiIndex.from_frame(rows)).stack()
        expected = {}
        for day in set(rows[1]):
            call = f"features_at('{day}', 1.01, {period}, {history})"
            query = f"SELECT user_id, event_type || ':' || {{}}, {', '.join(NINE)} FROM tb.{{}}{call}"
            union = query.format("item", "") + " UNION ALL " + query.format("'category=' || category", "category_")
            for user, prefix, *values in fetch_rows(analyst, union):
                if user in set(rows[0]):
                    named_values = zip(NINE, values, strict=True)
                    expected |= {(user, day, f"{prefix}:{name}"): value for name, value in named_values if value}
        assert expected and actual[actual != 0].to_dict() == pytest.approx(expected, rel=1e-13, abs=0)

    assert features.transform([("no\0body", DAY)]).nnz == features.transform([("u3", subtract_days(950))]).nnz == 0
    with pytest.raises(TbstoreError, match="period_days must be"):
        FeatureMatrix(analyst.url, period_days=0).fit(rows)
    spare_store.refresh()
    spare_store.init(keep_days=56)
    spare_store.prune()
    with pytest.raises(TbstoreError, match="have been pruned"):
        features.transform(rows)


def test_feature_matrix_in_cross_validated_pipeline(store, tmp_path):
    # The two classes differ in recency, and not in frequency.
    events = [Event(f"u{n}", "view", "a", subtract_days(1 + n % 5 + 40 * (n % 2))) for n in range(60)]
    store.load(write_events(tmp_path / "events.csv", events))
    rows = pd.DataFrame({"day": "2024-03-01", "user_id": [f"u{n}" for n in range(60)]})
    labels = np.arange(60) % 2
    for features, expected in [(["recency"], 1), (["frequency"], 0.5)]:
        pipeline = make_pipeline(FeatureMatrix(store.url, features=features), MaxAbsScaler(), LogisticRegression())
        assert cross_val_score(pipeline, rows, labels, cv=3, scoring="roc_auc").mean() == expected


def test_feature_matrix_accepts_polars_and_arrow(store, tmp_path):
    store.load(write_events(tmp_path / "events.csv", [Event(str(n), "view", "a", subtract_days(n)) for n in (1, 5)]))
    transformer = FeatureMatrix(store.url, features=["recency"])
    named = {"day": [DAY, subtract_days(2), DAY], "label": [0, None, 1], "user_id": [1, 5, 9]}
    positional = {"customer": ["1", "5", "9"], "date": [str(day) for day in named["day"]]}
    for build_table in (pd.DataFrame, pl.DataFrame, pa.table):
        for columns in (named, positional):
            assert transformer.fit_transform(build_table(columns)).toarray().tolist() == [[1], [3], [0]]
        with pytest.raises(TbstoreError, match="1 of 3 have a null"):
            transformer.transform(build_table(named | {"user_id": [1, None, 9]}))
        with pytest.raises(TbstoreError, match=r"got \['day'\]"):
            transformer.transform(build_table({"day": [DAY]}))


def test_feature_matrix_unpickles_from_released_import_paths():
    assert pickle.loads(b"ctbstore.features.transformer\nFeatureMatrix\n.") is FeatureMatrix
    assert pickle.loads(b"ctbstore.features.formulas\nParameters\n.")(1.1, 28, 56).history_days == 56
