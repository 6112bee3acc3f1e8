"""Real-time views in Feast, FeatureMatrix, verify and export-user, with tbstore's online store and with Redis."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import redis
from declared_support import KEYS_BY_VIEW, define_view, load_categories
from fastapi.testclient import TestClient
from feast import FeatureStore, feature_server
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import SavedDatasetPostgreSQLStorage
from feast_support import run_apply, write_repo
from programs import find_free_port, run_redis_server
from support import fetch_rows
from test_docs import read_code_blocks, run_script

from tbstore import TbstoreError
from tbstore.errors import StaleDefinitionError
from tbstore.features.transformer import FeatureMatrix
from tbstore.serving import realtime_guard

CARTS = {"carts": {"function": "count", "windows": ["30m", "7d"]}}
DAILY = {"visits": {"function": "count", "windows": ["7d"]}}
KEYS = {"user_id": "new", "item": "a", "category": "Home", "store": "east"}
ON_DEMAND_VIEW = """
from feast import FeatureService, Field
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Int64
from features import by_user, daily, user

mixed = FeatureService(name="mixed", features=[daily[["visits_7d"]], by_user[["carts_7d"]]], precompute_online=True)


@on_demand_feature_view(
    entities=[user],
    sources=[by_user[["carts_7d"]]],
    schema=[Field(name="doubled", dtype=Int64)],
    write_to_online_store={is_stored},
)
def derived(rows):
    return (rows["carts_7d"] * 2).to_frame("doubled")
"""


def build_event(user_id="new", age=timedelta(0), item="a"):
    time = datetime.now(UTC) - age
    return pd.DataFrame(
        [{"user_id": user_id, "event_type": "cart", "item": item, "store": "east", "event_timestamp": time}]
    )


def load_history(store):
    store.load(build_event("old", timedelta(days=3)), time="event_timestamp", properties=["store"], keep_events=True)


def apply_repo(store, directory, online_store=None, *, is_stored=False):
    write_repo(store, directory, online_store)
    (directory / "definitions.py").write_text(ON_DEMAND_VIEW.format(is_stored=is_stored))
    return run_apply(directory)


def read_online(feast, features, row):
    """Return the values that the fast path, the generic one and the async form agree on."""
    features = feast.get_feature_service(features, allow_cache=True) if isinstance(features, str) else features
    columns = feast.get_online_features(features, [row]).to_dict()
    assert feast.get_online_features(features, [row], include_feature_view_version_metadata=True).to_dict() == columns

    async def read_async():
        # Redis's async client belongs to the first event loop that uses it.
        vars(feast.provider.online_store).pop("_client_async", None)
        return await feast.get_online_features_async(features, [row])

    assert asyncio.run(read_async()).to_dict() == columns
    return {name: values[0] for name, values in columns.items() if name not in row}


@contextmanager
def run_pushes(store, age):
    """Push events of the user "new" and the item "a" until the block ends."""
    is_done = threading.Event()

    def push_until_done():
        while not is_done.is_set():
            store.push(build_event(age=age))

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(push_until_done)
        try:
            yield
        finally:
            is_done.set()
        future.result()


@pytest.fixture(scope="module")
def template_store(new_store, tmp_path_factory):
    """A store with real-time views of every entity, an applied registry, and no published day."""
    with new_store() as store:
        store.init(timezone="Asia/Tokyo")
        load_history(store)
        load_categories(store, tmp_path_factory.mktemp("items"))
        views = [define_view(name, CARTS, keys, realtime=True) for name, keys in KEYS_BY_VIEW.items()]
        store.apply_definitions([*views, define_view("daily", DAILY)])
        apply_repo(store, tmp_path_factory.mktemp("repo"))
        gc.collect()  # Closes the registry's connections, which would block a copy of the database.
        yield store


@pytest.fixture
def store(new_store, template_store):
    with new_store(template_store) as store:
        yield store


@pytest.fixture
def feast(store, tmp_path):
    return FeatureStore(str(write_repo(store, tmp_path / "repo")))


def test_pushed_event_is_in_the_next_read_of_each_entity(store, feast):
    for count in (1, 2):
        feast.push("events", build_event())
        for name, keys in KEYS_BY_VIEW.items():
            assert read_online(feast, [f"{name}:carts_30m"], {key: KEYS[key] for key in keys}) == {"carts_30m": count}
        assert read_online(feast, ["derived:doubled"], {"user_id": "new"}) == {"doubled": 2 * count}
        assert read_online(feast, "mixed", {"user_id": "new"}) == {"visits_7d": None, "carts_7d": count}

    [(is_citus,)] = fetch_rows(store, "SELECT EXISTS (SELECT FROM pg_extension WHERE extname = 'citus')")
    started_at = datetime.now(UTC)
    rows = [KEYS, KEYS | {"user_id": "unknown"}]
    response = feast.get_online_features(
        ["by_user:as_of", "by_pair:as_of"],
        [{"user_id": row["user_id"], "item": "a"} for row in rows],
        full_feature_names=True,
    )
    columns = response.to_dict(include_event_timestamps=True)
    as_of = datetime.fromisoformat(columns["by_user__as_of"][0])
    assert started_at <= as_of <= datetime.now(UTC)
    assert columns["by_user__as_of__ts"] == [int(as_of.timestamp()), 0]
    assert is_citus or columns["by_pair__as_of"] == columns["by_user__as_of"]

    store.refresh()
    assert read_online(feast, "mixed", {"user_id": "old"}) == {"visits_7d": 1, "carts_7d": 1}
    assert store.export_user("new")["declared_views"]["by_pair"][0]["carts_30m"] == 2
    store.erase("new")
    store.opt_out("old")
    for user_id in ("new", "old"):
        feast.push("events", build_event(user_id))
        assert read_online(feast, ["by_user:carts_7d"], {"user_id": user_id}) == {"carts_7d": None}
    assert read_online(feast, ["by_item:carts_7d"], {"item": "a"}) == {"carts_7d": None}


def test_online_read_that_needs_missing_event_times_fails_with_a_hint(store, feast):
    store.drop_views(list(KEYS_BY_VIEW))
    # The last moments of two days, so the start of a window of 48 hours lies among the events of one of them.
    midnights = pd.date_range(end=pd.Timestamp.now("Asia/Tokyo").normalize(), periods=2)
    times = [midnight - timedelta(microseconds=count) for midnight in midnights for count in (1, 2)]
    store.load(pd.DataFrame({"user_id": "new", "event_type": "cart", "item": "a", "time": times}), source="untimed")
    features = CARTS | {"recent": {"function": "count", "windows": ["48h"]}}
    store.apply_definitions(define_view("by_user", features, realtime=True))
    with pytest.raises(TbstoreError, match="--keep-events"):
        feast.get_online_features(["by_user:carts_7d"], [{"user_id": "new"}])


def test_offline_rows_equal_the_recorded_online_reads(store, feast):
    refs = ["by_user:carts_30m", "by_user:carts_7d", "by_user:as_of"]
    store.push(build_event())
    reads = []
    for age in (timedelta(days=2), timedelta(minutes=5), timedelta(days=1), timedelta(0)):
        reads.append(feast.get_online_features(refs, [{"user_id": "new"}]).to_df())
        store.push(build_event(age=age))
    online = pd.concat(reads, ignore_index=True)
    assert online["carts_7d"].tolist() == [1, 2, 3, 4]
    times = pd.to_datetime(online["as_of"])
    entities = online[["user_id"]].assign(event_timestamp=times)
    local_entities = entities.assign(event_timestamp=times.dt.tz_convert("Asia/Tokyo").dt.tz_localize(None))

    for step in ("pending", "loaded"):
        job = feast.get_historical_features(entities, refs, filter_by_created_timestamp=True)
        assert job.to_df()[online.columns].equals(online)
        assert fetch_rows(store, f"SELECT carts_7d FROM ({job.to_sql()}) AS q") == [(1,), (2,), (3,), (4,)]
        job.persist(SavedDatasetPostgreSQLStorage(f"public.{step}"))
        assert fetch_rows(store, f"SELECT sum(carts_7d) FROM {step}") == [(10,)]
        current = feast.get_historical_features(local_entities, refs).to_df()
        assert (current["carts_7d"].tolist(), current["as_of"].tolist()) == ([4] * 4, online["as_of"].tolist())
        generated = feast.get_historical_features(None, refs).to_df()
        assert generated.query("user_id == 'new'")["carts_7d"].clip(upper=2).tolist() == [1, 2]  # Two midnights.
        store.refresh(pd.Timestamp.now("Asia/Tokyo").date())
    assert fetch_rows(store, "SELECT count(*) < 5 FROM tb.pending_events") == [(True,)]

    [(last_time,)] = fetch_rows(store, "SELECT max(event_time) FROM tb.recent_events")
    rows = [("new", last_time), ("new", last_time + timedelta(microseconds=1)), ("unknown", last_time)]
    matrix = FeatureMatrix(store.url, features=[], views=["by_user"]).fit_transform(rows)
    np.testing.assert_equal(matrix.toarray(), [[2, 4], [3, 5], [np.nan] * 2])


def test_reads_during_pushes_are_reproduced_and_verified(store, feast):
    refs = ["by_user:carts_7d", "by_user:as_of"]
    store.push(build_event())
    with run_pushes(store, timedelta(minutes=1)):
        assert store.verify().differences == []
        reads = [feast.get_online_features(refs, [{"user_id": "new"}]).to_df() for _ in range(20)]
        assert store.verify(repo=feast.repo_path).differences == []
    online = pd.concat(reads, ignore_index=True)
    entities = online[["user_id"]].assign(event_timestamp=pd.to_datetime(online["as_of"]))
    offline = feast.get_historical_features(entities, refs, filter_by_created_timestamp=True).to_df()
    # received_at precedes the commit, so the one push in progress can be in the offline row only.
    assert (offline["carts_7d"] - online["carts_7d"]).max() <= 1
    assert offline["carts_7d"].iloc[-1] >= online["carts_7d"].iloc[0]

    assert store.verify(repo=feast.repo_path).values > 0
    [(table,)] = fetch_rows(store, "SELECT rollup_name FROM tb.feature_views WHERE name = 'by_pair'")
    store.fetch_rows(f"DELETE FROM tb_rollups.{table}")
    assert store.verify().differences == ["by_pair ('old', 'a'): missing from offline"]


def test_change_between_batch_and_realtime_is_reported(store, tmp_path, monkeypatch):
    monkeypatch.setattr(realtime_guard, "CHECK_INTERVAL_SECONDS", 0)
    with pytest.raises(TbstoreError, match="stale values of the real-time view by_user"):
        apply_repo(store, tmp_path / "repo", is_stored=True)
    store.apply_definitions(define_view("by_user", {"carts": DAILY["visits"]}))
    store.refresh()
    row = {"user_id": "old"}
    with pytest.raises(StaleDefinitionError, match=r"by_user is no longer real-time.*feast apply"):
        FeatureStore(str(tmp_path / "repo")).get_online_features(["by_user:carts_7d"], [row])

    feast = apply_repo(store, tmp_path / "repo", is_stored=True)
    feast.materialize_incremental(datetime.now(UTC), ["derived"])
    assert read_online(feast, ["derived:doubled", "by_user:carts_7d"], row) == {"doubled": 2, "carts_7d": 1}
    store.apply_definitions(define_view("by_user", CARTS, realtime=True))
    with pytest.raises(StaleDefinitionError, match="by_user is now real-time"):
        feast.get_online_features(["by_user:carts_7d"], [row])
    with pytest.raises(StaleDefinitionError, match="by_user is now real-time"):
        feast.get_historical_features(build_event(), ["by_user:carts_7d"]).to_df()
    with pytest.raises(TbstoreError, match="write_to_online_store=False"):
        feast.get_online_features(["derived:doubled"], [row])


def test_redis_never_serves_a_realtime_view(store, tmp_path, monkeypatch):
    monkeypatch.setattr(realtime_guard, "CHECK_INTERVAL_SECONDS", 0)
    store.apply_definitions(define_view("by_user", {"carts": DAILY["visits"]}))
    port = find_free_port()
    settings = {"type": "redis", "connection_string": f"127.0.0.1:{port}"}
    row = {"user_id": "old"}
    with run_redis_server(port, tmp_path), redis.Redis("127.0.0.1", port) as client:
        feast = apply_repo(store, tmp_path / "repo", settings)
        feast.materialize_incremental(datetime.now(UTC), ["by_user", "daily"])
        assert read_online(feast, "mixed", row) == {"visits_7d": 1, "carts_7d": 1}
        store.apply_definitions(define_view("by_user", CARTS, realtime=True))
        for features in (["by_user:carts_7d"], ["derived:doubled"], feast.get_feature_service("mixed")):
            with pytest.raises(StaleDefinitionError, match="by_user is now real-time"):
                feast.get_online_features(features, [row])
            with pytest.raises(StaleDefinitionError, match="by_user is now real-time"):
                asyncio.run(feast.get_online_features_async(features, [row]))

        feast = run_apply(tmp_path / "repo")
        feast.push("events", build_event("old"))
        assert read_online(feast, "mixed", row) == {"visits_7d": 1, "carts_7d": 2}
        events = build_event("old").astype(str).to_dict("list")
        with TestClient(feature_server.get_app(feast)) as server:
            assert server.post("/push", json={"push_source_name": "events", "df": events}).json()["accepted"] == 1
        assert read_online(feast, ["derived:doubled"], row) == {"doubled": 6}
        assert read_online(feast, ["by_item:carts_7d"], {"item": "a"}) == {"carts_7d": 3}

        assert any(client.hexists(key, "_ts:by_user") for key in client.scan_iter())
        feast.materialize_incremental(datetime.now(UTC), ["by_user"])
        assert not any(client.hexists(key, "_ts:by_user") for key in client.scan_iter())
        client.flushall()
        assert read_online(feast, "mixed", row) == {"visits_7d": None, "carts_7d": 3}
        feast.materialize_incremental(datetime.now(UTC), ["by_user", "by_item"])
        assert client.keys() == []
        feast.materialize_incremental(datetime.now(UTC), ["daily"])
        assert feast.precompute_feature_service() == 0


def test_abandoned_cart_example(new_store, tmp_path, monkeypatch):
    page = "docs/real-time.md"
    with new_store() as store, chdir(tmp_path):
        Path("carts.toml").write_text(read_code_blocks(page, "toml")[0])
        run_script(store, read_code_blocks(page, "sh")[0].splitlines()[0])
        with TestClient(feature_server.get_app(run_apply(write_repo(store, tmp_path / "repo")))) as client:
            monkeypatch.setitem(sys.modules, "requests", client)
            exec(read_code_blocks(page, "python")[0], {})
