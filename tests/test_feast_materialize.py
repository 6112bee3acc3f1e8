"""What `feast materialize` leaves online: own views, stored on-demand views, pinned days and lapsed users."""

import asyncio
from datetime import UTC, datetime

import pandas as pd
import pytest
from feast import Entity, FeatureService, FeatureView, Field, RequestSource, ValueType
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import PostgreSQLSource
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Float64, Int64, String
from feast_support import USER_STATS_FIELDS, apply_repo, build_feature_refs
from reference import Event
from support import DAY, fetch_rows, subtract_days, write_events

from tbstore.errors import TbstoreError

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")

EVENTS = [Event("17", "view", "a", subtract_days(age), 2.0) for age in (1, 3, 30)]
EVENTS += [Event("17", "view", "b", subtract_days(56)), Event("old", "view", "a", subtract_days(99))]
CREATE_PLANS_TABLE = """
CREATE TABLE plans (user_id text, seats integer, changed timestamptz);
INSERT INTO plans VALUES ('17', 1, '2024-01-01Z'), ('17', 5, '2024-02-20Z'), ('new', 2, '2024-02-21Z')
"""
PAST_RANGE = datetime(2023, 1, 1, tzinfo=UTC), datetime(2024, 1, 15, tzinfo=UTC)
USER = Entity(name="user", join_keys=["user_id"], value_type=ValueType.STRING)


@pytest.fixture
def feast(store, tmp_path):
    store.load(write_events(tmp_path / "events.csv", EVENTS))
    store.fetch_rows(CREATE_PLANS_TABLE)
    source = PostgreSQLSource(name="plans", table="plans", timestamp_field="changed")
    schema = [Field(name="user_id", dtype=String), Field(name="seats", dtype=Int64)]
    return apply_repo(store, FeatureView(name="plans", entities=[USER], source=source, schema=schema))


def read_online(feast, feature_ref, *users, **columns):
    """Return one feature, and assert that the async read agrees."""
    request = [feature_ref], [{"user_id": user, **columns} for user in users]
    values = feast.get_online_features(*request).to_dict()
    assert asyncio.run(feast.get_online_features_async(*request)).to_dict() == values
    return values[feature_ref.partition(":")[2]]


def define_stored_view(sources, field, dtype=Int64, **options):
    schema = [Field(name=field, dtype=dtype)]
    return on_demand_feature_view(
        entities=[USER], sources=sources, schema=schema, write_to_online_store=True, **options
    )


def test_past_range_keeps_newer_rows_and_applies_source_changes(feast, store):
    feast.materialize(*PAST_RANGE, ["plans"])
    assert read_online(feast, "plans:seats", "17", "new") == [1, None]
    feast.materialize_incremental(datetime.now(UTC), ["plans"])
    feast.materialize(*PAST_RANGE, ["plans"])
    assert read_online(feast, "plans:seats", "17", "new") == [5, 2]

    store.fetch_rows("UPDATE plans SET seats = 3 WHERE user_id = 'new'; DELETE FROM plans WHERE seats = 5")
    feast.materialize(*PAST_RANGE, ["plans"])
    assert read_online(feast, "plans:seats", "17", "new") == [1, 3]
    store.fetch_rows("DELETE FROM plans WHERE user_id = 'new'")
    feast.materialize(*PAST_RANGE, ["plans"])
    assert read_online(feast, "plans:seats", "17", "new") == [1, None]


def test_past_range_keeps_newer_written_rows(feast):
    feast.write_to_online_store(
        "plans", pd.DataFrame({"user_id": ["17", "web"], "seats": 9, "changed": pd.Timestamp(DAY)})
    )
    feast.materialize(*PAST_RANGE, ["plans"])
    assert read_online(feast, "plans:seats", "17", "web") == [9, 9]
    feast.materialize_incremental(datetime.now(UTC), ["plans"])
    assert read_online(feast, "plans:seats", "17", "web") == [5, None]


def test_pin_lasts_until_refresh_without_as_of(feast, store, tmp_path):
    def load_and_materialize(day):
        store.load(write_events(tmp_path / f"{day}.csv", [Event("17", "view", "a", day)]))
        feast.materialize_incremental(datetime.now(UTC), ["user_stats"])
        [published_and_pinned_day] = fetch_rows(store, "SELECT published_day, pinned_day FROM tb.settings")
        return *published_and_pinned_day, *read_online(feast, "user_stats:events", "17")

    pinned_day = subtract_days(2)
    store.refresh(pinned_day)
    assert load_and_materialize(DAY) == (pinned_day, pinned_day, 3)
    assert load_and_materialize(subtract_days(10)) == (pinned_day, pinned_day, 4)  # A late event.
    store.refresh()
    assert load_and_materialize(subtract_days(-1)) == (subtract_days(-2), None, 6)


def test_stored_on_demand_views_follow_their_sources(feast, store, tmp_path):
    user_stats, user_interests, plans = map(feast.get_feature_view, ["user_stats", "user_interests", "plans"])

    @define_stored_view([user_stats, plans], "load", Float64, name="usage")
    def compute_usage(rows):
        return (rows["events"] / rows["seats"]).to_frame("load").astype(float)

    @define_stored_view([user_interests], "item_count", mode="python", name="breadth", singleton=True)
    def count_items(row):
        return {"item_count": len(row["item"] or [])}

    service = FeatureService(name="shop", features=[compute_usage, count_items, user_stats[["events"]]])
    feast.apply([compute_usage, count_items, service])
    feast.materialize(*PAST_RANGE, ["usage", "breadth"])  # Nothing is published yet.
    assert read_online(feast, "usage:load", "17", "old", "new", "nobody") == [0.8, None, None, None]
    assert read_online(feast, "breadth:item_count", "17", "old") == [2, None]
    entities = pd.DataFrame({"user_id": "17", "event_timestamp": pd.to_datetime(["2024-02-01", DAY], utc=True)})
    offline = feast.get_historical_features(entities, service).to_df()
    assert offline[["load", "item_count"]].to_numpy().tolist() == [[2, 2], [0.8, 2]]

    store.load(write_events(tmp_path / "later.csv", [Event("new", "view", "a", subtract_days(-60))]))
    store.complete(subtract_days(-60))
    feast.materialize_incremental(datetime.now(UTC))
    online = feast.get_online_features(service, {"user_id": ["17", "new"]}).to_dict()
    assert online == {"user_id": ["17", "new"], "load": [0.0, 0.5], "item_count": [None, 1], "events": [0, 1]}
    store.erase("new")
    feast.materialize_incremental(datetime.now(UTC), ["usage"])
    assert fetch_rows(store, "SELECT FROM tb_private.feast_rows WHERE position('new' IN entity_key) > 0") == []


def test_on_demand_view_with_request_input_keeps_written_rows(feast):
    bid = RequestSource(name="bid", schema=[Field(name="price", dtype=Float64)])

    @define_stored_view([feast.get_feature_view("user_stats")[["events"]], bid], "revenue", Float64, name="forecast")
    def compute_forecast(rows):
        return (rows["events"] * rows["price"]).to_frame("revenue").astype(float)

    feast.apply([compute_forecast])
    rows = pd.DataFrame({"user_id": ["17"], "events": [4], "price": [2.5]})
    feast.write_to_online_store("forecast", rows)
    asyncio.run(feast.write_to_online_store_async("forecast", rows.assign(user_id="new", price=1.0)))
    feast.materialize(*PAST_RANGE, ["forecast"])
    assert read_online(feast, "forecast:revenue", "17", "new", "old") == [10.0, 4.0, None]
    assert read_online(feast, "forecast:revenue", "17", price=9.0) == [10.0]


def test_removed_on_demand_view_loses_its_rows(feast, store):
    def define_view(name):
        @define_stored_view([feast.get_feature_view("plans")], "doubled", name=name)
        def double_seats(rows):
            return (rows["seats"] * 2).to_frame("doubled")

        return double_seats

    def list_stored_names():
        return [name for (name,) in fetch_rows(store, "SELECT DISTINCT feature_view FROM tb_private.feast_rows")]

    views = [define_view("removed"), define_view("kept")]
    feast.apply(views)
    feast.materialize(*PAST_RANGE, ["removed", "kept"])
    feast.apply([], objects_to_delete=views[:1], partial=False)
    assert list_stored_names() == ["kept"]
    feast.teardown()
    assert list_stored_names() == []


def test_on_demand_view_with_ambiguous_key_is_rejected(feast):
    @define_stored_view([feast.get_feature_view("user_item")[["frequency"]]], "doubled")
    def double_frequency(rows):
        return (rows["frequency"] * 2).to_frame("doubled")

    feast.apply([double_frequency])
    with pytest.raises(TbstoreError, match="several rows for one value of user_id"):
        feast.materialize(*PAST_RANGE, ["double_frequency"])


@pytest.mark.parametrize("is_pruned", [False, True])
def test_lapsed_user_stats_equal_sql_view(feast, store, tmp_path, is_pruned):
    store.load(write_events(tmp_path / "older.csv", [Event("old", "buy", "a", subtract_days(150), 9.0)]))
    store.load(write_events(tmp_path / "idle.csv", [Event("idle", "buy", "a", subtract_days(57), 9.0)]))
    store.refresh()
    if is_pruned:
        store.init(keep_days=56)
        assert store.prune() > subtract_days(99)
    users = ["old", "nobody", "17", "idle"]
    columns = ", ".join(USER_STATS_FIELDS[1:])
    rows = fetch_rows(store, f"SELECT user_id, first_day::text, {columns}, as_of::text FROM tb.user_stats")
    rows_by_user = {row[0]: row for row in rows}
    assert rows_by_user["old"][2:8] == (150, 99, 0, 0, 0.0, 0)
    expected = [rows_by_user.get(user, (user, *[None] * 8)) for user in users]

    def convert_to_rows(values):
        return list(zip(*(values[name] for name in ["user_id", *USER_STATS_FIELDS, "as_of"]), strict=True))

    features = build_feature_refs("user_stats")
    assert convert_to_rows(feast.get_online_features(features, {"user_id": users}).to_dict()) == expected
    assert [read_online(feast, "user_stats:days_since_last", user) for user in users] == [[99], [None], [1], [57]]
    entities = pd.DataFrame({"user_id": users, "event_timestamp": fetch_rows(store, "SELECT now()")[0][0]})
    store.load(write_events(tmp_path / "late.csv", [Event("idle", "buy", "b", subtract_days(5))]))
    job = feast.get_historical_features(entities, features, filter_by_created_timestamp=True)
    assert convert_to_rows(job.to_arrow().to_pydict()) == expected
    assert feast.get_historical_features(entities, features).to_arrow()["days_since_last"].to_pylist() == [
        99,
        None,
        1,
        5,
    ]
    store.refresh()
    assert store.verify().differences == []


def test_date_range_omits_lapsed_users(feast, store):
    store.refresh()
    rows = feast.get_historical_features(features=["user_stats:events"], start_date=datetime(2024, 2, 29)).to_df()
    assert rows["user_id"].tolist() == ["17", "17"]
