"""An acknowledged push counts exactly once, whatever runs beside it or crashes."""

import itertools
import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pandas as pd
import psycopg
import pytest
from declared_support import define_view
from programs import create_role, kill_postgres, wait_until
from support import fetch_rows, find_tables_containing

from tbstore.db.connection import fetch_scalar
from tbstore.events import pushes

FEATURES = {
    "carts": {"function": "count", "windows": ["100h"]},
    "latest": {"function": "last", "column": "item"},
}
LIVE_VIEW = define_view("live", FEATURES, realtime=True)
READ_COUNT = "SELECT coalesce(sum(carts_100h), 0) FROM tb_features.live WHERE user_id = %s"
START_TIME = datetime.now(UTC)
FORK = multiprocessing.get_context("fork")


def build_event(number, user_id="u", **fields):
    """Return an event of the last three days. The times of consecutive numbers are out of order."""
    time = START_TIME - timedelta(hours=number * 29 % 72, microseconds=number)
    event = {"user_id": user_id, "event_type": "cart", "item": "a", "event_timestamp": time, "event_id": f"e{number}"}
    return event | fields


def read_count(store, user_id="u"):
    return fetch_rows(store, READ_COUNT, [user_id])[0][0]


def wait_for_lock(store, table):
    query = "SELECT FROM pg_locks WHERE relation = %s::regclass AND NOT granted"
    with store.open_connection() as connection:
        wait_until(lambda: connection.execute(query, [f"tb_private.{table}"]).rowcount)


@contextmanager
def run_until_killed(function):
    process = FORK.Process(target=function)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -9


def test_reads_lie_between_acknowledged_and_sent(store, monkeypatch):
    monkeypatch.setattr(pushes, "MIN_OPTIMISTIC_ROW_COUNT", 1)
    store.apply_definitions(LIVE_VIEW)
    sent, acknowledged = set(), set()
    is_done = threading.Event()

    def send_events(numbers, send):
        sent.update(numbers)
        send([build_event(number) for number in numbers])
        acknowledged.update(numbers)

    def push_until_done(seed):
        generator = random.Random(seed)
        while not is_done.is_set():
            # About half are retries. A row with no user makes the push take the path of large ones.
            numbers = [generator.randrange(2 * len(sent) + 1) for _ in range(generator.choice([1, 3]))]
            guests = [build_event(0, None)] * generator.randrange(2)
            send_events(numbers, lambda events, guests=guests: store.push(events + guests))

    def read_until_done():
        with store.open_connection() as connection:
            while not is_done.is_set():
                minimum = len(acknowledged)
                assert minimum <= fetch_scalar(connection, READ_COUNT, ["u"]) <= len(sent)

    def load_events(events):
        store.load(pd.DataFrame(events), time="event_timestamp", event_id="event_id")

    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(push_until_done, seed) for seed in range(2)] + [executor.submit(read_until_done)]
        try:
            for _ in range(2):
                target_count = len(acknowledged) + 20
                wait_until(lambda count=target_count: len(acknowledged) > count or any(f.done() for f in futures))
                store.refresh()
                send_events(range(0, 3 * len(sent), 2), load_events)
        finally:
            is_done.set()
        for future in futures:
            future.result()
    assert read_count(store) == len(sent)
    store.refresh()
    assert read_count(store) == len(sent)


def test_push_gives_way_to_a_load_that_waits_for_it(store):
    store.apply_definitions(LIVE_VIEW)
    with ThreadPoolExecutor(1) as executor, store.open_connection() as load:
        with load.transaction():
            load.execute("LOCK TABLE tb_private.push_currencies IN SHARE ROW EXCLUSIVE MODE")
            push = executor.submit(store.push, [build_event(1, value=2, currency="EUR")])
            wait_for_lock(store, "push_currencies")
            load.execute("CALL tb_private.mark_duplicate_pushes(null)")
        assert push.result().accepted == 1


def test_acknowledged_pushes_survive_crashes(spare_store, spare_server):
    store = spare_store
    store.apply_definitions(LIVE_VIEW)
    store.push([build_event(0)])  # The forked processes inherit its idle connection.
    acknowledged = FORK.RawValue("i", 1)

    def push_forever():
        for number in itertools.count(1):
            store.push([build_event(number)])
            acknowledged.value = number + 1

    with run_until_killed(push_forever):
        wait_until(lambda: acknowledged.value > 10)
    event_count = acknowledged.value + 1
    assert store.push([build_event(number) for number in range(event_count)]).accepted <= 1
    assert read_count(store) == event_count

    with psycopg.connect(store.url) as slow_push:
        slow_push.execute("SELECT tb_private.begin_push()")
        with run_until_killed(store.refresh):
            wait_for_lock(store, "pushed_events")  # It has moved the events, and not committed.
            assert read_count(store) == event_count
    assert read_count(store) == event_count

    store.push([build_event(event_count)])
    kill_postgres(store.url)
    spare_server.start()
    assert store.push([build_event(event_count)]).deduplicated == 1  # Its idle connection is dead.
    store.refresh()
    assert read_count(store) == event_count + 1


@pytest.mark.parametrize("guests", [[], [build_event(0, None)]])
def test_push_commits_synchronously(store, guests):
    with store.open_connection() as connection:
        connection.execute(f"""
            ALTER DATABASE {connection.info.dbname} SET synchronous_commit = off;
            CREATE FUNCTION check_commit() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN ASSERT current_setting('synchronous_commit') = 'on'; RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON tb_private.pushed_events INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION check_commit()
        """)
    assert store.push([build_event(1), *guests]).accepted == 1


def test_prepared_read_is_planned_again_when_the_table_grows(spare_store):
    spare_store.apply_definitions(LIVE_VIEW)
    _, loader = create_role(spare_store, "loader")
    loader.push([build_event(0)])
    with spare_store.open_connection() as reader:
        reader.execute("ALTER TABLE tb_private.pushed_events SET (autovacuum_enabled = false)")
        reader.execute("ANALYZE tb_private.pushed_events; SET plan_cache_mode = force_generic_plan")
        reader.execute("PREPARE read_user AS SELECT * FROM tb_features.live WHERE user_id = $1")

        def has_sequential_scan():
            return "Seq Scan on pushed_events" in str(reader.execute("EXPLAIN EXECUTE read_user('u')").fetchall())

        assert has_sequential_scan()
        loader.push([build_event(number, "bot") for number in range(3000)])
        assert not has_sequential_scan()


def test_erasure_and_opt_out_cover_pending_events_and_rollups(store):
    store.apply_definitions(LIVE_VIEW)
    user_ids = ["erased-person", "opted-out-person", "u"]
    store.push([build_event(1, user_id, item=f"{user_id}-item") for user_id in user_ids])
    store.refresh()
    store.push([build_event(0, user_id, item=f"{user_id}-item") for user_id in user_ids])
    store.erase("erased-person")
    store.opt_out("opted-out-person")
    assert store.push([build_event(2, user_id) for user_id in user_ids]).skipped == 2
    assert fetch_rows(store, "SELECT user_id, carts_100h FROM tb_features.live") == [("u", 3)]
    assert find_tables_containing(store, "-person") == set()
