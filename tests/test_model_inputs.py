"""The built-in model inputs: SQL and the Feast views must give the values that the models get."""

import numpy as np
import pandas as pd
import pytest
from declared_support import load_categories
from event_support import read_server_time
from support import DAY, Cli, fetch_rows, subtract_days

from tbstore.features.offline.bulk import read_view_rows
from tbstore.features.online.plan import ViewLookup
from tbstore.features.online.reader import OnlineSession
from tbstore.features.views.builtin import VIEWS
from tbstore.targeting.campaigns.repository import read_campaigns
from tbstore.targeting.datasets.cutoffs import read_training_period
from tbstore.targeting.datasets.data_source import open_data_source
from tbstore.targeting.datasets.dataset import read_dataset
from tbstore.targeting.datasets.input_ids import build_input_id
from tbstore.targeting.models.registry import load_models
from tbstore.targeting.models.scoring import Scorer, build_day_chunks
from tbstore.utils.days import from_day_number

CAMPAIGNS = {
    "any": {},
    "item": {"items": ["a"]},
    "items": {"items": ["B", "d"], "exposure_type": "add to cart"},
    "wall": {"category": "Home > Wall"},
}


def generate_events(seed, event_count):
    """Return events on both sides of each window's start, and a user whose only event is older than all windows."""
    random = np.random.default_rng(seed)
    ages = random.choice([*range(75), 400, 729, 730, 731], event_count)
    events = pd.DataFrame(
        {
            "user_id": [f"u{index}" for index in random.geometric(0.1, event_count)],
            "event_type": random.choice(["view", "buy", "add to cart"], event_count),
            "item": random.choice(["a", "B", "c", "d"], event_count),
            "day": [subtract_days(int(age)) for age in ages],
            "value": random.choice([0, 2.5, -4, 19.75], event_count),
        }
    )
    events.loc[0, ["user_id", "day"]] = ["lapsed", subtract_days(800)]
    return events


@pytest.fixture(scope="module")
def scored_store(new_store, tmp_path_factory):
    with new_store() as store:
        load_categories(store, tmp_path_factory.mktemp("items"))
        store.load(generate_events(0, 1500))
        store.refresh(DAY)
        for name, options in CAMPAIGNS.items():
            store.add_campaign(name, event_type="buy", window_days=6, **options)
        assert fetch_rows(store, "TABLE tb.campaign_inputs") == []
        assert not any(result.problem for result in store.train(recipe="logistic"))
        yield store


def fetch_sql_inputs(store, suffix=""):
    """Return the values by (campaign, user) and then by input id. `suffix` follows the name of each view."""
    inputs = {}
    for name in ("campaign_inputs", "campaign_event_inputs"):
        result = store.fetch_rows(f"SELECT * FROM tb.{name}{suffix}")
        for row in result.values:
            record = dict(zip(result.columns, row, strict=True))
            arguments = [record["event_type"]] if "event_type" in record else []
            fields = VIEWS[name].fields.keys() - {"as_of"}
            values = {build_input_id(field, *arguments): record[field] for field in fields}
            inputs.setdefault((record["campaign"], record["user_id"]), {}).update(values)
    return inputs


def assert_equal_inputs(sql_inputs, campaign, user_ids, columns):
    assert len(user_ids)
    assert columns.keys() == sql_inputs[campaign, user_ids[0]].keys()
    for input_id, expected in columns.items():
        actual = [sql_inputs[campaign, user_id][input_id] for user_id in user_ids]
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7, err_msg=f"{campaign}: {input_id}")


def check_published_inputs(store, day=DAY):
    sql_inputs = fetch_sql_inputs(store)
    with store.open_connection() as connection:
        models = load_models(connection, [campaign.name for campaign in read_campaigns(connection)])
    with open_data_source(store.database, day) as source:
        [chunk] = build_day_chunks(source, np.arange(len(source.users)), day)
        for model_index, batch in Scorer(source, models, day).iter_batches(chunk):
            input_ids = batch.features.inputs.list_input_ids()
            columns = dict(zip(input_ids, batch.build_input_matrix(input_ids).T, strict=True))
            assert_equal_inputs(sql_inputs, models[model_index].campaign.name, chunk.users.ids, columns)
    assert len(sql_inputs) == len(models) * len(source.users)


def test_published_inputs_equal_those_of_scoring(scored_store):
    check_published_inputs(scored_store)
    assert fetch_rows(scored_store, "SELECT max(abs(predictive_interest_recent)) > 0.01 FROM tb.campaign_inputs")[0][0]


def test_past_inputs_equal_those_of_training(scored_store):
    with scored_store.open_connection() as connection:
        campaigns = read_campaigns(connection)
        period = read_training_period(connection, campaigns)
    with open_data_source(scored_store.database, period.end) as source:
        dataset = read_dataset(source, campaigns, period, split_method="time", seed=0)
        dataset.load_inputs(source, baseline_only=False)
    # Item statistics are weekly, so the first of these is a cut-off that uses those of an earlier day.
    stale_cutoff = max(set(dataset.cutoffs) - {np.datetime64(row.day).astype(int) for row in dataset.statistics_rows})
    for cutoff in (stale_cutoff, dataset.cutoffs[-1]):
        sql_inputs = fetch_sql_inputs(scored_store, f"_at('{from_day_number(cutoff)}')")
        rows = np.flatnonzero(dataset.rows.days == cutoff)
        for campaign_index, campaign in enumerate(campaigns):
            columns = dataset.inputs.build_columns(campaign_index, rows)
            assert_equal_inputs(sql_inputs, campaign.name, source.users.ids[dataset.rows.users[rows]], columns)


@pytest.mark.parametrize("name", ["campaign_inputs", "campaign_event_inputs"])
def test_online_and_offline_views_equal_sql(scored_store, name):
    view = VIEWS[name]
    fields = [field for field in view.fields if field != "as_of"]
    keys = [["u1", "lapsed", "unknown"], ["item", "wall", "item"], ["view"] * 3][: len(view.keys)]
    query = f"SELECT {', '.join(fields)} FROM tb.{name} WHERE ({view.key_list}) = ({', '.join(['%s'] * len(keys))})"
    expected = [next(iter(fetch_rows(scored_store, query, key)), None) for key in zip(*keys, strict=True)]
    assert [row is None for row in expected] == [False, False, True]
    with scored_store.open_connection() as connection:
        [online_rows] = OnlineSession(connection).read_rows([ViewLookup(view, fields).build_request(keys)])
    with scored_store.database.open_snapshot() as snapshot:
        offline_rows = read_view_rows(snapshot, view, fields, keys, np.full(3, DAY, "datetime64[D]")).to_pylist()
    assert online_rows[2] is None and set(offline_rows[2].values()) == {None}
    for index in range(2):
        assert online_rows[index][: len(fields)] == pytest.approx(expected[index])
        assert tuple(offline_rows[index].values()) == pytest.approx(expected[index])


def test_explanation_names_the_feature_of_each_input(scored_store):
    rows = Cli(scored_store.url).run_json("explain", "item", "u1", "--top", 200)[:-2]
    sql_inputs = fetch_sql_inputs(scored_store)["item", "u1"]
    assert len(rows) > 50
    for row in rows:
        view_name, _, reference = row["feature"].partition(":")
        column, *event_types = reference.removesuffix("]").split("[")
        assert column in VIEWS[view_name].fields
        assert row["value"] == pytest.approx(sql_inputs[build_input_id(column, *event_types)], rel=1e-4, abs=1e-7)


def test_inputs_follow_loads_erasure_retention_and_campaigns(new_store, scored_store):
    with new_store(scored_store) as store:
        store.remove_campaigns(["any", "items", "wall"])
        known_at = read_server_time(store)
        expected = fetch_sql_inputs(store)
        store.load(generate_events(1, 100).assign(user_id=["u1", "new"] * 50), add=True)
        actual = fetch_sql_inputs(store, f"_at('{DAY}', '{known_at}')")
        assert actual.keys() == expected.keys()
        assert actual["item", "u1"] == pytest.approx(expected["item", "u1"])

        store.erase("u2")
        store.init(keep_days=60)
        store.prune()
        store.refresh(subtract_days(-1))
        check_published_inputs(store, subtract_days(-1))
        store.add_campaign("item", event_type="view", replace=True)
        assert fetch_rows(store, f"SELECT * FROM tb.campaign_inputs_at('{DAY}')") == []
