"""Feast's public API and command line, on tbstore's plug-ins."""

import asyncio
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest
from feast import FeatureService, FeatureStore
from feast.errors import VersionedOnlineReadNotSupported
from feast.infra.online_stores.online_store import OnlineStore
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast_support import apply_repo, build_feature_refs
from reference import Event
from support import DAY, Cli, fetch_rows, subtract_days, write_events

import tbstore
from tbstore.features.online.reader import MAX_ASYNC_CONNECTIONS

ENTITY_ROW = {"user_id": "17", "event_type": "view", "item": "a"}
EVENTS = [Event("17", "view", "a", subtract_days(age)) for age in (1, 3, 30)]
EVENTS += [Event("old", "view", "a", subtract_days(99))]


@pytest.fixture
def feast(store, tmp_path):
    store.init(timezone="Asia/Tokyo")
    store.load(write_events(tmp_path / "events.csv", EVENTS))
    store.refresh()
    return apply_repo(store)


def run_feast(directory, *arguments):
    command = [Path(sys.executable).with_name("feast"), *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, env=os.environ)
    assert result.returncode == 0, result.stderr


def test_feast_cli_runs_on_initialized_embedded_store(tmp_path):
    store = tbstore.connect(tmp_path / "a $HOME store")
    repo = tmp_path / "repo"
    try:
        store.load(write_events(tmp_path / "events.csv", EVENTS))
        Cli(store.location).run("feast", "init", repo)
        store.stop()
        run_feast(repo, "materialize-incremental", "2099-01-01T00:00:00")
        assert store.status()["published_day"] == DAY
        assert FeatureStore(repo).get_online_features(["user_item:frequency"], [ENTITY_ROW]).to_dict()["frequency"] == [
            3
        ]
        assert fetch_rows(store, "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename = 'feature_views'") == [
            ("tb_feast",)
        ]
        run_feast(repo, "teardown")
        assert fetch_rows(store, "SELECT count(*) FROM tb.user_stats") == [(2,)]

        (repo / "features.py").write_text("# edited")
        assert "not overwritten" in Cli(store.location).run_failing("feast", "init", repo)
        assert (repo / "features.py").read_text() == "# edited"
    finally:
        store.stop()


def test_materialize_runs_refresh(feast, store, tmp_path):
    def read_features():
        return feast.get_online_features(["user_item:frequency", "user_item:as_of"], [ENTITY_ROW]).to_dict()

    store.load(write_events(tmp_path / "more.csv", [Event("17", "view", "a", DAY)]))
    assert read_features() == {key: [value] for key, value in ENTITY_ROW.items()} | {
        "frequency": [3],
        "as_of": ["2024-03-01"],
    }
    feast.materialize(datetime(2020, 1, 1, tzinfo=UTC), datetime.now(UTC))
    assert (read_features()["frequency"], read_features()["as_of"]) == ([4], ["2024-03-02"])


def test_prepared_request_equals_generic_response(feast):
    features = [
        *build_feature_refs("user_item"),
        *build_feature_refs("user_interests"),
        *build_feature_refs("user_stats"),
    ]
    rows = [ENTITY_ROW, ENTITY_ROW | {"user_id": "old"}, ENTITY_ROW | {"item": "b"}, ENTITY_ROW]
    prepared = feast.get_online_features(features, rows, full_feature_names=True)
    online_store = feast.provider.online_store
    generic = OnlineStore.get_online_features(
        online_store, feast.config, features, rows, feast.registry, feast.project, True
    )
    assert type(prepared) is not type(generic)
    assert prepared.to_dict() == generic.to_dict()
    assert prepared.to_arrow() == generic.to_arrow()  # Before the protobuf is built.
    assert prepared.to_dict(include_event_timestamps=True) == generic.to_dict(include_event_timestamps=True)
    assert prepared.proto == generic.proto
    assert prepared.to_arrow() == generic.to_arrow()

    async def read_beyond_connection_limit():
        calls = (feast.get_online_features_async(features, rows, True) for _ in range(MAX_ASYNC_CONNECTIONS + 2))
        return await asyncio.gather(*calls)

    assert all(response.proto == generic.proto for response in asyncio.run(read_beyond_connection_limit()))


def test_online_read_decodes_entity_keys(feast):
    keys = [EntityKey(join_keys=["user_id"], entity_values=[Value(string_val=user)]) for user in ("nobody", "17")]
    arguments = feast.config, feast.get_feature_view("user_stats"), keys, ["events"]
    expected = [(None, None), (datetime(2024, 3, 1, tzinfo=UTC), {"events": Value(int64_val=3)})]
    assert feast.provider.online_store.online_read(*arguments) == expected
    assert asyncio.run(feast.provider.online_store.online_read_async(*arguments)) == expected


def test_feature_refs_accept_view_version_offline_only(feast):
    entities = pd.DataFrame({"user_id": ["17"], "event_timestamp": [pd.Timestamp("2024-03-05")]})
    feast.registry.enable_online_versioning = True
    for feature_ref in ("user_stats@latest:events", "user_stats@V0:events"):
        assert feast.get_historical_features(entities, [feature_ref]).to_df()["events"].tolist() == [3]
    with pytest.raises(VersionedOnlineReadNotSupported):
        feast.get_online_features(["user_stats@v0:events"], [{"user_id": "17"}])


@pytest.mark.parametrize("key", [{"user_id": 17}, {"user_id": " 17.0"}, {"event_type": "VIEW"}])
def test_request_keys_are_normalized(feast, key):
    assert feast.get_online_features(["user_item:frequency"], [ENTITY_ROW | key]).to_dict()["frequency"] == [3]
    entities = pd.DataFrame([ENTITY_ROW | key | {"event_timestamp": pd.Timestamp("2024-03-05")}])
    assert feast.get_historical_features(entities, ["user_item:frequency"]).to_df()["frequency"].tolist() == [3]


@pytest.mark.parametrize("user", ["17", 17])
def test_partial_composite_key_is_rejected(feast, user):
    with pytest.raises(KeyError, match="Missing: item"):
        feast.get_online_features(["user_item:frequency"], [{"user_id": user, "event_type": "view"}])


def test_feature_service_renames_join_key(feast):
    view = feast.get_feature_view("user_stats")
    service = FeatureService(name="s", features=[view.with_name("buyer").with_join_key_map({"user_id": "buyer_id"})])
    feast.apply([service])
    assert feast.get_online_features(service, [{"buyer_id": "17"}], True).to_dict()["buyer__events"] == [3]
    entities = pd.DataFrame({"buyer_id": ["17"], "event_timestamp": [pd.Timestamp("2024-03-05")]})
    assert feast.get_historical_features(entities, service, True).to_df()["buyer__events"].tolist() == [3]


def test_entity_time_selects_day_in_store_zone(feast):
    # Midnight in Tokyo is 15:00 UTC.
    times = pd.to_datetime(["2024-02-29 15:00", "2024-02-29 14:59", "2024-02-29 15:00", "2030-01-01 00:00"], utc=True)
    entities = pd.DataFrame([ENTITY_ROW] * 4).assign(event_timestamp=times, label=range(4))
    actual = feast.get_historical_features(entities, ["user_item:frequency", "user_item:as_of"]).to_df()
    assert actual["label"].tolist() == [0, 1, 2, 3]
    assert actual["frequency"].tolist() == [3, 2, 3, 3]
    assert actual["as_of"].tolist() == ["2024-03-01", "2024-02-29", "2024-03-01", "2024-03-01"]


def test_entity_df_accepts_sql(feast):
    query = "SELECT user_id, timestamptz '2024-03-01 00:00Z' AS event_timestamp FROM tb.users ORDER BY 1"
    actual = feast.get_historical_features(query, ["user_stats:events"]).to_arrow()
    assert actual["events"].to_pylist() == [3, 0]


def test_blocked_async_read_is_concurrent_and_cancellable(feast, store):
    async def run_reads():
        await feast.get_online_features_async(["user_item:frequency"], [ENTITY_ROW])
        with store.open_connection() as connection, connection.transaction():
            connection.execute("SET LOCAL idle_in_transaction_session_timeout = '20s'; LOCK tb_private.pairs")
            blocked_read = asyncio.create_task(feast.get_online_features_async(["user_item:frequency"], [ENTITY_ROW]))
            await asyncio.sleep(0)
            other_response = await feast.get_online_features_async(["user_stats:events"], [{"user_id": "17"}])
            assert other_response.to_dict()["events"] == [3]
            assert blocked_read.cancel()
            await asyncio.wait([blocked_read])
        return await feast.get_online_features_async(["user_item:frequency"], [ENTITY_ROW | {"item": "b"}])

    assert asyncio.run(run_reads()).to_dict()["frequency"] == [None]


def test_online_reads_recover_from_dropped_connection(feast, store):
    request = ["user_stats:events"], [{"user_id": "17"}]
    for _ in range(2):
        assert asyncio.run(feast.get_online_features_async(*request)).to_dict()["events"] == [3]
        assert feast.get_online_features(*request).to_dict()["events"] == [3]
        store.fetch_rows(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND usename = current_user AND pid <> pg_backend_pid()"
        )


def test_pruned_day_is_rejected_for_unknown_user(feast, store):
    store.init(keep_days=56)
    store.prune()
    entities = pd.DataFrame({"user_id": ["nobody"], "event_timestamp": [pd.Timestamp("2024-02-01")]})
    with pytest.raises(tbstore.TbstoreError, match="earliest day with features is 2024-02-26"):
        feast.get_historical_features(entities, ["user_stats:events"]).to_df()
