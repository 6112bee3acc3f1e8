"""Declared views and user attributes as columns of FeatureMatrix, and as inputs of the campaign models."""

import pickle

import numpy as np
import pandas as pd
import pytest
from declared_support import FEATURES, KEYS_BY_VIEW, LOAD_OPTIONS, define_view, generate_events, load_categories
from event_support import read_server_time
from support import DAY, Cli, fetch_rows, find_tables_containing, subtract_days

from tbstore.errors import DefinitionError, TbstoreError, TrainingError
from tbstore.features.transformer import FeatureMatrix
from tbstore.features.users import UserDays
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets import view_inputs
from tbstore.targeting.datasets.data_source import open_data_source
from tbstore.targeting.datasets.input_ids import ViewInput

USER_COUNT = 400
HABITS = {
    "app_views": {"event_type": "view", "function": "count", "where": "device = 'app'", "windows": ["30d"]},
    "late_buys": {"event_type": "buy", "function": "count", "where": "item = 'late'"},
    "trend": {"event_type": "view", "function": "count", "change": True},
    "last_order": {"function": "last", "column": "order_id"},
    "since_refund": {"event_type": "view", "function": "days_since_last", "where": "value < 0"},
    "top_item": {"event_type": "view", "function": "mode", "column": "item"},
}
CHANGED_HABITS = HABITS | {"app_views": HABITS["app_views"] | {"where": "device = 'web'"}}


@pytest.fixture(scope="module")
def declared_store(new_store, tmp_path_factory):
    """A view of each kind of key, and a second load after the time `known_at`."""
    with new_store() as store:
        load_categories(store, tmp_path_factory.mktemp("items"))
        store.load(generate_events(1), **LOAD_OPTIONS)
        attributes = {"tier": ["gold", None], "consent": [False, True], "joined": [subtract_days(50), None]}
        store.load_users(pd.DataFrame({"user_id": ["u1", "u2"], "valid_from": subtract_days(20), **attributes}))
        store.known_at = read_server_time(store)
        store.load(generate_events(2), **LOAD_OPTIONS, add=True)
        features = {name: FEATURES[name] for name in ("large", "lowest", "recency", "top_store", "top_items")}
        features["is_recent"] = {"expression": "recency < 3"}
        store.apply_definitions([define_view(name, features, keys) for name, keys in KEYS_BY_VIEW.items()])
        store.refresh(DAY)
        yield store


def fetch_sql_values(store, view_name, rows, known_at=None):
    """Return a dictionary of the view's columns for each of `rows`, which is empty where SQL has no row."""
    keys = list(KEYS_BY_VIEW[view_name])
    records = {}
    for day in set(rows["day"]):
        result = store.fetch_rows(f"SELECT * FROM tb_features.{view_name}_at(%s, %s::timestamptz)", [day, known_at])
        for row in result.values:
            record = dict(zip(result.columns, row, strict=True))
            records[day, *(record[key] for key in keys)] = record
    return [records.get(tuple(row), {}) for row in rows[["day", *keys]].values]


def encode_value(record, column, indicated_value):
    value = record.get(column)
    if indicated_value:
        return float(indicated_value in (value if isinstance(value, list) else [value]))
    return np.nan if value is None else float(value)


@pytest.mark.parametrize("uses_known_at", [False, True])
def test_matrix_equals_sql(declared_store, uses_known_at):
    known_at = declared_store.known_at if uses_known_at else None
    rows = pd.DataFrame(
        [(user, subtract_days(age)) for user in ("007", "7", "u1", "unknown") for age in (0, 29, 69)],
        columns=["user_id", "day"],
    ).assign(item=list("aBcd") * 3, category=["Home", "Toys"] * 6, store=["east", "Zed", None] * 4)
    transformer = FeatureMatrix(declared_store.url, features=[], views=list(KEYS_BY_VIEW), known_at=known_at)
    matrix = transformer.fit_transform(rows).toarray()
    records = {name: fetch_sql_values(declared_store, name, rows, known_at) for name in KEYS_BY_VIEW}
    names = list(transformer.get_feature_names_out())
    assert {"by_user:recency", "by_pair:is_recent", "by_user:top_items_30d=a"} <= set(names)
    for name, values in zip(names, matrix.T, strict=True):
        view_name, _, column = name.partition(":")
        column, _, indicated_value = column.partition("=")
        expected = [encode_value(record, column, indicated_value) for record in records[view_name]]
        np.testing.assert_array_equal(values, expected, name)


def test_matrix_combines_attributes_with_item_features(declared_store):
    rows = [("u1", DAY), ("u2", DAY), ("u1", subtract_days(20))]
    transformer = FeatureMatrix(declared_store.url, views=["user_attributes"]).fit(rows)
    matrix = pickle.loads(pickle.dumps(transformer)).transform(rows).toarray()
    names = [f"user_attributes:{name}" for name in ("consent", "joined", "tier=gold")]
    assert list(transformer.get_feature_names_out()[-3:]) == names
    np.testing.assert_array_equal(matrix[:, -3:], [[0, 50, 1], [1, np.nan, 0], [np.nan, np.nan, 0]])

    released = FeatureMatrix(declared_store.url).fit(rows)
    del released.views, released.views_, released.known_at
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(released)).transform(rows).toarray(), matrix[:, :-3])
    assert transformer.set_params(features=[], min_rows=2).fit_transform(rows).shape == (3, 2)
    with pytest.raises(TbstoreError, match="X needs the columns user_id, day and item"):
        FeatureMatrix(declared_store.url, views=["by_pair"]).fit(rows)
    with pytest.raises(TbstoreError, match="Did you mean 'by_user'"):
        FeatureMatrix(declared_store.url, views=["by_users"]).fit(rows)


def test_model_inputs_equal_sql_at_each_campaigns_key(declared_store, monkeypatch):
    monkeypatch.setattr(view_inputs, "MIN_USERS_PER_VALUE", 2)
    campaigns = [Campaign("item", "buy", ("a",)), Campaign("home", "buy", category="Home"), Campaign("any", "buy")]
    subjects = [("a", "Home > Light"), (None, "Home"), (None, None)]
    days = np.array([subtract_days(69), subtract_days(29), DAY], "datetime64[D]")
    with open_data_source(declared_store.database, DAY) as source, source.exported_snapshot.open_snapshot() as snapshot:
        rows = UserDays(np.arange(4).repeat(3), np.tile(days.astype(int), 4))
        population = view_inputs.Population(source.users, source.pairs, rows, campaigns, [np.arange(12)] * 3)
        names = [view.name for view in view_inputs.select_training_views(snapshot, None)]
        assert names == ["by_category", "by_item", "by_pair", "by_user", "user_attributes"]
        table = view_inputs.fit_view_inputs(snapshot, names[:-1], population, campaigns)
    frame = pd.DataFrame({"user_id": source.users.ids[rows.users], "day": days.tolist() * 4})
    for campaign_index, (item, category) in enumerate(subjects):
        request = frame.assign(item=item, category=category)
        records = {name: fetch_sql_values(declared_store, name, request) for name in names[:-1]}
        for input_id, values in table.build_columns(campaign_index, np.arange(12)).items():
            encoding, view_name, column, value = ViewInput.from_id(input_id)
            expected = np.array([encode_value(record, column, value) for record in records[view_name]])
            expected = np.isnan(expected) if encoding == "declared_is_null" else np.nan_to_num(expected)
            np.testing.assert_allclose(values, expected, 1e-6, err_msg=input_id)
    assert {ViewInput.from_id(input_id).view for input_id in table.list_input_ids()} == set(names[:-1])


def generate_planted_events():
    """Each user has one purchase, on an item that nothing in the earlier counts predicts.

    Users of the app buy "app", and gold users buy "gold". A buyer of "late" is flagged from the day of the purchase.
    """
    random = np.random.default_rng(0)
    users = pd.DataFrame({"user_id": [f"u{index}" for index in range(USER_COUNT)]})
    users["item"] = random.choice(["app", "gold", "late", "other"], USER_COUNT)
    users["day"] = [subtract_days(int(age)) for age in random.integers(1, 57, USER_COUNT)]
    users["device"] = np.where(users["item"] == "app", "app", "web")
    users["tier"] = np.where(users["item"] == "gold", "gold", "basic")
    pages = np.where(users.index < 25, "rare-page", "page")
    views = [users.assign(event_type="view", item=pages, day=subtract_days(age)) for age in range(1, 85, 12)]
    events = pd.concat([users.assign(event_type="buy"), *views], ignore_index=True)
    events["order_id"] = [f"order-{index}" for index in events.index]
    events["value"] = np.where((events["event_type"] == "view") & (random.random(len(events)) < 0.1), -1, 1)
    attributes = [
        users.assign(valid_from=subtract_days(90), flag=False),
        users.assign(valid_from=users["day"], flag=users["item"] == "late"),
    ]
    return events.drop(columns="tier"), pd.concat(attributes)[["user_id", "valid_from", "tier", "flag"]]


@pytest.fixture(scope="module")
def planted_store(new_store):
    events, attributes = generate_planted_events()
    with new_store() as store:
        store.load(events, properties=["device", "order_id"])
        store.load_users(attributes)
        store.apply_definitions(define_view("habits", HABITS))
        store.refresh()
        for name in ("app", "gold", "late"):
            store.add_campaign(name, event_type="buy", items=[name])
        store.results = {result.campaign: result for result in store.train(recipe="blend")}
        yield store


def test_models_find_planted_signals_without_leakage(planted_store):
    without_views = Cli(planted_store.url).run_json("train", "--views", "none", "--recipe", "blend", "--dry-run")
    gains = {row["campaign"]: planted_store.results[row["campaign"]].auc - row["auc"] for row in without_views}
    assert gains["app"] > 0.05 and gains["gold"] > 0.05

    # Nobody buys twice, so these are nonzero only in negative examples, unless a value leaks into an earlier day.
    query = "SELECT parameters #> '{model,own}' FROM tb.models WHERE name = 'late'"
    [(regression,)] = fetch_rows(planted_store, query)
    weights = dict(zip(regression["names"], regression["weights"], strict=True))
    assert weights["declared_value:user_attributes:flag"] < 0 and weights["declared_value:habits:late_buys"] < 0
    with pytest.raises(TrainingError, match="--views requires the recipe"):
        planted_store.train(recipe="paper", views=["habits"])


def test_explanation_and_report_name_declared_inputs(planted_store, tmp_path):
    query = "SELECT user_id, app_views_30d FROM tb_features.habits WHERE app_views_30d > 0 AND since_refund IS NULL"
    user_id, app_views = fetch_rows(planted_store, query)[0]
    explanation = planted_store.explain("app", user_id, top=500)
    values = {label: value for label, value, _ in explanation.rows.values}
    assert (values["habits:app_views_30d"], values["habits:since_refund"]) == (app_views, None)
    query = "SELECT score FROM tb.scores WHERE (user_id, campaign) = (%s, 'app')"
    assert fetch_rows(planted_store, query, [user_id]) == [(pytest.approx(explanation.score),)]
    Cli(planted_store.url).run("report", tmp_path / "report.html")
    assert "user_attributes:tier=" in (tmp_path / "report.html").read_text()


def test_models_keep_no_text_of_erased_users(new_store, planted_store):
    assert "models" not in find_tables_containing(planted_store, "order-")
    assert "models" in find_tables_containing(planted_store, "rare-page")
    with new_store(planted_store) as store:
        store.erase([f"u{index}" for index in range(25)])
        assert "models" not in find_tables_containing(store, "rare-page")
        assert len(store.predict("app")) == USER_COUNT - 25


def test_changed_view_stops_its_models_until_retrained(new_store, planted_store, file, caplog):
    with new_store(planted_store) as store:
        store.train(["gold", "late"], recipe="logistic", views="user_attributes")
        transformer = FeatureMatrix(store.url, features=[], views=["habits"]).fit([("u1", DAY)])
        with pytest.raises(DefinitionError, match="the model of app reads app_views_30d"):
            store.apply_definitions(define_view("habits", CHANGED_HABITS))
        store.apply_definitions(define_view("habits", CHANGED_HABITS), force=True)
        with pytest.raises(TbstoreError, match="after the fit: habits:app_views_30d\\."):
            transformer.transform([("u1", DAY)])
        with pytest.raises(TrainingError, match="habits:app_views_30d"):
            store.predict("app")
        assert store.apply_definitions(define_view("habits", HABITS), dry_run=True)[0].changed == ["app_views_30d"]
        [attribute] = fetch_rows(store, "SELECT min(column_name) FROM tb.feature_consumers WHERE name = 'gold'")[0]
        with pytest.raises(TbstoreError, match="the model of gold"):
            store.drop_user_attribute(attribute)

        store.refresh()
        assert "'app' cannot be scored" in caplog.text
        scored_campaigns = "SELECT DISTINCT campaign, model_version FROM tb.scores ORDER BY 1"
        assert fetch_rows(store, scored_campaigns) == [("gold", 2), ("late", 2)]
        with pytest.raises(TrainingError, match="has no scores"):
            store.audience("app", top=1)
        store.run(file('[train]\nrecipe = "logistic"\nviews = ["habits"]', "tbstore.toml"))
        assert fetch_rows(store, scored_campaigns) == [("app", 2), ("gold", 2), ("late", 2)]


def test_new_period_outdates_only_models_with_interest_change(new_store, planted_store):
    with new_store(planted_store) as store:
        store.train("gold", recipe="logistic", views="user_attributes")
        store.init(period_days=7)
        store.refresh()
        assert fetch_rows(store, "SELECT DISTINCT campaign FROM tb.scores") == [("gold",)]


def test_training_skips_windows_that_retention_has_pruned(new_store, planted_store):
    with new_store(planted_store) as store:
        store.init(history_days=14, period_days=7, keep_days=60)
        store.refresh()
        store.prune()
        [result] = store.train("app", recipe="logistic", dry_run=True)
        assert result.problem is None
