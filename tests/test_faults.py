"""Crashes, a full disk and race conditions, on real processes."""

import hashlib
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psycopg
import pytest
from programs import (
    TBSTORE,
    create_role,
    execute_as_superuser,
    kill_postgres,
    kill_with_children,
    run_program,
    wait_until,
)
from reference import Event
from support import DAY, Cli, fetch_counts, fetch_rows, subtract_days, write_events

import tbstore
from tbstore.errors import OverlapError

OLD_EVENTS = [Event(f"u{n}", "view", f"i{n % 7}", subtract_days(2 + n % 20)) for n in range(200)]
NEW_EVENTS = [Event(f"u{n}", "view", f"i{n % 9}", subtract_days(1 + 70 * (n % 2))) for n in range(100, 300)]
STATE_QUERY = """
    SELECT (SELECT sum(events) FROM tb.daily_counts), (SELECT sum(events) FROM tb.loads),
        (SELECT sum(bit_count(days)) FROM tb.activity), (SELECT count(*) FROM tb.users),
        (SELECT sum(events) FROM tb.user_stats), (SELECT max(as_of) FROM tb.item_stats),
        (SELECT count(*) FROM tb_private.sql_files WHERE digest = 'older')
"""


class State(NamedTuple):
    """The columns of STATE_QUERY."""

    counted_events: int
    loaded_events: int
    activity_days: int
    user_count: int
    published_events: int
    published_day: date
    outdated_sql_files: int


def fetch_state(store):
    with psycopg.connect(store.url) as connection:
        return State(*connection.execute(STATE_QUERY).fetchone())


def count_lock_waiters(url):
    with psycopg.connect(url) as connection:
        query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        return connection.execute(query).fetchone()[0]


@contextmanager
def acquire_locks(url, statement):
    """Run `statement` in a transaction that stays open during the block, and then rolls back."""
    connection = psycopg.connect(url)
    try:
        connection.execute(statement)
        yield
    finally:
        connection.close()


def load_old_and_write_new_events(store, tmp_path):
    store.load(write_events(tmp_path / "old.csv", OLD_EVENTS))
    store.refresh()
    return write_events(tmp_path / "new.csv", NEW_EVENTS)


@pytest.mark.parametrize("killed_process", ["client", "postgres"])
@pytest.mark.parametrize("operation", ["load", "refresh", "upgrade"])
def test_sigkill_rolls_back_operation(spare_server, spare_store, tmp_path, monkeypatch, operation, killed_process):
    store = spare_store
    path = load_old_and_write_new_events(spare_store, tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    # A lock blocks each operation near its end, when most of its rows are written.
    command, blocking_statement = {
        "load": (["load", path], "LOCK tb_private.users IN EXCLUSIVE MODE"),
        "refresh": (["refresh"], "REFRESH MATERIALIZED VIEW CONCURRENTLY tb.item_stats"),
        "upgrade": (["db", "upgrade"], "SELECT FROM tb_private.sql_files WHERE name = 'tb.features' FOR UPDATE"),
    }[operation]
    if operation != "load":
        store.load(path)
    if operation == "upgrade":
        store.fetch_rows("UPDATE tb_private.sql_files SET digest = 'older'")
    initial_state = fetch_state(store)

    with (
        acquire_locks(store.url, blocking_statement),
        run_program(*TBSTORE, "--db", store.url, *command, stderr=subprocess.PIPE) as client,
    ):
        wait_until(lambda: count_lock_waiters(store.url))
        if killed_process == "client":
            kill_with_children(client.pid)
        else:
            kill_postgres(store.url)
        assert client.wait() != 0
        assert "Traceback" not in client.stderr.read()
    spare_server.start()
    assert fetch_state(store) == initial_state

    Cli(store.url).run(*command)
    store.refresh()
    assert fetch_state(store) == (400, 400, 400, 300, 300, DAY, 0)
    assert store.verify(300).differences == []


def run_with_file_size_limit(max_bytes, db, *arguments, stdin=None, check=False):
    """Simulate a full disk with RLIMIT_FSIZE. A server that the command starts inherits the limit."""
    return subprocess.run(
        [*TBSTORE, "--db", db, *arguments],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
        input=stdin,
        check=check,
    )


def test_full_disk_loses_no_data(spare_server, spare_store, tmp_path):
    def write_long_id_events(name):
        """Each file adds about 10 MB to the table of users, which is written last."""
        ids = (hashlib.shake_128(f"{name}{n}".encode()).hexdigest(450) for n in range(10_000))
        return write_events(tmp_path / f"{name}.csv", [Event(user, "view", name, subtract_days(1)) for user in ids])

    store = spare_store
    path = write_long_id_events("second")
    store.load(write_long_id_events("first"))
    initial_state = fetch_state(store)
    spare_server.stop()
    try:
        run_with_file_size_limit(17 << 20, spare_server.directory, "status", check=True)
        server_error = Cli(store.url).run_failing("load", path, "--add")
    finally:
        spare_server.stop()
    spare_server.start()
    client_result = run_with_file_size_limit(1 << 20, store.url, "load", "-", "--add", stdin=path.read_text())
    assert "could not extend file" in server_error
    assert client_result.returncode == 1
    assert client_result.stderr.strip().endswith("File too large.")
    assert fetch_state(store) == initial_state
    store.load(path, add=True)
    assert fetch_state(store)[:4] == (20_000,) * 4


def run_concurrently(store, *jobs):
    """Hold the write lock until all `jobs` are queued for it, in order. Return their completed futures."""
    with ThreadPoolExecutor(len(jobs)) as executor, acquire_locks(store.url, "CALL tb_private.acquire_write_lock()"):
        futures = []
        for job in jobs:
            futures.append(executor.submit(job))
            wait_until(lambda: count_lock_waiters(store.url) == len(futures))
    return futures


def test_concurrent_loads_neither_duplicate_nor_lose_events(store, tmp_path):
    full_file = write_events(tmp_path / "a.csv", NEW_EVENTS)
    subset_file = write_events(tmp_path / "b.csv", NEW_EVENTS[:50])
    first, repeated, overlapping, other_source = run_concurrently(
        store,
        partial(store.load, full_file, source="web"),
        partial(store.load, full_file, source="web"),
        partial(store.load, subset_file, source="web"),
        partial(store.load, subset_file, source="app"),
    )
    assert (first.result().events, repeated.result().events, other_source.result().events) == (200, 0, 50)
    assert isinstance(overlapping.exception(), OverlapError)
    assert fetch_state(store)[:4] == (250, 250, 200, 200)


@pytest.mark.parametrize("order", ["load refresh erase", "erase load refresh", "refresh erase load"])
def test_concurrent_load_refresh_and_erasure(store, tmp_path, order):
    path = load_old_and_write_new_events(store, tmp_path)
    jobs = {"load": lambda: store.load(path), "refresh": store.refresh, "erase": lambda: store.erase("u100")}
    assert [future.exception() for future in run_concurrently(store, *map(jobs.get, order.split()))] == [None] * 3
    assert fetch_rows(store, "SELECT FROM tb.user_stats WHERE user_id = 'u100'") == []
    store.refresh()
    assert fetch_state(store) == (398, 398, 398, 299, 298, DAY, 0)


def test_upgrade_waits_for_slow_query_without_blocking_readers(store, tmp_path):
    load_old_and_write_new_events(store, tmp_path)
    store.fetch_rows("UPDATE tb_private.sql_files SET digest = 'older' WHERE name = 'tb.user_stats'")
    with ThreadPoolExecutor(1) as executor:
        with acquire_locks(store.url, "SELECT * FROM tb.user_stats"):
            upgrade = executor.submit(tbstore.db.schema.upgrade_schema, store.url)
            wait_until(lambda: count_lock_waiters(store.url))
            assert fetch_rows(store, "SET lock_timeout = '30s'; SELECT count(*) FROM tb.user_stats") == [(200,)]
        upgrade.result()
    assert fetch_state(store).outdated_sql_files == 0


def test_analyst_views_and_grants_survive_refresh_and_upgrade(spare_store, tmp_path):
    store = spare_store
    path = load_old_and_write_new_events(spare_store, tmp_path)
    role, analyst = create_role(store, "analyst")
    store.fetch_rows(f"GRANT CREATE ON SCHEMA public TO {role}")
    analyst.fetch_rows(
        "CREATE VIEW report AS SELECT as_of FROM tb.features NATURAL JOIN tb.users JOIN tb.item_stats USING (item)"
    )
    store.load(path)
    store.refresh()
    store.fetch_rows("UPDATE tb_private.sql_files SET digest = 'older'; DROP VIEW tb.named_features")
    Cli(store.url).run("db", "upgrade")
    assert fetch_rows(analyst, "SELECT DISTINCT as_of, (SELECT count(*) > 0 FROM tb.named_features) FROM report") == [
        (DAY, True)
    ]


def test_older_release_rejects_newer_store(store):
    store.fetch_rows("UPDATE tb_private.sql_files SET digest = 'newer', release = '99.0' WHERE name = 'tb.features'")
    for command in (["status"], ["db", "upgrade"]):
        assert "newer tbstore (99.0)" in Cli(store.url).run_failing(*command)


def test_dump_restores_to_working_store(spare_server, spare_store, server, tmp_path):
    store = spare_store
    path = load_old_and_write_new_events(spare_store, tmp_path)
    store.init(decay=1.5)
    store.refresh()
    store.erase("u100")
    bin_directory = Path(execute_as_superuser(store.url, "SELECT setting FROM pg_config WHERE name = 'BINDIR'")[0][0])
    subprocess.run([bin_directory / "pg_dump", "--format=custom", "--file", tmp_path / "dump", store.url], check=True)
    with server.database() as url:
        restore = [bin_directory / "pg_restore", "--no-owner", "--exit-on-error", "--dbname", url, tmp_path / "dump"]
        subprocess.run(restore, check=True)
        restored = tbstore.connect(url)
        assert fetch_counts(restored) == fetch_counts(store)
        assert fetch_state(restored) == fetch_state(store)
        assert restored.status()["decay"] == 1.5
        restored.load(path)
        restored.refresh()
        assert fetch_state(restored) == (398, 398, 398, 299, 298, DAY, 0)
