"""After an erasure, no dump, online store or saved file has the user's id, or an item that only they had.

The search names no table. To cover a new way of storing data, add it to `populated_store`.
"""

import gzip
import json
import os
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pandas as pd
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import redis
import upgrade_support
from declared_support import KEYS_BY_VIEW, define_view, load_categories
from feast import Entity, FeatureService, FeatureView, Field, PushSource, ValueType
from feast.infra.key_encoding_utils import serialize_entity_key
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import (
    PostgreSQLSource,
    SavedDatasetPostgreSQLStorage,
)
from feast.infra.offline_stores.file_source import SavedDatasetFileStorage
from feast.online_config import OnlineConfig
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.types import Int64, String
from feast_support import apply_repo
from programs import create_role, execute_as_superuser, find_free_port, run_redis_server
from psycopg.conninfo import conninfo_to_dict
from reference import Event
from servers import Server, build_terminate_query
from support import DAY, Cli, fetch_counts, fetch_rows, subtract_days, write_events

from tbstore.db.embedded.binaries import find_bin_directory
from tbstore.errors import ExternalStoreError, LoadError, QueryError, RunError
from tbstore.operations.user_lists import read_user_list
from tbstore.serving.external_backends import check_erasable
from tbstore.serving.historical.saved_datasets import save_dataset
from tbstore.utils.user_keys import is_user_key

USER_ID = "subject-4711"
# Each starts with MARKER, so that one search finds all.
MARKER = "zqxj"
ITEM = f"{MARKER} rare café"
REPLACED_ITEM = f"{MARKER}-replaced"
PUSHED_ITEM = f"{MARKER}-pushed"
UNLOADED_ITEM = f"{MARKER}-unloaded"
EVENT_TIME = pd.Timestamp(DAY, tz="UTC")
PROPERTIES = {"store": f"CASE WHEN user_id = '{USER_ID}' THEN '{MARKER}-store' ELSE 'east' END"}
EVENTS = [Event(user, "view", "a", subtract_days(age)) for user in (USER_ID, "17") for age in (1, 3)]


def find_traces(content):
    """Return the lines of `content`, which is bytes, that have USER_ID or MARKER, as text or in hexadecimal."""
    patterns = [pattern for text in (USER_ID, MARKER) for pattern in (text.encode(), text.encode().hex().encode())]
    return [line[:200] for line in content.splitlines() if any(pattern in line for pattern in patterns)]


def dump_database(url):
    with psycopg.connect(url) as connection:
        bin_directory = find_bin_directory(connection.info.server_version // 10_000)
    return subprocess.check_output([Path(bin_directory) / "pg_dump", url])


def dump_redis(client):
    client.config_set("rdbcompression", "no")
    return b"\n".join(key + client.dump(key) for key in client.scan_iter())


def define_pushed_view(name, join_key, dtype=String, **options):
    """Return an entity, and a view of it that has a push source with the same `name`."""
    value_type = ValueType.STRING if dtype == String else ValueType.INT64
    entity = Entity(name=join_key, join_keys=[join_key], value_type=value_type)
    query = f"SELECT NULL::text AS {join_key}, 0::bigint AS points, now() AS event_timestamp WHERE false"
    source = PushSource(
        name=name, batch_source=PostgreSQLSource(name=f"{name}_table", query=query, timestamp_field="event_timestamp")
    )
    schema = [Field(name=join_key, dtype=dtype), Field(name="points", dtype=Int64)]
    return entity, FeatureView(name=name, entities=[entity], source=source, schema=schema, **options)


def push_points(feast, name, join_key, values):
    feast.push(name, pd.DataFrame({join_key: values, "points": 1, "event_timestamp": pd.Timestamp.now(UTC)}))


def read_points(feast, name, join_key, values):
    return feast.get_online_features([f"{name}:points"], {join_key: values}).to_dict()["points"]


def declare_views(store, directory):
    """Declare a view of each kind of entity, and return their names."""
    load_categories(store, directory)
    features = {"events": {"function": "count"}, "top_item": {"function": "mode", "column": "item"}}
    features["last_store"] = {"function": "last", "column": "store"}
    store.apply_definitions([define_view(name, features, keys) for name, keys in KEYS_BY_VIEW.items()])
    return list(KEYS_BY_VIEW)


def load_traced_events(store, directory):
    events = [
        Event(f"u{number}", event_type, "a", subtract_days(age))
        for number in range(200)
        for age in range(1 + number % 7, 90, 7 + number % 5)
        for event_type in ["search", "buy"][: 1 + (number % 3 == 0)]
    ]
    events += [Event(USER_ID, "search", item, subtract_days(age)) for age in range(1, 90, 3) for item in ("a", ITEM)]
    events += [Event(USER_ID, "buy", "a", subtract_days(age)) for age in range(2, 90, 3)]
    store.load(write_events(directory / "events.csv", events), where=f"user_id <> 'u0' OR item <> '{ITEM}'")

    where = f"user_id = '{USER_ID}' OR event_type = 'view'"
    other_event = Event("u1", "view", "a", subtract_days(2))
    path = write_events(directory / "app.csv", [other_event, Event(USER_ID, "view", REPLACED_ITEM, subtract_days(2))])
    store.load(path, source="app", where=where)
    store.load(write_events(path, [other_event]), source="app", where=where, replace=True, force=True)
    path = write_events(directory / f"{USER_ID}.csv", [Event(USER_ID, "view", "a", subtract_days(1))])
    store.load(path, source="support", properties={"is_subject": f"user_id = '{USER_ID}'", **PROPERTIES})
    declare_views(store, directory)
    path = write_events(directory / "mistake.csv", [Event(USER_ID, "view", UNLOADED_ITEM, subtract_days(1))])
    store.unload(store.load(path, source="mistake").load_id)
    # Release 0.1.0 left such pairs after a replaced load.
    store.fetch_rows("INSERT INTO tb_private.pairs (event_type, item) VALUES ('view', %s)", [f"{MARKER}-orphan"])


def record_failed_run(store, directory):
    (directory / "shifted.csv").write_text(f"user_id,day,item\nu1,{MARKER}-shifted,a\n")
    (directory / "headerless.csv").write_text(f"{USER_ID},2024-02-01,{MARKER}-unread\n")
    config = directory / "tbstore.toml"
    config.write_text(
        "retrain_days = 0\n"
        + "".join(f'[sources.{name}]\nfiles = "{name}.csv"\n' for name in ("shifted", "headerless"))
    )
    for name in ("shifted", "headerless"):
        os.utime(directory / f"{name}.csv", (0, 0))  # A run waits for a file that was just modified.
    with pytest.raises(RunError, match=USER_ID):
        store.run(config)


def train_traced_models(store):
    store.refresh(DAY)
    store.add_campaign("buyers", event_type="buy")
    store.train(recipe="paper")
    store.audience("buyers", users=f"SELECT '{USER_ID}' AS user_id")
    # The L1 penalty rarely keeps a column of one user, so an item of the fitted model is renamed.
    store.fetch_rows(
        "UPDATE tb_private.models SET parameters = replace(parameters::text, %s, %s)::json, "
        "figures = replace(figures::text, %s, %s)::jsonb",
        ['"search", "a"', f'"search", {json.dumps(ITEM)}', ':search:a"', f':search:{quote(ITEM)}"'],
    )
    store.train_keywords("search", "search", cutoffs=1)
    store.build_keyword_graph()
    store.build_keyword_profiles(size=3)


def write_feast_rows(store, directory):
    feast = apply_repo(store, *define_pushed_view("loyalty", "shopper"))
    push_points(feast, "loyalty", "shopper", [USER_ID, "u1"])
    entities = pd.DataFrame({"user_id": [USER_ID, "u1", "u2"], "keyword": ["a", "a", ITEM]})
    entities = entities.assign(customer_id=entities["user_id"], event_timestamp=EVENT_TIME)
    job = feast.get_historical_features(entities, ["user_interests:item", "keyword_stats:searches"])
    job.persist(SavedDatasetPostgreSQLStorage("public.training"))
    job.persist(SavedDatasetFileStorage(str(directory / "training.parquet")))


@pytest.fixture(scope="module")
def populated_store(new_store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("populated")
    with new_store() as store:
        load_traced_events(store, directory)
        for tier in (f"{MARKER}-superseded", f"{MARKER}-current"):
            store.load_users(pd.DataFrame({"user_id": [USER_ID, "u1"], "tier": [tier, "gold"]}))
        train_traced_models(store)
        write_feast_rows(store, directory)
        record_failed_run(store, directory)
        store.push([{"user_id": USER_ID, "event_type": "view", "item": PUSHED_ITEM, "event_timestamp": EVENT_TIME}])
        # Feast's pools would keep the database from being copied.
        terminate_query = build_terminate_query(conninfo_to_dict(store.url)["dbname"])
        store.fetch_rows(f"{terminate_query} AND usename = current_user AND pid <> pg_backend_pid()")
        store.directory = directory
        yield store


def test_erasure_and_erasure_list_leave_no_trace(populated_store, new_store, tmp_path):
    saved_file = populated_store.directory / "training.parquet"
    saved_bytes = saved_file.read_bytes()
    list_path = tmp_path / "erasures.json"
    assert len(find_traces(dump_database(populated_store.url))) > 15

    with new_store(populated_store) as store, new_store(populated_store) as restored_store:
        assert store.erase(USER_ID) == 1
        assert find_traces(dump_database(store.url)) == []
        assert pq.read_table(saved_file)["user_id"].to_pylist() == ["u1"]
        assert fetch_rows(store, "SELECT user_id FROM training") == [("u1",)]
        assert "shifted.csv" in fetch_rows(store, "SELECT errors[1] FROM tb.runs")[0][0]
        store.score()

        Cli(store.url).run("export-erasures", list_path)
        assert find_traces(list_path.read_bytes()) == []
        assert "was not overwritten" in Cli(restored_store.url).run_failing("export-erasures", list_path)
        saved_file.write_bytes(saved_bytes)
        assert "Erased 1 user" in Cli(restored_store.url).run("apply-erasures", list_path).stdout
        assert find_traces(dump_database(restored_store.url)) == []
        assert len(pq.read_table(saved_file)) == 1
        assert fetch_counts(restored_store) == fetch_counts(store)
        assert "Erased 0 users" in Cli(restored_store.url).run("apply-erasures", list_path).stdout

        with pytest.raises(RunError, match=USER_ID):  # The same files fail again.
            restored_store.run(populated_store.directory / "tbstore.toml")
        assert USER_ID.encode() not in dump_database(restored_store.url)

        store.fetch_rows("UPDATE tb_private.settings SET salt = 'other'")
        assert "another salt" in Cli(store.url).run_failing("apply-erasures", list_path)
        assert "erase --file" in Cli(store.url).run_failing("apply-erasures", saved_file)


def test_file_is_recognized_after_its_options_are_redacted(store, tmp_path):
    path = write_events(tmp_path / "events.csv", EVENTS)
    where = f"user_id <> '{USER_ID}'"
    store.load(path, where=where)
    store.erase(USER_ID)
    assert store.load(path, where=where).skipped_files == [str(path)]
    assert store.load(write_events(path, [*EVENTS, Event("17", "view", "a", DAY)]), where=where).events == 1
    assert find_traces(dump_database(store.url)) == []


@pytest.mark.parametrize("is_loaded_first", [True, False])
def test_partition_names_keep_no_erased_id(store, tmp_path, is_loaded_first):
    user_id = f"{MARKER}.é@example.com"
    contents_by_name = {
        f"user_id={quote(user_id)}/rows.csv": f"day,item\n{DAY},a\n",
        f"user_id={quote(user_id)}/empty.csv": "day,item\n",
        "user_id=other%FF/rows.csv": f"day,item\n{DAY},b\n",
    }
    for name, content in contents_by_name.items():
        path = tmp_path / "events" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        os.utime(path, (0, 0))  # A run waits for a file that was just modified.
    if is_loaded_first:
        store.load(tmp_path / "events", source="shop")
    store.erase(user_id)
    config = tmp_path / "tbstore.toml"
    config.write_text('retrain_days = 0\n[sources.shop]\nfiles = "events"\n')
    store.run(config)
    assert fetch_rows(store, "SELECT sum(events) FROM tb.daily_counts") == [(1,)]
    assert find_traces(dump_database(store.url)) == []


def test_saved_dataset_loses_rows_with_a_renamed_user_key(store):
    feast = apply_repo(store)
    store.load(pd.DataFrame({"user_id": ["17"], "day": [subtract_days(1)]}))
    store.refresh()
    view = feast.get_feature_view("user_stats").with_name("sender_stats").with_join_key_map({"user_id": "sender"})
    service = FeatureService(name="senders", features=[view])
    feast.apply(service)
    entities = pd.DataFrame({"sender": [17, 18], "label": [18, 17], "event_timestamp": EVENT_TIME})
    feast.get_historical_features(entities, service).persist(SavedDatasetPostgreSQLStorage("public.training"))
    store.erase(17)
    assert fetch_rows(store, "SELECT sender FROM training") == [(18,)]


def test_custom_views_lose_only_rows_with_a_user_key(store):
    definitions = {
        "customer_id": {},
        "store_id": {},
        "fleet": {"tags": {"tbstore.user_keys": ""}},
        "plan": {"tags": {"tbstore.user_keys": "plan"}},
    }
    views = [define_pushed_view(f"by_{key}", key, Int64, **options) for key, options in definitions.items()]
    feast = apply_repo(store, *(definition for view in views for definition in view))
    for is_erased in (False, True):  # The second push must not bring the user back.
        for key in definitions:
            push_points(feast, f"by_{key}", key, [17, 18])
        if not is_erased:
            store.erase(17)
        actual = {key: read_points(feast, f"by_{key}", key, [17, 18]) for key in definitions}
        assert actual == {"customer_id": [None, 1], "store_id": [1, 1], "fleet": [1, 1], "plan": [None, 1]}


def test_key_names_are_classified_by_last_noun():
    assert all(map(is_user_key, ["user_id", "CustomerID", "email", "product_owner", "shop_visitor_id", "id"]))
    assert not any(map(is_user_key, ["item", "StockCode", "customer_store_id", "productid", "SKU", "__dummy_id"]))


@contextmanager
def open_external_store(kind, new_store, directory):
    """Yield the settings of an online store, and a function that returns all its bytes."""
    if kind == "redis":
        port = find_free_port()
        with run_redis_server(port, directory), redis.Redis("127.0.0.1", port) as client:
            yield {"type": kind, "connection_string": f"127.0.0.1:{port}"}, partial(dump_redis, client)
    elif kind == "sqlite":
        yield {"type": kind, "path": str(directory / "online.db")}, (directory / "online.db").read_bytes
    else:
        with new_store() as other, psycopg.connect(other.url) as connection:
            info = connection.info
            settings = {"host": info.host, "port": info.port, "database": info.dbname, "user": info.user}
            settings |= {"type": kind, "password": info.password, "sslmode": "disable"}
            yield settings, partial(dump_database, other.url)


@pytest.mark.parametrize("kind", ["redis", "sqlite", "postgres"])
def test_erasure_leaves_no_trace_in_external_store(store, new_store, tmp_path, kind):
    lapsing_event = Event(USER_ID, "view", REPLACED_ITEM, subtract_days(56))
    searches = [Event(USER_ID, "search", ITEM, subtract_days(1)), Event("17", "search", "tea", subtract_days(1))]
    store.load(write_events(tmp_path / "events.csv", [*EVENTS, lapsing_event, *searches]), properties=PROPERTIES)
    store.set_keyword_events("search", "search")
    declared_names = declare_views(store, tmp_path)
    pushed_views = [*define_pushed_view("loyalty", "shopper")]
    if kind == "redis":
        online_config = OnlineConfig(mode="sequence", write_mode="append", max_length=5)
        pushed_views += define_pushed_view("visits", "shopper", online_config=online_config)[1:]
    with open_external_store(kind, new_store, tmp_path) as (settings, dump_store):
        feast = apply_repo(store, *pushed_views, online_store=settings, directory=tmp_path / "repo")
        feast.config.registry.enable_online_feature_view_versioning = True
        for view in map(feast.get_feature_view, ["user_item", "user_stats", "by_item"]):
            view.features.pop(0)  # A changed schema is a new version.
            feast.apply(view)
        if kind == "redis":
            feast.apply(
                FeatureService(name="fast", features=[feast.get_feature_view("user_stats")], precompute_online=True)
            )
        feast.materialize_incremental(datetime.now(UTC), ["user_item", "user_stats", "keyword_stats", *declared_names])
        for view in pushed_views[1:]:
            push_points(feast, view.name, "shopper", [USER_ID, "17"])
        content = dump_store()
        assert find_traces(content)
        assert all(name.encode() in content for name in ["user_stats_v1", *declared_names])
        assert kind != "redis" or (b"__precomputed__fast" in content and b"seq:" in content)

        store.erase(USER_ID)
        for view in pushed_views[1:]:
            push_points(feast, view.name, "shopper", [USER_ID, "17"])
        assert find_traces(dump_store()) == []
        assert find_traces(dump_database(store.url)) == []
        assert read_points(feast, "loyalty", "shopper", ["17"]) == [1]
        online_values = feast.get_online_features(
            ["user_stats:events", "keyword_stats:as_of"], [{"user_id": "17", "keyword": "tea"}]
        )
        assert online_values.to_dict()["events"] == [3]
        assert online_values.to_dict()["as_of"] == [str(DAY)]


def test_store_without_deletion_is_refused():
    config = SimpleNamespace(online_store=SimpleNamespace(type="dynamodb"), entity_key_serialization_version=3)
    with pytest.raises(ExternalStoreError, match=r"cannot delete keys.*got dynamodb"):
        check_erasable(config)


@pytest.fixture(scope="module")
def read_list(new_store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lists")
    with new_store() as store, store.open_connection() as connection:
        store.load(write_events(directory / "events.csv", [Event(user, "view", "a", DAY) for user in ("x, y", "key")]))

        def write_and_read(content, **options):
            (directory / "list").write_bytes(content if isinstance(content, bytes) else content.encode())
            return read_user_list(connection, str(directory / "list"), **options)

        yield write_and_read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("007\r\n\r\nb", {}),
        ('"007"\n"b"\n', {}),
        ("id\n007\nb\n", {}),
        ('"E-mail Address"\n007\nb\n', {}),
        ("\ufeffuser_id\n007\nb\n", {}),
        ('ticket,"Customer ID",note\n1,"007","two\nlines"\n2,b,\n,,\n', {}),
        ("Requests of March\n\nreason;user\nx;007\ny;b\n", {}),
        ("user\treason\n007\tx\nb\ty\n".encode("utf-16"), {}),
        ("user   day\n007    1\nb      2\n", {}),
        (gzip.compress(b"user,reason\n007,x\nb,y\n", mtime=0), {}),
        ('{"userId": "007", "n": 1}\n{"userId": "b", "n": 2}\n', {}),
        (pd.DataFrame({"subject": ["007", "b"]}).to_parquet(), {}),
        ("id,subject\n1,007\n2,b\n", {"user_column": "subject"}),
        ("1,007\n2,b\n", {"columns": "ticket,user"}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_user_list_is_read_like_a_load(read_list, content, options):
    assert read_list(content, **options) == ["007", "b"]


@pytest.mark.parametrize(
    "content",
    [
        "1,007\n2,b\n",
        "id,subject\n1,007\n",
        "user_id,visitor_id\n1,2\n",
        "007 2024-01-01\n",
        "'007'\n",
        "n,user\n1,2,3\n",
        "user_id\n1.004E+3\n",
        "007\n#REF!\n",
    ],
)
def test_ambiguous_user_list_is_refused(read_list, content):
    with pytest.raises(LoadError, match="Nothing was changed"):
        read_list(content)


def test_user_list_line_can_be_an_id_with_separator(read_list):
    assert read_list("x, y\nb\n") == ["x, y", "b"]
    assert read_list("key\nb\n") == ["key", "b"]
    assert read_list("v, w\n", columns="user") == ["v, w"]


LOADER_FORBIDDEN_STATEMENTS = [
    "DELETE FROM tb_private.erased_users",
    "TRUNCATE tb_private.erased_users",
    "UPDATE tb_private.erased_users SET user_key = 0",
    "UPDATE tb_private.settings SET salt = 'other'",
    "INSERT INTO tb_private.settings DEFAULT VALUES",
    "DELETE FROM tb_private.settings",
]


def test_loader_erases_but_cannot_undo_erasure(spare_store, tmp_path):
    _, loader = create_role(spare_store, "loader")
    loader.load(write_events(tmp_path / "events.csv", EVENTS))
    loader.refresh()
    entities = pd.DataFrame({"user_id": [17.0, 18.0], "event_timestamp": EVENT_TIME})
    role, server = create_role(spare_store, "server")
    execute_as_superuser(spare_store.url, f"CREATE SCHEMA datasets AUTHORIZATION {role}")
    save_dataset(server.url, pa.table(entities), SavedDatasetPostgreSQLStorage("datasets.training"), False)
    save_dataset(server.url, pa.table(entities), SavedDatasetFileStorage(str(tmp_path / "training.parquet")), False)

    assert loader.erase(17) == 1
    assert fetch_rows(server, "SELECT user_id FROM datasets.training") == [(18.0,)]
    assert pq.read_table(tmp_path / "training.parquet")["user_id"].to_pylist() == [18.0]
    server.fetch_rows("ALTER TABLE datasets.training ADD CHECK (user_id > 0)")
    assert "skipped the saved dataset datasets.training" in Cli(loader.url).run("erase", 18).stderr
    for command in ("export-erasures", "apply-erasures"):
        Cli(loader.url).run(command, tmp_path / "erasures.json")
    for statement in LOADER_FORBIDDEN_STATEMENTS:
        with pytest.raises(QueryError, match="permission denied"):
            loader.fetch_rows(statement)


def test_upgrade_restricts_loaders_and_finds_other_user_keys(spare_server):
    server_url = spare_server.start()
    role = "released_loader"
    entity_key = serialize_entity_key(EntityKey(join_keys=["customer_id"], entity_values=[Value(string_val=USER_ID)]))
    upgrade_support.create_roles(server_url)
    execute_as_superuser(server_url, f"CREATE ROLE {role}")
    with Server(server_url).database() as url:
        upgrade_support.restore_dump(url)
        with psycopg.connect(url) as connection:
            connection.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA tb_private TO {role}")
            connection.execute(
                "INSERT INTO tb_private.feast_rows (project, feature_view, entity_key, event_at, features) "
                "VALUES ('shop', 'loyalty', %s, now(), '')",
                [entity_key],
            )
        Cli(url).run("db", "upgrade")
        with psycopg.connect(upgrade_support.build_role_url(url, role), autocommit=True) as loader:
            loader.execute("BEGIN; CALL tb_private.acquire_write_lock(); UPDATE tb_private.settings SET decay = 2; END")
            for statement in LOADER_FORBIDDEN_STATEMENTS:
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    loader.execute(statement)
        Cli(url).run("erase", USER_ID)
        assert find_traces(dump_database(url)) == []
    execute_as_superuser(server_url, f"DROP ROLE {role}, {upgrade_support.ANALYST_ROLE}, {upgrade_support.READER_ROLE}")
