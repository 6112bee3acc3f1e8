"""A complete Feast repo: PostgreSQLSource views, feature services, pushes, the feature server and PgBouncer."""

import asyncio
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pandas as pd
import psycopg
import pytest
from feast import Entity, FeatureStore, FeatureView, Field, ValueType
from feast.data_source import PushMode
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import (
    PostgreSQLSource,
    SavedDatasetPostgreSQLStorage,
)
from feast.infra.offline_stores.file_source import SavedDatasetFileStorage
from feast.types import Int64
from feast_support import apply_repo, assert_views_match, make_offline_reader, make_online_reader
from programs import FEAST, create_role, find_free_port, kill_postgres, run_pgbouncer, run_program
from psycopg.conninfo import conninfo_to_dict
from reference import Event
from support import DAY, Cli, fetch_counts, fetch_rows, subtract_days, write_events

import tbstore
from tbstore.db.embedded.server import EmbeddedServer
from tbstore.errors import LoadError, TbstoreError
from tbstore.features.views.builtin import VIEWS

pytestmark = [pytest.mark.xdist_group("feast_repo"), pytest.mark.filterwarnings("ignore:.*experimental")]

EVENTS = [Event("17", "view", "a", subtract_days(age)) for age in (1, 3, 30)]
EVENTS += [Event("old", "view", "a", subtract_days(99))]
CREATE_PLANS_TABLE = """
CREATE TABLE plans (user_id text, tier text, spend numeric, scores real[], changed timestamptz);
INSERT INTO plans VALUES ('17', 'free', 0, '{}', '2024-01-01Z'), ('17', 'gold', 9.5, '{0.5}', '2024-02-20Z'),
    ('old', 'free', 1, NULL, '2011-01-01Z'), ('deleted', 'free', 1, NULL, '2024-01-01Z')
"""
USER_DEFINITIONS = """
from datetime import timedelta
from feast import FeatureService, FeatureView, Field, RequestSource
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import PostgreSQLSource
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Array, Float32, Float64, String
from features import user, user_stats

source = PostgreSQLSource(name="plans", table="plans", timestamp_field="changed", field_mapping={"tier": "plan"})
dtypes = {"plan": String, "spend": Float64, "scores": Array(Float32)}
schema = [Field(name=name, dtype=dtype) for name, dtype in dtypes.items()]
plans = FeatureView(name="plans", entities=[user], source=source, schema=schema, ttl=timedelta(0))
new_plans = FeatureView(name="new_plans", entities=[user], source=source, schema=schema, ttl=timedelta(days=30))
bid = RequestSource(name="bid", schema=[Field(name="price", dtype=Float64)])

@on_demand_feature_view(sources=[user_stats, bid], schema=[Field(name="revenue", dtype=Float64)])
def revenue(rows):
    return (rows["events"] * rows["price"]).to_frame("revenue").astype(float)

shop = FeatureService(name="shop", features=[user_stats[["events", "as_of"]], plans[["plan"]], revenue])
"""
ENTITY_TIMES = pd.to_datetime(["2024-02-01", "2024-03-01"], utc=True)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A store with password authentication, its repo applied with Feast's command line, and its server."""
    directory = tmp_path_factory.mktemp("shop")
    server = EmbeddedServer(directory / "store")
    try:
        conninfo = conninfo_to_dict(server.start(find_free_port()))
        password = Path(conninfo["passfile"]).read_text().strip().rpartition(":")[2]
        url = "postgresql://{user}:{0}@{host}:{port}/{dbname}".format(password, **conninfo)
        store = tbstore.connect(url)
        store.load(write_events(directory / "events.csv", EVENTS))
        store.fetch_rows(CREATE_PLANS_TABLE)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TBSTORE_DB", url)
            store.feast_init(directory / "repo")
            (directory / "repo" / "user_views.py").write_text(USER_DEFINITIONS)
            for command in (["apply"], ["materialize", "2024-02-28T00:00:00", "2099-01-01T00:00:00"]):
                subprocess.run([*FEAST, *command], cwd=directory / "repo", check=True)
            feast = FeatureStore(str(directory / "repo"))
            feast.list_feature_views()
            _ = feast.config.online_store, feast.config.offline_store
        yield store, feast, server
    finally:
        server.stop()


def read_plans(feast, *users, view="plans"):
    return feast.get_online_features([f"{view}:plan"], [{"user_id": user} for user in users]).to_dict()["plan"]


def test_service_combines_builtin_source_and_on_demand_views(shop):
    _, feast, _ = shop
    service = feast.get_feature_service("shop")
    rows = [{"user_id": "17", "price": 2.0}]
    online_values = feast.get_online_features(service, rows).to_dict()
    assert online_values == {
        "user_id": ["17"],
        "events": [3],
        "as_of": ["2024-03-01"],
        "plan": ["gold"],
        "revenue": [6.0],
    }
    assert asyncio.run(feast.get_online_features_async(service, rows)).to_dict() == online_values
    job = feast.get_historical_features(pd.DataFrame(rows * 2).assign(event_timestamp=ENTITY_TIMES), service)
    assert job.to_df()[["events", "plan", "revenue"]].to_numpy().tolist() == [[1, "free", 2.0], [3, "gold", 6.0]]


def test_source_views_follow_source_and_ttl(shop):
    store, feast, _ = shop
    assert read_plans(feast, "17", "old", "deleted") == ["gold", "free", "free"]
    assert read_plans(feast, "17", view="new_plans") == [None]
    entities = pd.DataFrame({"user_id": "17", "event_timestamp": ENTITY_TIMES})
    actual = feast.get_historical_features(entities, ["new_plans:spend", "new_plans:scores"]).to_arrow()
    assert (actual["spend"].to_pylist(), actual["scores"].to_pylist()) == ([None, 9.5], [None, [0.5]])

    store.fetch_rows(
        "DELETE FROM plans WHERE user_id = 'deleted'; INSERT INTO plans VALUES ('new', 'trial', 0, '{}', now())"
    )
    feast.materialize_incremental(datetime.now(UTC), ["plans"])  # After a run whose end was in the future.
    assert read_plans(feast, "deleted", "new") == [None, "trial"]
    store.erase("new")
    assert read_plans(feast, "new") == [None]
    feast.materialize_incremental(datetime.now(UTC), ["plans"])
    assert read_plans(feast, "new") == [None]


def test_missing_or_unknown_column_is_rejected(shop):
    _, feast, _ = shop
    with pytest.raises(KeyError, match="unknown column 'itme'"):
        feast.get_online_features(["user_stats:events"], [{"user_id": "17", "itme": "a"}])
    with pytest.raises(KeyError, match="Missing: user_id"):
        feast.get_online_features(["plans:plan"], [{"item": "a"}])


def test_date_range_generates_entity_rows(shop):
    _, feast, _ = shop
    dates = {"start_date": datetime(2024, 2, 27), "end_date": datetime(2030, 1, 1)}
    actual = feast.get_historical_features(features=["user_item:frequency", "plans:plan"], **dates).to_df()
    assert actual[["user_id", "item", "plan"]].drop_duplicates().to_numpy().tolist() == [["17", "a", "gold"]]
    assert actual["frequency"].tolist() == [1, 2, 2, 3]
    assert feast.get_historical_features(
        features=["plans:spend"], start_date=datetime(2024, 2, 1), end_date=datetime(2024, 3, 1)
    ).to_df()["spend"].tolist() == [9.5]
    lapsed = feast.get_historical_features(features=["user_stats:events"], end_date=datetime(2023, 12, 1)).to_df()
    assert (set(lapsed["user_id"]), len(lapsed)) == ({"old"}, 8)


def test_naive_date_range_follows_entity_df_rule_in_repeated_hour(store):
    store.init(timezone="Europe/Berlin")  # 02:30 on 2023-10-29 was 00:30 UTC, and again 01:30 UTC.
    store.fetch_rows(
        "CREATE TABLE visits AS SELECT * FROM (VALUES "
        "('a', 1, timestamptz '2023-10-29 01:00Z'), ('a', 2, '2023-10-29 02:00Z')) AS v (visitor, number, visited_at)"
    )
    visitor = Entity(name="visitor", value_type=ValueType.STRING)
    source = PostgreSQLSource(name="visits", table="visits", timestamp_field="visited_at")
    visits = FeatureView(name="visits", entities=[visitor], source=source, schema=[Field(name="number", dtype=Int64)])
    feast = apply_repo(store, visitor, visits)

    def read_numbers(**arguments):
        return feast.get_historical_features(features=["visits:number"], **arguments).to_df()["number"].tolist()

    repeated_time = datetime(2023, 10, 29, 2, 30)
    assert read_numbers(entity_df=pd.DataFrame({"visitor": ["a"], "event_timestamp": [repeated_time]})) == [1]
    assert read_numbers(end_date=repeated_time) == [1]
    assert read_numbers(start_date=repeated_time, end_date=datetime(9999, 1, 1)) == [2]


def test_retrieval_persists_and_converts_to_sql(shop, tmp_path):
    store, feast, _ = shop
    entities = pd.DataFrame({"user_id": ["17", "it's 100%"], "event_timestamp": ENTITY_TIMES[1], "label": [1, 0]})
    job = feast.get_historical_features(entities, ["user_interests:intensity", "plans:scores"])
    expected = job.to_arrow().select(["user_id", "intensity", "scores"]).to_pylist()
    assert store.sql(job.to_sql())[["user_id", "intensity", "scores"]].to_dict("records") == expected
    for storage in (
        SavedDatasetPostgreSQLStorage("public.saved"),
        SavedDatasetFileStorage(str(tmp_path / "s.parquet")),
    ):
        feast.create_saved_dataset(job, "training", storage)
        assert feast.get_saved_dataset("training").to_arrow().select(list(expected[0])).to_pylist() == expected
        with pytest.raises(TbstoreError, match="not overwritten"):
            feast.create_saved_dataset(job, "again", storage)
    store.erase("it's 100%")
    assert fetch_rows(store, "SELECT user_id FROM saved") == [("17",)]


def test_password_is_not_printed_or_written(shop):
    store, feast, _ = shop
    password = conninfo_to_dict(store.url)["password"]
    configuration = subprocess.run(
        [*FEAST, "configuration"],
        cwd=feast.repo_path,
        env=os.environ | {"TBSTORE_DB": store.url},
        capture_output=True,
        text=True,
        check=True,
    )
    cli = Cli(store.url)
    texts = [
        configuration.stdout + configuration.stderr,
        repr(feast),
        repr(feast.config.online_store),
        cli.run("db", "url").output,
        cli.run("status").output,
    ]
    texts += [Cli(store.url + "_absent").run_failing("status")]
    assert [password in text for text in texts] == [False] * 6
    assert [path for path in feast.repo_path.glob("*.*") if password in path.read_text()] == []


def test_feature_server_serves_pushes_and_survives_postgres_crash(shop):
    store, feast, server = shop
    port = find_free_port()
    environment = os.environ | {"TBSTORE_DB": store.url}
    command = [*FEAST, "serve", "--host", "127.0.0.1", "--port", port, "--max-requests", 0]
    with (
        run_program(*command, port=port, cwd=feast.repo_path, env=environment, stderr=subprocess.DEVNULL),
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=100, trust_env=False, headers={"Connection": "close"}
        ) as client,
    ):

        def post_request(**entities):
            return client.post("/get-online-features", json={"features": ["user_stats:events"], "entities": entities})

        assert post_request(user_id=["17", "old", "nobody"]).json()["results"][1]["values"] == [3, 0, None]
        assert post_request(user=["17"], usr=["17"]).status_code == 400
        event = {
            "user_id": ["web"],
            "event_type": ["View"],
            "item": ["a"],
            "value": [1],
            "event_timestamp": ["2024-02-29 10:00:00"],
        }
        client.post(
            "/push", json={"push_source_name": "events", "df": event, "to": "online_and_offline"}
        ).raise_for_status()
        store.refresh()

        kill_postgres(server.start())
        assert post_request(user_id=["17"]).status_code == 500
        server.start()
        assert post_request(user_id=["17", "web"]).json()["results"][1]["values"] == [3, 1]
    store.erase("web")


def test_read_only_role_works_through_pgbouncer(shop, tmp_path, monkeypatch):
    store, feast, server = shop
    role, _ = create_role(tbstore.connect(server.directory), "server")
    store.fetch_rows(f"GRANT SELECT ON plans TO {role}")
    connect_query = f"SET ROLE {role}; SET default_transaction_read_only = on"
    with run_pgbouncer(conninfo_to_dict(store.url), tmp_path, pool_size=2, connect_query=connect_query) as url:
        monkeypatch.setenv("TBSTORE_DB", url)
        pooled = FeatureStore(str(feast.repo_path))
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda _: read_plans(pooled, "17"), range(40))) == [["gold"]] * 40
        assert_views_match(make_online_reader(pooled), EVENTS, DAY)
        assert_views_match(make_offline_reader(pooled, DAY), EVENTS, DAY)
        entities = "SELECT '17' AS user_id, timestamptz '2024-03-01Z' AS event_timestamp"
        assert pooled.get_historical_features(entities, ["plans:plan"]).to_df()["plan"].tolist() == ["gold"]
        for name, view in VIEWS.items():
            row = dict.fromkeys(view.keys, "17")
            online_values = pooled.get_online_features([f"{name}:as_of"], [row]).to_dict()["as_of"]
            async_response = asyncio.run(pooled.get_online_features_async([f"{name}:as_of"], [row]))
            assert async_response.to_dict()["as_of"] == online_values
            job = pooled.get_historical_features(
                pd.DataFrame([row]).assign(event_timestamp=ENTITY_TIMES[1]), [f"{name}:as_of"]
            )
            assert job.to_arrow()["as_of"].to_pylist() == online_values
        with pytest.raises(TbstoreError, match=r"read-only|permission denied"):
            tbstore.connect().refresh()


def test_pushes_equal_loads_and_defer_open_day(store, new_store, tmp_path):
    feast = apply_repo(store)
    events = [*EVENTS, *EVENTS[:1], Event("17", "buy", "(none)", subtract_days(40), 2.5)]
    frame = pd.DataFrame(events, columns=["user_id", "event_type", "item", "event_timestamp", "value"])
    frame["event_timestamp"] = pd.to_datetime(frame["event_timestamp"], utc=True)
    loaded_events = [Event("17", "view", "a", subtract_days(2))]
    store.load(write_events(tmp_path / "first.csv", loaded_events))
    feast.push("events", frame[:2], to=PushMode.OFFLINE)
    feast.push("events", frame, to=PushMode.ONLINE_AND_OFFLINE)
    feast.push("events", frame[:1].assign(event_timestamp=datetime.now(UTC)))
    with pytest.raises(LoadError, match=r"Event 1 of the push .* in the future"):
        feast.push("events", frame.assign(event_timestamp=datetime.now(UTC) + timedelta(days=9)))
    assert (store.refresh(), store.status()["pushed_events"]) == (DAY, 1)
    assert_views_match(make_online_reader(feast), loaded_events + events, DAY)
    with new_store() as loaded:
        loaded.load(write_events(tmp_path / "all.csv", loaded_events + events))
        assert fetch_counts(store) == fetch_counts(loaded)


def test_online_reads_stay_consistent_during_refreshes(store, tmp_path):
    store.load(write_events(tmp_path / "e.csv", [Event(str(n), "view", "a", subtract_days(20)) for n in range(40)]))
    store.refresh(subtract_days(12))
    feast = apply_repo(store)
    finished = threading.Event()

    def read_until_finished(key_type):
        """Return the recencies read. Text keys use a prepared request, and integer keys Feast's generic conversion."""
        rows = [{"user_id": key_type(n), "event_type": "view", "item": "a"} for n in range(40)]
        recencies = set()
        while not finished.is_set():
            actual = feast.get_online_features(["user_item:recency", "user_stats:days_since_last"], rows).to_dict()
            [recency] = {*actual["recency"], *actual["days_since_last"]}
            recencies.add(recency)
        return recencies

    with ThreadPoolExecutor(2) as threads, psycopg.connect(store.url) as analyst_connection:
        analyst_connection.execute("SELECT * FROM tb.features, tb.user_stats, tb.item_stats LIMIT 1")
        readers = [threads.submit(read_until_finished, key_type) for key_type in (str, int)]
        try:
            for age in range(11, -1, -1):
                store.refresh(subtract_days(age))
        finally:
            finished.set()
        assert all(len(reader.result()) > 1 for reader in readers)


def test_verify_detects_corrupt_online_and_offline_values(cli, store, tmp_path):
    store.load(write_events(tmp_path / "events.csv", EVENTS))
    store.refresh()
    assert "features agree" in cli.run("verify").stdout
    store.fetch_rows("UPDATE tb_private.published_users SET frequency = '{9}' WHERE user_id = '17'")
    assert "frequency is 9 online, and 3 offline" in cli.run_failing("verify")
    store.fetch_rows("UPDATE tb_private.activity SET days = B'1'")
    store.refresh()
    assert "frequency is 1 offline, and 3 rebuilt" in cli.run_failing("verify")
