"""Bulk reads: one snapshot, on a second connection too where one is available."""

import threading

import psycopg
import pytest
from programs import wait_until
from psycopg.conninfo import conninfo_to_dict

from tbstore.db.snapshot import open_snapshot
from tbstore.errors import QueryError

QUERIES = [f"SELECT {n} AS n, pg_backend_pid() AS pid, count(*) AS size FROM public.samples" for n in range(8)]


@pytest.fixture
def sample_store(spare_store, monkeypatch):
    monkeypatch.setattr("tbstore.db.snapshot.CONNECT_WAIT_SECONDS", 30)
    spare_store.fetch_rows("CREATE TABLE public.samples AS SELECT 1")
    return spare_store


def count_used_connections(snapshot):
    rows = [table.to_pylist()[0] for table in snapshot.iter_tables(QUERIES)]
    assert [(row["n"], row["size"]) for row in rows] == [(n, 1) for n in range(8)]
    return len({row["pid"] for row in rows})


def test_two_connections_share_snapshot_and_report_errors(sample_store):
    with open_snapshot(sample_store.url) as snapshot:
        snapshot.fetch_table(QUERIES[0])
        sample_store.fetch_rows("INSERT INTO public.samples VALUES (2)")
        assert count_used_connections(snapshot) == 2
    with pytest.raises(QueryError, match="division by zero"), open_snapshot(sample_store.url) as snapshot:
        list(snapshot.iter_tables(["SELECT 1", "SELECT 1 / 0", "SELECT 1"]))


def test_connection_limit_falls_back_to_one_connection(sample_store):
    with open_snapshot(sample_store.url) as snapshot:
        sample_store.fetch_rows(f"ALTER DATABASE {conninfo_to_dict(sample_store.url)['dbname']} CONNECTION LIMIT 1")
        assert count_used_connections(snapshot) == 1


def test_writer_queued_between_connections_causes_no_deadlock(sample_store):
    with psycopg.connect(sample_store.url) as writer, open_snapshot(sample_store.url) as snapshot:
        snapshot.fetch_table(QUERIES[0])
        threading.Thread(target=writer.execute, args=["LOCK public.samples"]).start()
        wait_until(lambda: sample_store.fetch_rows("SELECT FROM pg_locks WHERE NOT granted").values)
        assert count_used_connections(snapshot) == 1


def test_unfinished_iterator_closes_with_snapshot(sample_store):
    with open_snapshot(sample_store.url) as snapshot:
        next(results := snapshot.iter_tables(["SELECT 1", *["SELECT 1 FROM pg_sleep(0.05)"] * 7]))
    assert list(results) == []
    wait_until(
        lambda: not sample_store.fetch_rows("SELECT FROM pg_stat_activity WHERE state = 'idle in transaction'").values
    )


def test_snapshot_rejects_uncommitted_counts(store):
    with store.open_connection() as connection, connection.transaction():
        with connection.open_snapshot() as snapshot:
            assert snapshot.fetch_table("SELECT 1 FROM tb.daily_counts").num_rows == 0
        connection.execute("DELETE FROM tb_private.counts")
        with pytest.raises(RuntimeError, match="Commit first"):
            connection.open_snapshot()
