"""Declared views and user attributes in Feast, verify and export-user, under each role, and after a restore."""

import asyncio
import importlib.util
import json
import subprocess
from datetime import UTC, datetime, timedelta

import pandas as pd
import psycopg
import pytest
import redis
from declared_support import (
    FEATURES,
    KEYS_BY_VIEW,
    LOAD_OPTIONS,
    assert_equal_rows,
    define_view,
    fetch_view,
    generate_events,
    load_categories,
)
from fastapi.testclient import TestClient
from feast import FeatureStore, FeatureView, feature_server
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import SavedDatasetPostgreSQLStorage
from feast_support import run_apply, write_repo
from programs import create_role, find_free_port, run_redis_server
from servers import Server
from support import DAY, Cli, fetch_rows, subtract_days

import tbstore
from tbstore.db.embedded.binaries import find_bin_directory
from tbstore.errors import StaleDefinitionError, TbstoreError

EVENTS = generate_events(seed=1)
COUNT = {"function": "count"}
# One column of each type, and names that SQL or tbstore's own queries use.
TYPED_FEATURES = {name: FEATURES[name] for name in ("app", "saving", "top_store", "top_items")} | {
    "keys": {"function": "top_k", "column": "value"},
    "order": {"expression": "app_30d > 1"},
}
ATTRIBUTES = pd.DataFrame(
    {"user_id": ["u1", "7", "eventless"], "tier": ["gold", None, "new"], "consent": [True, False, None], "age": 30.5}
).assign(joined="2020-02-29", since=subtract_days(5))
USER_DEFINITIONS = """
from feast import Entity, FeatureService, Field, ValueType
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Int64
from features import by_store, by_user, user_stats

store = Entity(name="store", join_keys=["store_id"], value_type=ValueType.INT64)
shopping = FeatureService(name="shopping", features=[by_user[["app_30d"]], by_store[["app_30d"]], user_stats])


@on_demand_feature_view(sources=[by_user[["app_30d"]]], schema=[Field(name="doubled", dtype=Int64)])
def derived(rows):
    return (rows["app_30d"] * 2).to_frame("doubled")
"""


def import_features(directory):
    spec = importlib.util.spec_from_file_location("features", directory / "features.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def populate_store(store, directory):
    store.load(EVENTS, **LOAD_OPTIONS)
    load_categories(store, directory)
    store.load_users(ATTRIBUTES, valid_from="since")
    store.refresh(DAY)
    store.apply_definitions([define_view(name, TYPED_FEATURES, keys) for name, keys in KEYS_BY_VIEW.items()])


def build_request(name, keys, expected):
    """Return the feature references and entity rows for the rows of `expected`, and for one unknown key."""
    refs = [f"{name}:{field}" for field in [*next(iter(expected.values())), "as_of"]]
    return refs, [dict(zip(keys, key, strict=True)) for key in [*expected, ("unknown",) * len(keys)]]


def index_rows(columns, keys):
    records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    ignored = (*keys, "as_of", "event_timestamp")
    return {
        tuple(record[key] for key in keys): {name: value for name, value in record.items() if name not in ignored}
        for record in records
        if record["as_of"]
    }


def assert_online_matches_sql(feast, store, keys_by_view=KEYS_BY_VIEW):
    for name, keys in keys_by_view.items():
        expected = fetch_view(store, name, keys)
        columns = feast.get_online_features(*build_request(name, keys, expected)).to_dict()
        assert_equal_rows(index_rows(columns, keys), expected)


def read_offline(feast, refs, rows, time, **options):
    entities = pd.DataFrame(rows).assign(event_timestamp=pd.Timestamp(str(time), tz="UTC"))
    return feast.get_historical_features(entities, refs, **options).to_arrow().to_pydict()


@pytest.fixture(scope="module")
def template_store(new_store, tmp_path_factory):
    with new_store() as store:
        populate_store(store, tmp_path_factory.mktemp("items"))
        yield store


@pytest.fixture
def store(new_store, template_store):
    with new_store(template_store) as store:
        yield store


@pytest.fixture(scope="module")
def served(new_store, template_store, tmp_path_factory):
    with new_store(template_store) as store:
        directory = write_repo(store, tmp_path_factory.mktemp("repo"))
        (directory / "definitions.py").write_text(USER_DEFINITIONS)
        yield store, run_apply(directory)


@pytest.mark.parametrize("name", KEYS_BY_VIEW)
def test_online_and_offline_values_equal_sql(served, name):
    store, feast = served
    keys = KEYS_BY_VIEW[name]
    expected = fetch_view(store, name, keys)
    refs, rows = build_request(name, keys, expected)
    fast = feast.get_online_features(refs, rows)
    generic = feast.get_online_features(refs, rows, include_feature_view_version_metadata=True)
    assert list(fast.proto.results)[len(keys) :] == list(generic.proto.results)[len(keys) :]
    for response in (generic, asyncio.run(feast.get_online_features_async(refs, rows))):
        assert_equal_rows(index_rows(response.to_dict(), keys), expected)

    days = [subtract_days(30), subtract_days(8), DAY]
    entities = pd.concat([pd.DataFrame(rows).assign(event_timestamp=pd.Timestamp(day, tz="UTC")) for day in days])
    table = feast.get_historical_features(entities, refs).to_arrow()
    for index, day in enumerate(days):
        actual = index_rows(table.slice(index * len(rows), len(rows)).to_pydict(), keys)
        assert_equal_rows(actual, fetch_view(store, f"{name}_at('{day}')", keys))

    for time, expected_rows in [(datetime.now(UTC).replace(tzinfo=None), expected), (DAY, {})]:
        columns = read_offline(feast, refs, rows, time, filter_by_created_timestamp=True)
        assert_equal_rows(index_rows(columns, keys), expected_rows)


def test_services_on_demand_views_and_server_use_declared_views(served):
    store, feast = served
    total = fetch_view(store, "by_user")["7",]["app_30d"]
    east = fetch_view(store, "by_store", ("user_id", "store"))["7", "east"]["app_30d"]
    assert feast.get_online_features(["derived:doubled"], [{"user_id": 7}]).to_dict()["doubled"] == [2 * total]
    assert feast.get_entity("store").join_key == "store_id"

    request = {"feature_service": "shopping", "entities": {"user_id": [7], "store": ["east"]}}
    with TestClient(feature_server.get_app(feast)) as client:
        body = client.post("/get-online-features", json=request | {"full_feature_names": True}).json()
    values = dict(zip(body["metadata"]["feature_names"], (result["values"] for result in body["results"]), strict=True))
    assert (values["by_user__app_30d"], values["by_store__app_30d"]) == ([total], [east])


def test_online_read_is_one_statement_for_each_view(served, monkeypatch):
    _, feast = served
    request = ["by_user:app_30d"], [{"user_id": "u1"}]
    feast.get_online_features(*request)
    statements = []
    execute = psycopg.Cursor.execute
    monkeypatch.setattr(psycopg.Cursor, "execute", lambda *args, **kw: statements.append(args) or execute(*args, **kw))
    response = feast.get_online_features(*request)
    response.to_dict()
    assert (len(statements), "proto" in vars(response)) == (1, False)


def test_attributes_are_served_whatever_day_is_published(served):
    _, feast = served
    refs = [f"user_attributes:{name}" for name in ("tier", "consent", "age", "joined")]
    rows = [{"user_id": user} for user in ("7", "eventless", "u2")]
    expected = {"user_id": ["7", "eventless", "u2"], "tier": [None, "new", None], "consent": [False, None, None]}
    expected |= {"age": [30.5, 30.5, None], "joined": ["2020-02-29", "2020-02-29", None]}
    assert feast.get_online_features(refs, rows).to_dict() == expected
    assert feast.get_online_features(refs, rows).to_arrow().to_pydict() == expected
    assert read_offline(feast, refs, rows, subtract_days(4)).items() >= expected.items()
    assert read_offline(feast, refs, rows, subtract_days(5))["age"] == [None] * 3
    later_day = subtract_days(-9)
    assert read_offline(feast, ["user_attributes:as_of"], rows[:1], later_day)["as_of"] == [str(later_day)]


def test_generated_entity_rows_sql_and_saved_dataset(served):
    store, feast = served
    start = datetime.combine(DAY, datetime.min.time(), UTC)
    job = feast.get_historical_features(None, ["by_store:order"], start_date=start, end_date=start + timedelta(1))
    job.persist(SavedDatasetPostgreSQLStorage("public.training"))
    expected = set(fetch_rows(store, 'SELECT user_id, store, "order" FROM tb_features.by_store'))
    for relation in ("training", f"({job.to_sql()}) AS q"):
        assert set(fetch_rows(store, f'SELECT user_id, store, "order" FROM {relation}')) == expected
    assert fetch_rows(store, "SELECT count(*) FROM pg_description WHERE description = 'A user id'") == [(1,)]
    assert store.verify(repo=feast.repo_path).differences == []


def test_stale_registry_serves_kept_columns_and_names_each_change(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TBSTORE_DB", store.location)
    feast = run_apply(write_repo(None, tmp_path / "repo"))
    row = {"user_id": "u1", "item": "a", "store": "east", "category": "Toys"}
    messages_by_ref = {
        "by_user:saving_30d": "no longer has the column saving_30d",
        "by_user:app_30d": r"now has the type float8,",
        "by_user:top_items_30d": r"now has the type text,",
        "by_item:app_30d": "now has the keys user_id, item",
        "by_pair:app_30d": "no longer has the view by_pair",
        "user_attributes:tier": "no longer has the column tier",
        "user_attributes:joined": "now has the type boolean",
    }
    for ref in [*messages_by_ref, "by_store:app_30d"]:  # The connection then has prepared statements.
        feast.get_online_features([ref], [row])
    job = feast.get_historical_features(pd.DataFrame([row]).assign(event_timestamp=DAY), ["by_store:app_30d"])

    retyped = {"app_30d": {"function": "sum"}, "top_items_30d": {"function": "mode", "column": "item"}}
    extended = {"added": COUNT, **TYPED_FEATURES, "app": COUNT | {"windows": ["30d"]}}
    store.drop_views("by_pair")
    store.apply_definitions(
        [
            define_view("by_user", retyped),
            define_view("by_item", TYPED_FEATURES, ("user_id", "item")),
            define_view("by_store", extended, ("user_id", "store")),
        ]
    )
    for name in ("tier", "joined"):
        store.drop_user_attribute(name)
    store.load_users(pd.DataFrame({"user_id": ["u1"], "joined": [True]}))

    expected = fetch_view(store, "by_store", ("user_id", "store"))["u1", "east"]["app_30d"]
    assert feast.get_online_features(["by_store:app_30d"], [row]).to_dict()["app_30d"] == [expected]
    assert job.to_df()["app_30d"].tolist() == [expected]
    for ref, message in messages_by_ref.items():
        with pytest.raises(StaleDefinitionError, match=f"{message}.*feast apply"):
            feast.get_online_features([ref], [row])
    with pytest.raises(StaleDefinitionError, match="by_pair"):
        asyncio.run(feast.get_online_features_async(["by_pair:app_30d"], [row]))
    with pytest.raises(StaleDefinitionError, match="float8"):
        read_offline(feast, ["by_user:app_30d"], [row], DAY)
    assert "by_store: Feast's registry lacks" in "".join(store.verify(1, repo=tmp_path / "repo").differences)

    feast = run_apply(tmp_path / "repo")
    assert "by_pair" not in {view.name for view in feast.list_feature_views()}
    assert store.verify(repo=tmp_path / "repo").differences == []


def test_each_repo_imports_only_the_views_of_its_store(store, new_store, tmp_path):
    with new_store() as other_store:
        other_store.apply_definitions(define_view("by_user", {"visits": COUNT}))
        module = import_features(write_repo(store, tmp_path / "first"))
        other_module = import_features(write_repo(other_store, tmp_path / "second"))
        assert [field.name for field in other_module.by_user.features] == ["visits", "as_of"]
        assert "app_30d" in [field.name for field in module.by_user.features]
        assert (hasattr(module, "by_item"), hasattr(other_module, "by_item")) == (True, False)
    assert not hasattr(import_features(write_repo(None, tmp_path / "unset")), "by_user")


def test_own_view_with_a_declared_name_is_refused(served, tmp_path):
    store, feast = served
    directory = write_repo(store, tmp_path / "repo")
    (directory / "definitions.py").write_text(USER_DEFINITIONS.replace("def derived", "def by_item"))
    with pytest.raises(TbstoreError, match="'by_item' has the name of the store's declared view"):
        run_apply(directory)
    with pytest.raises(TbstoreError, match="from features import by_item"):
        feast.apply(FeatureView(name="By_Item", source=feast.get_feature_view("user_stats").batch_source))


def test_verify_reports_corrupted_and_missing_rollup_rows(store):
    assert store.verify().differences == []
    tables = dict(fetch_rows(store, "SELECT name, 'tb_rollups.' || rollup_name FROM tb.feature_views"))
    for name in ("by_item", "by_store"):
        store.fetch_rows(f"DELETE FROM {tables[name]} WHERE dimension IN ('a', 'east')")
    columns = (
        "SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass AND attndims > 0 AND atttypid <> %s::regtype"
    )
    nulls = ", ".join(f"{name} = null" for (name,) in fetch_rows(store, columns, [tables["by_user"], "date[]"]))
    store.fetch_rows(f"UPDATE {tables['by_user']} SET {nulls} WHERE user_id = 'u1'")
    differences = store.verify().differences
    assert "by_item ('a',): missing from offline" in differences
    assert "by_store ('u1', 'east'): missing from offline" in differences
    assert {line.split(":")[0] for line in differences if line.startswith("by_user")} == {"by_user ('u1',)"}


def test_export_has_the_rows_of_each_view_of_users(store):
    rows_by_view = json.loads(Cli(store.url).run("export-user", "u1").stdout)["declared_views"]
    assert rows_by_view.keys() == KEYS_BY_VIEW.keys() - {"by_item"}
    for name, rows in rows_by_view.items():
        keys = KEYS_BY_VIEW[name]
        actual = index_rows({column: [row[column] for row in rows] for column in rows[0]}, keys)
        assert_equal_rows(actual, {key: row for key, row in fetch_view(store, name, keys).items() if key[0] == "u1"})


def test_roles_and_restore_work_with_declared_views(spare_store, tmp_path):
    store = spare_store
    kinds = ("analyst", "server", "loader")
    early_roles = [create_role(store, kind)[1] for kind in kinds]
    populate_store(store, tmp_path)
    store.apply_definitions(define_view("live", {"visits": COUNT}, realtime=True))
    late_roles = [create_role(store, kind)[1] for kind in kinds]
    run_apply(write_repo(store, tmp_path / "repo"))
    pushed_event = {"user_id": "new", "event_type": "view", "event_timestamp": datetime.now(UTC)}
    for index, (analyst, server, loader) in enumerate([early_roles, late_roles]):
        load_id = loader.load(generate_events(index + 2, 20), source=f"extra{index}", **LOAD_OPTIONS).load_id
        loader.load_users(pd.DataFrame({"user_id": ["u1"], "tier": [f"tier{index}"]}))
        (tmp_path / "toys.csv").write_text(f"item,category\nd,Toys{index}\n")
        loader.load_items(tmp_path / "toys.csv")
        loader.unload(load_id)
        assert loader.erase(["007", "u2"][index]) == 1
        loader.refresh(DAY)
        assert loader.verify().differences == []
        for relation in ("by_category", "by_category_at('2024-02-20')", "by_category_at('2024-02-20', now())"):
            query = f"SELECT * FROM tb_features.{relation} ORDER BY 1, 2"
            assert fetch_rows(analyst, query) == fetch_rows(store, query) != []
        feast = FeatureStore(str(write_repo(server, tmp_path / f"server{index}")))
        assert_online_matches_sql(feast, store)
        refs, rows = ["by_user:app_30d", "user_attributes:tier"], [{"user_id": "u1"}]
        assert feast.get_online_features(refs, rows).to_dict()["tier"] == [f"tier{index}"]
        assert read_offline(feast, refs, rows, "2100-01-01", filter_by_created_timestamp=True)["app_30d"] != [None]
        loader.push([pushed_event | {"item": f"item{index}"}])
        assert feast.get_online_features(["live:visits"], [{"user_id": "new"}]).to_dict()["visits"] == [index + 1]
        columns = read_offline(
            feast, ["live:visits"], [{"user_id": "new"}], "2100-01-01", filter_by_created_timestamp=True
        )
        assert columns["visits"] == [index + 1]

    store.init(keep_days=60)
    loader.prune()
    assert fetch_rows(store, "SELECT kept_from IS NOT NULL FROM tb.settings") == [(True,)]
    assert read_offline(feast, refs, rows, subtract_days(10))["app_30d"] != [None]  # Too early for history_days.
    with pytest.raises(TbstoreError, match="pruned"):
        read_offline(feast, refs, rows, subtract_days(30))

    bin_directory = find_bin_directory()
    dump = subprocess.check_output([bin_directory / "pg_dump", "--format=custom", store.url])
    options = ["--no-owner", "--no-privileges", "--no-publications", "--exit-on-error"]
    with Server(f"{store.url}&user=postgres").database() as url:
        subprocess.run([bin_directory / "pg_restore", *options, "--dbname", url], input=dump, check=True)
        restored = tbstore.connect(url)
        assert_online_matches_sql(FeatureStore(str(write_repo(restored, tmp_path / "restored"))), store)
        create_role(restored, "loader")[1].load(generate_events(9, 20, ages=[1]), source="new", **LOAD_OPTIONS)
        restored.refresh(DAY)
        assert restored.verify().differences == []


def test_redis_has_each_version_and_loses_only_erased_users(store, tmp_path):
    lapsed_event = {"user_id": "lapsed", "event_type": "buy", "item": "a", "time": "2023-06-01", "value": 1.0}
    store.load(pd.DataFrame([lapsed_event | {"device": "u2"}]), source="old", time="time", properties=["device"])
    keys_by_view = KEYS_BY_VIEW | {"by_device": ("user_id", "device")}
    store.apply_definitions(define_view("by_device", {"visits": COUNT}, keys_by_view["by_device"]))
    port = find_free_port()
    with run_redis_server(port, tmp_path), redis.Redis("127.0.0.1", port) as client:
        directory = write_repo(store, tmp_path / "repo", {"type": "redis", "connection_string": f"127.0.0.1:{port}"})
        feast = run_apply(directory)
        feast.materialize_incremental(datetime.now(UTC))
        assert ("lapsed",) in fetch_view(store, "by_user")
        assert_online_matches_sql(feast, store, keys_by_view)

        keys_by_view["by_pair"] = ("user_id",)
        new_features = {"added": COUNT, "app": COUNT | {"windows": ["30d"]}}
        store.apply_definitions([define_view(name, new_features) for name in ("by_user", "by_pair")])
        with pytest.raises(StaleDefinitionError, match="feast apply"):
            feast.materialize_incremental(datetime.now(UTC), ["by_user"])
        feast = run_apply(directory)
        feast.materialize_incremental(datetime.now(UTC), ["by_user", "by_pair"])
        assert store.verify(repo=directory).differences == []

        store.erase("u2")  # The device of another user has this name.
        assert_online_matches_sql(feast, store, keys_by_view)
        assert [b"lapsed" in key for key in client.keys("*u2*")] == [True]
