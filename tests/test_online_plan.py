"""The online read plan without Feast, including its Citus steps, which a single server can also execute."""

import asyncio
import subprocess
import sys

import pytest
from reference import Event
from support import subtract_days, write_events

from tbstore.errors import ServerError
from tbstore.features.online.plan import MAX_READ_ATTEMPTS, WAIT_BEFORE_RETRY, ViewLookup, plan_read
from tbstore.features.online.reader import OnlineReader
from tbstore.features.views.builtin import VIEWS

MIXED_DAY_ROWS = [(3, "2024-03-01", 1), (5, "2024-03-02", 2)]
SINGLE_DAY_ROWS = [(5, "2024-03-02", 2), (4, "2024-03-02", 1)]


def start_distributed_read():
    plan = plan_read([ViewLookup(VIEWS["user_stats"], ["events"]).build_request([["a", "b"]])], is_distributed=True)
    next(plan)
    return plan


def send_attempt(plan, rows):
    """Answer the statement for the user keys, then the lookup with `rows`. Return the next statement."""
    plan.send([([11, 12],)])
    return plan.send(rows)


def test_distributed_read_retries_until_days_agree():
    plan = start_distributed_read()
    assert send_attempt(plan, MIXED_DAY_ROWS) == (WAIT_BEFORE_RETRY, [])
    plan.send([])
    with pytest.raises(StopIteration) as stop:
        send_attempt(plan, SINGLE_DAY_ROWS)
    assert stop.value.value == [SINGLE_DAY_ROWS[::-1]]


def test_distributed_read_fails_after_max_attempts():
    plan = start_distributed_read()
    with pytest.raises(ServerError, match="not yet committed"):
        for _ in range(MAX_READ_ATTEMPTS):
            send_attempt(plan, MIXED_DAY_ROWS)
            plan.send([])


def test_only_missing_users_are_looked_up_among_lapsed_users():
    request = ViewLookup(VIEWS["user_stats"], ["events"]).build_request([["a", "b"]])
    plan = plan_read([request], is_distributed=False)
    first_statement = next(plan)
    assert b"tb.active_users" in first_statement[0]
    assert plan.send(MIXED_DAY_ROWS[:1])[1] == ["b"]
    assert plan.send([(0, "2024-03-02")]) == (WAIT_BEFORE_RETRY, [])  # A refresh committed between the statements.
    assert plan.send([]) == first_statement
    with pytest.raises(StopIteration):
        plan.send(SINGLE_DAY_ROWS)


def test_routed_and_async_reads_equal_plain_read(store, tmp_path, monkeypatch):
    store.load(write_events(tmp_path / "events.csv", [Event("17", "view", "a", subtract_days(1))]))
    store.refresh()
    key_values = {"user_id": "17", "event_type": "view"}
    requests = [
        ViewLookup(view, list(view.fields)).build_request([[key_values.get(key, "a")] * count for key in view.keys])
        for view in VIEWS.values()
        if view.name != "live_score"  # It has no SQL.
        for count in (1, 2)
    ]
    expected = OnlineReader(store.url).read_rows(requests)
    assert all(expected[0] + expected[1])

    monkeypatch.setattr("tbstore.db.citus.is_distributed", lambda connection: True)
    # The first attempt of each read reports two days, so that the driver executes the wait too.
    day_counts = iter([2, 1, 2, 1])
    monkeypatch.setattr("tbstore.features.online.plan._count_published_days", lambda *_: next(day_counts))
    reader = OnlineReader(store.url)
    assert reader.read_rows(requests) == expected
    monkeypatch.setattr(reader, "read_rows", None)  # A fallback to the thread would fail.
    assert asyncio.run(reader.read_rows_async(requests)) == expected


def test_feature_reads_do_not_import_feast():
    modules = "tbstore.features.online.reader, tbstore.features.offline.reader, tbstore.operations.verify"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'feast' not in sys.modules"], check=True)
