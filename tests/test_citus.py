"""A store that moves from one server to a Citus cluster. The other tests run there through TBSTORE_TEST_DB."""

import asyncio
import json
import lzma
import re
import subprocess
from unittest.mock import patch

import pandas as pd
import psycopg
import pytest
import upgrade_support
from clusters import add_worker, start_citus_nodes
from declared_support import define_view
from programs import TBSTORE, run_program, wait_until
from reference import Event
from support import Cli, fetch_rows, subtract_days, write_events
from test_upgrade import assert_matches

import tbstore
from tbstore.db.sql_files import format_function_call
from tbstore.events.load import load_events
from tbstore.events.options import LoadOptions, WritePolicy
from tbstore.events.readers.inputs import Input
from tbstore.features.offline.reader import fetch_active_keys
from tbstore.features.online.plan import ViewLookup
from tbstore.features.online.reader import SET_CITUS_JOIN_POLICY, OnlineReader
from tbstore.features.views.attributes import build_attribute_view
from tbstore.features.views.builtin import VIEWS

pytestmark = pytest.mark.xdist_group("citus")

EVENTS = [
    Event(f"u{n}", "buy" if (n + age) % 5 == 0 else "view", f"item{n * age % 9}", subtract_days(age), 1.0)
    for n in range(300)
    for age in range(2 + n % 7, 90, 3 + n % 5)
]
FEATURES = {
    "spend": {"function": "sum", "windows": ["30d"]},
    "gold_views": {"function": "count", "where": "tier = 'gold'", "change": True},
}
USER_FEATURES = FEATURES | {"label": {"expression": "upper(tier)"}}
DECLARED_VIEWS = [
    define_view("spending", USER_FEATURES),
    define_view("sales", FEATURES, ["item"]),
    define_view("live", USER_FEATURES, realtime=True),
]
USER_VIEWS = ["daily_counts", "features", "user_interests", "user_stats", "scores", "audience_members"]


def fetch_results(store):
    queries = [f"SELECT * FROM tb.{view}" for view in USER_VIEWS]
    queries += [
        f"SELECT * FROM tb.features_at('{subtract_days(20)}', decay => 2)",
        "SELECT item, reach FROM tb.item_stats",
        "TABLE tiers",
        "TABLE spenders",
        *(f"SELECT * FROM tb_features.{view.name}_at('2024-02-01')" for view in DECLARED_VIEWS),
        *(f"SELECT * FROM tb_features.{view.name}_at('2024-02-01', now())" for view in DECLARED_VIEWS),
        "SELECT * FROM tb.user_attributes_at('2024-02-01')",
    ]
    results = {query: sorted(fetch_rows(store, query)) for query in queries}
    assert all(results.values())
    return results


def explain_query(connection, query, params=None):
    return "\n".join(line for (line,) in psycopg.RawCursor(connection).execute(b"EXPLAIN " + query, params))


def count_shards_by_worker(store):
    query = "SELECT nodeport, count(*) FROM citus_shards WHERE table_name = 'tb_private.users'::regclass GROUP BY 1"
    return dict(fetch_rows(store, query))


def create_database(nodes, name):
    for node in nodes[:3]:
        node.execute_as_superuser("SET citus.enable_ddl_propagation = off", f"CREATE DATABASE {name} OWNER owner")
    return f"{nodes[0].url}&dbname={name}"


def create_cluster(nodes, database):
    for node in nodes[:3]:
        node.execute_as_superuser("CREATE EXTENSION citus", database=database)
    workers = [f"SELECT citus_add_node({worker.address})" for worker in nodes[1:3]]
    nodes[0].execute_as_superuser(f"SELECT citus_set_coordinator_host({nodes[0].address})", *workers, database=database)


@pytest.fixture(scope="module")
def nodes():
    with start_citus_nodes(4) as started:
        yield started


@pytest.fixture(scope="module")
def distributed_store(nodes, tmp_path_factory):
    """A store that was filled and granted on one server, and then distributed over two workers."""
    coordinator = nodes[0]
    coordinator.execute_as_superuser(
        "CREATE ROLE owner LOGIN; CREATE ROLE ann LOGIN", "ALTER DATABASE shop OWNER TO owner"
    )
    store = tbstore.connect(coordinator.url)
    store.load(write_events(tmp_path_factory.mktemp("citus") / "events.csv", EVENTS))
    store.refresh()
    store.add_campaign("buyers", event_type="buy")
    store.train(recipe="logistic")
    store.audience("buyers")
    store.load_users(pd.DataFrame({"user_id": ["u2", "u3"], "valid_from": "2024-01-01", "tier": ["gold", "silver"]}))
    store.fetch_rows("CREATE VIEW tiers AS SELECT user_id, tier FROM tb.user_attributes")
    store.apply_definitions(DECLARED_VIEWS)
    store.fetch_rows("CREATE VIEW spenders AS SELECT user_id, spend_30d FROM tb_features.spending")
    store.grant("ann", "server")
    store.fetch_rows("GRANT SELECT ON tiers, spenders TO ann")
    store.fetch_rows("CREATE VIEW user_view AS SELECT count(*) FROM tb.features_at('2024-02-01')")
    store.expected = fetch_results(store), fetch_rows(store, "TABLE user_view")
    store.dump = subprocess.check_output([coordinator.bin_directory / "pg_dump", "--format=custom", store.url])

    coordinator.execute_as_superuser(
        "CREATE EXTENSION citus", f"SELECT citus_set_coordinator_host({coordinator.address})"
    )
    assert "no workers" in Cli(store.url).run_failing("db", "distribute")
    for worker in nodes[1:3]:
        add_worker(coordinator, worker)
    assert "is distributed" in Cli(store.url).run("db", "distribute").stdout
    return store


@pytest.fixture(scope="module")
def format_1_results(distributed_store, nodes):
    """The results that release 0.1.0 recorded. Also creates the roles that its dump names."""
    for role in (upgrade_support.ANALYST_ROLE, upgrade_support.READER_ROLE):
        nodes[0].execute_as_superuser(f"CREATE ROLE {role} LOGIN")
    return json.loads(lzma.decompress((upgrade_support.FIXTURE_DIRECTORY / "expected.json.xz").read_bytes()))


def assert_format_1_results(store, expected):
    for name, rows in upgrade_support.run_queries(store, "loaded_counts", "features", "past_features").items():
        assert_matches(rows, expected["queries"][name], path=name)
    actual = upgrade_support.unload_and_refresh(store, expected["load_ids"]["replacing"])
    assert_matches(actual, expected["unload"]["replacing"])


def test_distribute_without_citus_names_requirement(cli, server):
    if server.is_citus:
        pytest.skip("this server has Citus")
    assert "CREATE EXTENSION citus" in cli.run_failing("db", "distribute")


def test_distributing_keeps_results_and_truncates_local_rows(distributed_store):
    assert (
        fetch_results(distributed_store),
        fetch_rows(distributed_store, "TABLE user_view"),
    ) == distributed_store.expected
    assert count_shards_by_worker(distributed_store) == {5433: 3, 5434: 3}
    local_size_query = "SELECT sum(pg_relation_size(logicalrelid)) FROM pg_dist_partition"
    assert fetch_rows(distributed_store, local_size_query) == [(0,)]
    distributed_store.distribute()
    distributed_store.refresh()
    assert fetch_results(distributed_store) == distributed_store.expected[0]
    assert distributed_store.verify(50).differences == []


@pytest.mark.parametrize(("origin", "citus_first"), [("server", True), ("server", False), ("cluster", True)])
def test_dump_is_restored_and_distributed_by_owner(distributed_store, nodes, origin, citus_first):
    backup = [
        nodes[0].bin_directory / "pg_dump",
        "--format=custom",
        "--exclude-extension=citus*",
        distributed_store.url,
    ]
    dump = distributed_store.dump if origin == "server" else subprocess.check_output(backup)
    name = f"{origin}_{citus_first}".lower()
    url = create_database(nodes, name)
    if citus_first:
        create_cluster(nodes, name)
    restore = [
        nodes[0].bin_directory / "pg_restore",
        "--no-owner",
        "--no-privileges",
        "--exit-on-error",
        "--dbname",
        url,
    ]
    subprocess.run(restore, input=dump, check=True)
    if not citus_first:
        create_cluster(nodes, name)
    restored = tbstore.connect(url)
    restored.distribute()
    restored.refresh()
    assert fetch_results(restored) == distributed_store.expected[0]


def test_upgraded_store_with_analyst_views_is_distributed(nodes, format_1_results):
    url = create_database(nodes, "upgraded")
    upgrade_support.restore_dump(url)
    Cli(url).run("db", "upgrade")
    create_cluster(nodes, "upgraded")
    store = tbstore.connect(url)
    store.distribute()
    for view in ("purchase_features", "fast_decay_features", "february_counts"):
        assert_matches(upgrade_support.read_analyst_view(url, view), format_1_results["analyst_views"][view])
    assert_format_1_results(store, format_1_results)


def test_distributed_format_1_tables_are_upgraded(nodes, format_1_results):
    url = create_database(nodes, "format_1")
    upgrade_support.restore_dump(url)
    # The dump has the single-server views and functions, which Citus cannot distribute. The upgrade recreates them.
    nodes[0].execute_as_superuser("DROP SCHEMA tb CASCADE", "DELETE FROM tb_private.sql_files", database="format_1")
    create_cluster(nodes, "format_1")
    nodes[0].execute_as_superuser(
        "CREATE SCHEMA tb AUTHORIZATION owner",
        *(
            f"SELECT create_distributed_function('tb_private.{name}()')"
            for name in ("decay", "period_days", "history_days")
        ),
        *(f"SELECT create_reference_table('tb_private.{name}')" for name in ("settings", "pairs")),
        *(
            f"SELECT create_distributed_table('tb_private.{name}', 'user_key')"
            for name in ("users", "activity", "counts")
        ),
        database="format_1",
    )
    Cli(url).run("db", "upgrade")
    assert_format_1_results(tbstore.connect(url), format_1_results)


def test_reader_keeps_privileges_and_cannot_read_salt(distributed_store):
    reader = tbstore.connect(f"{distributed_store.url}&user=ann")
    assert fetch_results(reader) == fetch_results(distributed_store)
    with pytest.raises(tbstore.errors.QueryError, match="permission denied"):
        reader.fetch_rows("SELECT salt FROM tb_private.settings")


def test_features_and_refresh_are_computed_on_workers(distributed_store):
    with distributed_store.open_connection() as connection:
        features = explain_query(connection, b"SELECT sum(intensity) FROM tb.features WHERE item = 'item1'")
        on_worker = features.split("Task Count: 6")[1]
        assert re.search(r"Aggregate.* on activity_\d+", on_worker, re.DOTALL)
        assert " on counts_" not in features  # Only a query with known_at reads the counts.
        packed_users = format_function_call("tb_private.pack_users", f"'{subtract_days(0)}'", is_distributed=True)
        packing = f"INSERT INTO tb_private.published_users SELECT * FROM {packed_users} AS p"
        assert re.search(
            r"Task Count: 6.*Insert on published_users_\d+",
            explain_query(connection, packing.encode()),
            re.DOTALL,
        )

        remote_commands = []
        connection.add_notice_handler(lambda notice: remote_commands.append(notice.message_primary))
        connection.execute("SET citus.log_remote_commands = on; CALL tb.refresh()")
    assert (
        sum(
            bool(re.match(r"issuing INSERT INTO tb_private.published_users_\d+ .* SELECT", line))
            for line in remote_commands
        )
        == 6
    )


def test_load_is_merged_on_workers(distributed_store, tmp_path):
    path = write_events(tmp_path / "day.csv", [Event(f"u{n}", "view", "item1", subtract_days(1)) for n in range(300)])
    with distributed_store.open_connection() as connection, connection.transaction(force_rollback=True):
        remote_commands = []
        connection.add_notice_handler(lambda notice: remote_commands.append(notice.message_primary))
        connection.execute("SET LOCAL citus.log_remote_commands = on")
        with patch("tbstore.events.load.analyze_copied_pairs"):  # It needs the commit.
            assert load_events(connection, Input(path), LoadOptions(), WritePolicy()).events == 300
    for pattern in (
        r"COPY (\S+counts_\w+)",
        *(rf"INSERT INTO (\S+{name}_\d+) .*merge_days" for name in ("activity", "users")),
    ):
        assert len(set(re.findall(f"issuing {pattern}", "\n".join(remote_commands)))) == 6, pattern


@pytest.mark.parametrize(
    "name", [name for name, view in VIEWS.items() if "user_id" in view.keys and not view.is_computed_at_read]
)
def test_online_read_of_one_user_goes_to_one_shard(distributed_store, name):
    view = VIEWS[name]
    with distributed_store.open_connection() as connection:
        keys = [["u1"]] + [["buyers"]] * (len(view.keys) - 1)
        connection.execute(SET_CITUS_JOIN_POLICY)
        [(user_keys,)] = connection.execute("SELECT tb.user_keys(%s)", [keys[0]])
        results = explain_query(connection, *ViewLookup(view, list(view.fields)).build_statement(keys, user_keys))
    assert set(re.findall(r"Task Count: (\d+)", results)) == {"1"}


def test_lapsed_user_is_read_from_one_shard(distributed_store):
    view = VIEWS["user_stats"]
    lookup = ViewLookup(view, ["days_since_last", "events"])
    distributed_store.refresh(subtract_days(-52))  # u1 has an event in the window, and u6 has none.
    try:
        reader = OnlineReader(distributed_store.url)
        for user_ids in (["u6"], ["u1", "u6", "u5", "nobody"]):
            [rows] = reader.read_rows([lookup.build_request([user_ids])])
            assert rows[user_ids.index("u6")][:2] == (60, 0)
        assert distributed_store.verify(100).differences == []
        with distributed_store.open_connection() as connection:
            active_ids = set(fetch_active_keys(connection, view, subtract_days(-52))["user_id"])
            assert active_ids & {"u1", "u6"} == {"u1"}
            [(user_keys,)] = connection.execute("SELECT tb.user_keys('{u6}')")
            results = explain_query(connection, *lookup.fallback.build_statement([["u6"]], user_keys))
        assert set(re.findall(r"Task Count: (\d+)", results)) == {"1"}
    finally:
        distributed_store.refresh()


def test_async_read_equals_sync_read(distributed_store):
    reader, requests = (
        OnlineReader(distributed_store.url),
        [(ViewLookup(VIEWS["user_stats"], ["events"]), [["u1", "u2"]])],
    )
    [results] = reader.read_rows(requests)
    assert all(results)
    assert [asyncio.run(reader.read_rows_async(requests)) for _ in range(2)] == [[results]] * 2


def test_load_that_loses_worker_changes_nothing_and_can_be_repeated(distributed_store, nodes, tmp_path):
    path = write_events(tmp_path / "new.csv", [Event(f"u{n}", "view", "new", subtract_days(1)) for n in range(400)])
    expected, worker = fetch_results(distributed_store), nodes[2]
    with psycopg.connect(worker.url) as blocker, psycopg.connect(worker.url, autocommit=True) as monitor:
        # This stops the load near its end, when its counts are on both workers.
        [(shard,)] = blocker.execute(
            "SELECT min(shard_name) FROM citus_shards WHERE table_name::text = 'tb_private.users' AND nodeport = %s",
            [worker.port],
        )
        blocker.execute(f"SET citus.enable_manual_changes_to_shards = on; LOCK {shard} IN EXCLUSIVE MODE")
        with run_program(*TBSTORE, "--db", distributed_store.url, "load", path, stderr=subprocess.PIPE) as client:
            wait_until(lambda: monitor.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
            worker.stop()
            message = client.stderr.read()
            assert client.wait() != 0
        blocker.close()
    assert "Traceback" not in message
    assert "run the command again" in message
    worker.start()
    assert fetch_results(distributed_store) == expected

    assert distributed_store.load(path).events == 400
    assert fetch_rows(
        distributed_store,
        "SELECT count(*), sum(frequency) FROM tb.features_at(%s) WHERE item = 'new'",
        [subtract_days(0)],
    ) == [(400, 400)]
    distributed_store.unload(fetch_rows(distributed_store, "SELECT max(load_id) FROM tb.loads")[0][0])
    assert fetch_results(distributed_store) == expected


def test_new_worker_takes_shards_and_keeps_results(distributed_store, nodes):
    expected = fetch_results(distributed_store)
    add_worker(nodes[0], nodes[3])
    nodes[0].execute_as_superuser(
        "SELECT rebalance_table_shards(shard_transfer_mode => 'block_writes', rebalance_strategy => 'by_shard_count')"
    )
    assert count_shards_by_worker(distributed_store) == {5433: 2, 5434: 2, 5435: 2}
    assert fetch_results(distributed_store) == expected
    distributed_store.refresh()
    assert fetch_results(distributed_store) == expected
    assert distributed_store.verify(50).differences == []


def test_loader_role_changes_user_attributes(distributed_store):
    distributed_store.grant("ann", "loader")
    loader = tbstore.connect(f"{distributed_store.url}&user=ann")
    summary = loader.load_users(pd.DataFrame({"user_id": ["u2", "u4"], "consent": True}))
    expected = [("u2", "gold", True), ("u3", "silver", None), ("u4", None, True)]
    assert sorted(fetch_rows(loader, "TABLE tb.user_attributes")) == expected
    assert sorted(fetch_rows(loader, "SELECT * FROM tb.user_attributes_at('2999-01-01', now())")) == expected
    assert loader.audience("buyers", where="tier = 'gold' and consent").to_frame()["user_id"].tolist() == ["u2"]
    with loader.open_connection() as connection:
        view = build_attribute_view(connection)
        assert sorted(fetch_active_keys(connection, view, subtract_days(1))["user_id"]) == ["u2", "u3"]
    for users in (["u2"], ["u2", "u3"]):
        [rows] = OnlineReader(loader.url).read_rows([ViewLookup(view, ["tier"]).build_request([users])])
        assert rows[0][0] == "gold"
    assert loader.unload_users(summary.load_id) == 2
    assert sorted(fetch_rows(distributed_store, "TABLE tiers")) == [("u2", "gold"), ("u3", "silver")]


def test_loader_role_erases(distributed_store):
    distributed_store.grant("ann", "loader")
    assert tbstore.connect(f"{distributed_store.url}&user=ann").erase("u1") == 1
    assert fetch_rows(distributed_store, "SELECT count(*) FROM tb.users WHERE user_id = 'u1'") == [(0,)]


def test_loader_role_updates_rollups(distributed_store, tmp_path):
    distributed_store.grant("ann", "loader")
    loader = tbstore.connect(f"{distributed_store.url}&user=ann")
    loader.load(write_events(tmp_path / "late.csv", [("u2", "buy", "new", subtract_days(3), 50.0)]), source="late")
    event = {"user_id": "u2", "event_type": "buy", "item": "new", "value": 7, "event_timestamp": subtract_days(2)}
    loader.push([event])
    query = "SELECT spend_30d, label FROM tb_features.{}_at('2024-03-01') WHERE user_id = 'u2'"
    [(spend, label)] = fetch_rows(loader, query.format("spending"))
    assert fetch_rows(loader, query.format("live")) == [(spend + 7, label)]
    loader.refresh()
    assert (
        fetch_rows(loader, query.format("spending"))
        == fetch_rows(loader, query.format("live"))
        == [(spend + 7, "GOLD")]
    )
    assert fetch_rows(loader, "SELECT spend_30d FROM tb_features.sales_at('2024-03-01') WHERE item = 'new'") == [(57,)]


def test_loader_role_adds_months_and_pushed_items(distributed_store):
    distributed_store.grant("ann", "loader")
    loader = tbstore.connect(f"{distributed_store.url}&user=ann")
    event = {"user_id": "u2", "event_type": "buy", "item": "early"}
    loader.load(pd.DataFrame([event | {"time": "2023-05-01"}]), source="backfill")
    loader.push([event | {"item": "earlier", "event_timestamp": "2023-04-01 10:00"}])
    loader.refresh()
    query = "SELECT item FROM tb.daily_counts WHERE day < '2023-06-01' ORDER BY day"
    assert fetch_rows(loader, query) == [("earlier",), ("early",)]
