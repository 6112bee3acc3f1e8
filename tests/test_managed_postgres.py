"""Postgres as companies run it: publications, timeouts, restores under other roles, and a pooler."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from programs import create_role, execute_as_superuser, find_free_port, run_pgbouncer, wait_until
from psycopg.conninfo import conninfo_to_dict
from reference import Event
from servers import Server
from support import DAY, Cli, fetch_counts, fetch_rows, subtract_days, write_events

import tbstore
from tbstore.db.embedded.binaries import find_bin_directory
from tbstore.errors import QueryError

pytestmark = pytest.mark.xdist_group("managed")

EVENTS = [
    Event(f"u{n}", "buy" if (n + age) % 5 == 0 else "view", f"item{n * age % 9}", subtract_days(age), 1.0)
    for n in range(100)
    for age in range(1 + n % 7, 70, 3 + n % 5)
]
TIMEOUT_SECONDS = 0.3
TIMEOUT_NAMES = ["statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"]
SETTINGS = "SELECT current_setting('jit'), current_setting('statement_timeout')"


@pytest.fixture
def events_path(tmp_path):
    return write_events(tmp_path / "events.csv", EVENTS)


def set_database_defaults(store, **settings):
    database = conninfo_to_dict(store.url)["dbname"]
    for name, value in settings.items():
        store.fetch_rows(f"ALTER DATABASE {database} SET {name} = '{value}'")


@pytest.fixture(scope="module")
def tcp_login(spare_server):
    """PgBouncer runs as another account, which cannot reach the server's socket."""
    conninfo = conninfo_to_dict(spare_server.start(find_free_port()))
    password = Path(conninfo["passfile"]).read_text().strip().rpartition(":")[2]
    yield {"host": conninfo["host"], "port": conninfo["port"], "user": conninfo["user"], "password": password}
    spare_server.start(0)


@pytest.fixture(params=["direct", "pooled"])
def managed_store(request, tcp_login, spare_store, tmp_path):
    """A store whose sessions have JIT and short timeouts, with or without PgBouncer in transaction mode."""
    set_database_defaults(spare_store, jit="on", **dict.fromkeys(TIMEOUT_NAMES, f"{TIMEOUT_SECONDS}s"))
    if request.param == "direct":
        yield spare_store
        return
    conninfo = tcp_login | {"dbname": conninfo_to_dict(spare_store.url)["dbname"]}
    with run_pgbouncer(conninfo, tmp_path, pool_size=8) as url:
        yield tbstore.connect(url)


@contextmanager
def hold_lock_past_timeout(url, table):
    """Lock `table`, and release it once another session has waited for longer than the timeouts."""
    with psycopg.connect(url, options="-c idle_in_transaction_session_timeout=0") as blocker:
        blocker.execute(f"LOCK {table}")

        def release_lock():
            wait_until(lambda: blocker.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
            time.sleep(1.5 * TIMEOUT_SECONDS)
            blocker.rollback()

        thread = threading.Thread(target=release_lock)
        thread.start()
        yield
        thread.join()


def test_batch_commands_outlast_timeouts(managed_store, spare_store, events_path):
    with hold_lock_past_timeout(spare_store.url, "tb_private.pairs"):
        assert managed_store.load(events_path).events == len(EVENTS)
    with hold_lock_past_timeout(spare_store.url, "tb_private.activity"):
        assert managed_store.refresh() == DAY
    managed_store.add_campaign("buyers", event_type="buy")
    with hold_lock_past_timeout(spare_store.url, "tb_private.activity"):
        assert managed_store.train(recipe="logistic")[0].version == 1
    with managed_store.database.open_snapshot() as snapshot:
        time.sleep(1.5 * TIMEOUT_SECONDS)
        assert snapshot.fetch_table("SELECT 1 FROM tb.scores").num_rows == 100


def test_erasure_list_commands_outlast_timeouts(spare_store, tmp_path):
    set_database_defaults(spare_store, statement_timeout=f"{TIMEOUT_SECONDS}s")
    for run_command in (spare_store.export_erasures, spare_store.apply_erasures):
        with hold_lock_past_timeout(spare_store.url, "tb_private.erased_users"):
            assert run_command(tmp_path / "erasures.json") == 0


def test_user_queries_keep_timeouts_and_lose_jit(managed_store):
    with managed_store.database.open_connection() as connection:
        assert {connection.execute(SETTINGS).fetchone() for _ in range(8)} == {("off", "0")}
    assert fetch_rows(managed_store, SETTINGS) == [("off", "300ms")]
    assert Cli(managed_store.url).run("sql", SETTINGS, "--format", "csv").stdout.split()[-1] == "off,300ms"
    assert fetch_rows(managed_store, "VACUUM tb_private.pairs") == []
    with pytest.raises(QueryError, match="statement timeout"):
        managed_store.sql("SELECT pg_sleep(5)")
    with psycopg.connect(managed_store.url, autocommit=True, prepare_threshold=None) as other_client:
        assert {other_client.execute(SETTINGS).fetchone() for _ in range(8)} == {("on", "300ms")}


def test_timeout_in_url_applies_to_batch_commands(spare_store):
    store = tbstore.connect(f"{spare_store.url}&options=-cstatement_timeout%3D9s")
    with store.database.open_connection() as connection:
        assert connection.execute(SETTINGS).fetchone() == ("off", "9s")


def test_publication_for_all_tables_allows_every_write(spare_store, events_path):
    store = spare_store
    execute_as_superuser(store.url, "CREATE PUBLICATION everything FOR ALL TABLES")
    load_id = store.load(events_path).load_id
    store.push([{"user_id": "u1", "event_type": "view", "event_timestamp": "2024-04-02"}])
    store.refresh(DAY)
    store.fetch_rows("CREATE TABLE saved AS SELECT 'u1' AS user_id")
    store.fetch_rows("COMMENT ON TABLE saved IS 'A dataset saved through tbstore'")
    assert store.erase("u1") == 1
    assert fetch_rows(store, "TABLE saved") == []
    store.unload(load_id)
    assert fetch_counts(store) == []
    assert not fetch_rows(
        store,
        "SELECT oid::regclass FROM pg_class WHERE relnamespace = 'tb_private'::regnamespace AND relkind = 'r' "
        "AND relreplident <> 'f' AND oid NOT IN (SELECT indrelid FROM pg_index WHERE indisprimary)",
    )


def test_documented_restore_needs_no_original_role(spare_store, events_path):
    spare_store.load(events_path)
    spare_store.refresh()
    role, _ = create_role(spare_store, "loader")
    bin_directory = find_bin_directory()
    dump = subprocess.check_output([bin_directory / "pg_dump", "--format=custom", spare_store.url])
    execute_as_superuser(spare_store.url, f"DROP OWNED BY {role}; DROP ROLE {role}")

    page = (Path(__file__).parents[1] / "docs" / "operations.md").read_text("utf-8")
    options = page.split("`pg_restore ")[1].split("`")[0].split()
    with Server(f"{spare_store.url}&user=postgres").database() as url:  # Another owner.
        subprocess.run([bin_directory / "pg_restore", *options, "--dbname", url], input=dump, check=True)
        restored = tbstore.connect(url)
        assert restored.refresh() == DAY
        assert fetch_counts(restored) == fetch_counts(spare_store)
        _, analyst = create_role(restored, "analyst")
        assert fetch_rows(analyst, "SELECT count(DISTINCT user_id) FROM tb.features") == [(100,)]
        with pytest.raises(QueryError, match="permission denied"):
            analyst.fetch_rows("CALL tb.erase('{u1}')")


def test_only_tree_training_needs_xgboost(store, events_path, tmp_path):
    store.load(events_path)
    store.refresh()
    store.add_campaign("buyers", event_type="buy")
    store.train(recipe="pooled")
    expected = dict(fetch_rows(store, "SELECT user_id, score FROM tb.scores"))
    store.fetch_rows("DELETE FROM tb_private.scores")
    # Without libomp, importing XGBoost raises this subclass of ValueError.
    (tmp_path / "xgboost.py").write_text("raise ValueError('XGBoost Library (libxgboost.dylib) could not be loaded.')")
    program = (
        "import sys, tbstore; store = tbstore.connect(sys.argv[1]); store.refresh(); store.report(); store.train()"
    )
    result = subprocess.run([sys.executable, "-c", program, store.url], cwd=tmp_path, capture_output=True, text=True)
    assert "brew install libomp" in result.stderr.splitlines()[-1]
    assert (tmp_path / "report.html").exists()
    assert dict(fetch_rows(store, "SELECT user_id, score FROM tb.scores")) == pytest.approx(expected, rel=1e-4)


def test_pushes_reuse_a_connection_and_leave_no_settings(managed_store):
    event = {"user_id": "u", "event_type": "view", "event_timestamp": f"{DAY} 10:00"}
    assert [managed_store.push([event] * count).accepted for count in (1, 2, 2, 60)] == [1, 1, 0, 58]
    query = "SELECT current_setting('idle_session_timeout'), current_setting('lock_timeout')"
    assert {fetch_rows(managed_store, query)[0] for _ in range(4)} == {("0", "300ms")}
