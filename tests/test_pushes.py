"""Pushes follow the rules of a load, through Python, Feast and HTTP."""

import csv
import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from event_support import assert_stored_events, generate_events
from fastapi.testclient import TestClient
from feast import feature_server
from feast_support import apply_repo
from support import DAY, fetch_counts, fetch_rows, subtract_days

from tbstore.db.queries.events import pushes as push_queries
from tbstore.errors import LoadError
from tbstore.events import pushes, small_pushes
from tbstore.events.staging.hashing import hash_event_id, hash_event_ids
from tbstore.events.validation import pushes as push_validation
from tbstore.serving.feast_hooks import MAX_PUSH_BODY_BYTES

EVENT = {"user_id": "ann", "event_type": "view", "item": "a", "value": 2.5, "event_timestamp": "2024-02-29 10:00"}


@pytest.fixture(params=["python", "feast"])
def push_events(request, store):
    if request.param == "python":
        return store.push
    feast = apply_repo(store)
    return lambda events, **options: feast.push("events", pd.DataFrame(events), **options)


@pytest.mark.parametrize("ids", [[], ["event_id"]])
def test_retry_is_deduplicated_before_and_after_refresh(store, push_events, ids):
    events = generate_events(subtract_days(1), 20)
    events.append(events[0]._replace(event_id="a second, identical event"))
    frame = pd.DataFrame(events)[[*EVENT, *ids]]
    assert push_events(frame[:5]).accepted == 5
    assert vars(push_events(frame)).items() >= {"accepted": 16, "deduplicated": 5, "skipped": 0}.items()
    store.refresh()
    assert vars(push_events(frame)).items() >= {"accepted": 0, "deduplicated": 21}.items()
    store.refresh()
    assert_stored_events(store, events)


@pytest.mark.parametrize("min_optimistic_row_count", [1, 1000])
def test_retries_during_refreshes_are_deduplicated(store, monkeypatch, min_optimistic_row_count):
    monkeypatch.setattr(pushes, "MIN_OPTIMISTIC_ROW_COUNT", min_optimistic_row_count)
    events = generate_events(subtract_days(1), 60)
    frames = [pd.DataFrame(events[start : start + 10]).drop(columns="event_id") for start in range(0, 60, 10)]
    store.push(frames[0])
    with ThreadPoolExecutor(3) as executor:
        refreshes = executor.submit(lambda: [store.refresh() for _ in range(6)])
        list(executor.map(store.push, frames * 3))
        refreshes.result()
    store.refresh()
    assert_stored_events(store, events)


def test_push_rejects_inexact_float_id(store, push_events):
    store.opt_out("8845298781299428018")
    frame = pd.DataFrame([EVENT] * 3).assign(user_id=[17850, None, 8845298781299428018])
    for events in (frame, frame.astype({"user_id": object}).assign(user_id=["ann", 17850.0, 8.845298781299428e18])):
        with pytest.raises(LoadError, match=r"Event 3 of the push .* lost digits"):
            push_events(events)
    assert push_events(frame[:2]).skipped_rows == {"no user": 1}
    assert push_events([EVENT | {"user_id": 8845298781299428018}]).skipped_rows == {
        "the user was erased or opted out": 1
    }
    store.refresh()
    assert [row[0] for row in fetch_counts(store)] == ["17850"]


@pytest.mark.parametrize(("column", "name"), [("item", "item_id"), ("value", "amount"), ("user_id", "userId")])
def test_push_rejects_misnamed_column(store, column, name):
    renamed = {name if key == column else key: value for key, value in EVENT.items()}
    for events in ([renamed], [EVENT, renamed]):
        with pytest.raises(LoadError, match=f"column '{name}', but no '{column}'"):
            store.push(events)
    assert store.status()["pushed_events"] == 0


def test_declared_properties_and_measures_are_stored(store, push_events):
    assert push_events([EVENT | {"device": "app"}]).ignored_columns == ["device"]
    store.push([EVENT | {"item": "b", "device": "app", "seconds": "3"}], properties="device", measures=["seconds"])
    push_events([EVENT | {"item": "c", "device": "web"}])
    with pytest.raises(LoadError, match="column 'Device', but no 'device'"):
        push_events([EVENT | {"Device": "web"}])
    store.refresh()
    assert fetch_rows(
        store, "SELECT item, attributes, event_time, received_at > event_time FROM tb.events ORDER BY 1"
    ) == [
        (item, attributes, datetime(2024, 2, 29, 10, tzinfo=UTC), True)
        for item, attributes in [("a", {}), ("b", {"device": "app", "seconds": 3}), ("c", {"device": "web"})]
    ]


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles", "CET"])
def test_push_and_load_assign_same_days(store, push_events, zone):
    store.init(timezone=zone)
    naive_time = datetime(2024, 7, 1, 22, 30)
    times = ["2024-07-01T22:30Z", "2024-07-01 20:00", "2024-07-01 01:00", "2024-07-01", date(2024, 7, 1), naive_time]
    events = [EVENT | {"item": str(index), "event_timestamp": time} for index, time in enumerate(times)]
    push_events(events)
    push_events([EVENT | {"event_timestamp": naive_time}])
    store.refresh()
    days = [date(2024, 7, 1 if zone == "America/Los_Angeles" else 2)] + [date(2024, 7, 1)] * 6
    assert [row[3:5] for row in fetch_counts(store)] == [(day, 1) for day in days]
    store.load(pd.DataFrame([*events, EVENT | {"event_timestamp": naive_time}]))
    assert [row[3:5] for row in fetch_counts(store)] == [(day, 2) for day in days]


def test_naive_entity_timestamp_excludes_own_day(store, file):
    store.init(timezone="Asia/Tokyo")
    store.load(file("user,time\nann,2024-02-27 09:00\nann,2024-02-28 20:00\nann,2024-02-29 09:00\n"))
    store.refresh()
    feast = apply_repo(store)
    times = ["2024-02-28 20:00", "2024-02-28", "2024-02-28T20:00Z", "2024-02-28T20:00+09:00"]
    for column, expected in [(times, [1, 1, 2, 1]), (pd.to_datetime(times[:1]), [1])]:
        entities = pd.DataFrame({"user_id": "ann", "event_timestamp": column})
        assert feast.get_historical_features(entities, ["user_stats:events"]).to_df()["events"].tolist() == expected


def test_push_returns_and_writes_bad_rows(store, push_events, tmp_path):
    events = [EVENT, EVENT | {"event_timestamp": "2999-01-01"}, EVENT | {"value": "lots"}]
    with pytest.raises(LoadError, match=r"Event 2 .* in the future.*bad_rows=True"):
        push_events(events)
    summary = push_events(events, bad_rows=True)
    assert (summary.accepted, summary.skipped) == (1, 2)
    assert [bad.row_number for bad in summary.bad_rows] == [2, 3]
    assert summary.bad_rows[0].row["event_timestamp"] == "2999-01-01"
    store.push(events, bad_rows=tmp_path / "bad.csv")
    with (tmp_path / "bad.csv").open() as bad_rows:
        assert [row["place"] for row in csv.DictReader(bad_rows)] == ["the push, row 2", "the push, row 3"]


def test_push_accepts_lone_surrogate(store, push_events):
    push_events([EVENT | {"item": "tea \ud83d"}])
    store.refresh()
    assert fetch_counts(store)[0][2] == r"tea \ud83d"


def test_run_reports_pushes_since_last_run(store, file):
    store.push([EVENT, EVENT | {"user_id": None}])
    store.push([EVENT])
    record = store.run(file("", "tbstore.toml"))
    assert record["steps"][0] == "push: Accepted 1 event, skipped 1 and deduplicated 1 since the last run. Loaded 1."
    assert (record["events"], store.run(file("", "tbstore.toml"))["steps"]) == (1, [f"Published {DAY}."])


def test_http_error_names_cause(store):
    columns = {name: [value] for name, value in EVENT.items()}
    read_request = {"features": ["user_stats:events"], "entities": {"user_id": ["ann"]}}
    bad_requests = [
        ("/push", {"df": columns | {"event_timestamp": ["2999-01-01"]}}, "in the future"),
        ("/push", {"df": {"userId" if name == "user_id" else name: v for name, v in columns.items()}}, "userId"),
        ("/push", {"df": columns | {"item": ["a", "b"]}}, "same length"),
        ("/push", {"df": columns, "to": "nowhere"}, "nowhere"),
        ("/push", {"df": columns, "push_source_name": "absent"}, "absent"),
        ("/get-online-features", read_request | {"features": ["user_stats:absent"]}, "absent"),
        ("/get-online-features", read_request | {"features": ["absent:events"]}, "absent"),
        ("/get-online-features", read_request | {"features": ["events"]}, "events"),
        ("/get-online-features", read_request | {"entities": {"user": ["ann"], "usr": ["ann"]}}, "usr"),
        ("/get-online-features", read_request | {"features": ["user_stats:as_of", "user_interests:as_of"]}, "as_of"),
        ("/get-online-features", read_request | {"entities": {"user_id": [None]}}, "null"),
        ("/push", {"df": columns | {"count": [5]}}, "count"),
        ("/get-online-features", read_request | {"entities": {}}, "user_id"),
        ("/get-online-features", read_request | {"entities": {"user_id": [{"id": 1}]}}, ""),
        ("/get-online-features", read_request | {"entities": {"user_id": ["a", "b"], "item": ["a"]}}, ""),
    ]
    feast = apply_repo(store)  # This installs the wrapper of get_app.
    with TestClient(feature_server.get_app(feast), raise_server_exceptions=False) as client:
        for path, body, cause in bad_requests:
            response = client.post(path, json={"push_source_name": "events"} | body)
            assert (response.status_code // 100, cause in response.text) == (4, True), (body, response.text)
        large_body = b" " * (MAX_PUSH_BODY_BYTES + 1)
        for content in (large_body, iter([large_body])):  # With a Content-Length, and chunked.
            response = client.post("/push", content=content)
            assert (response.status_code, "16 MiB" in response.text) == (413, True)
        two_events = {name: values * 2 for name, values in columns.items()} | {"value": [1, "lots"]}
        response = client.post("/push?bad_rows=true", json={"push_source_name": "events", "df": two_events})
    assert (response.json()["accepted"], response.json()["bad_rows"][0]["row_number"]) == (1, 2)


def test_event_id_hashes_are_stable_and_batch_independent():
    ids = ["1", "order-0001", "6f1c1b0e-8f0a-4c57-9d3e-0123456789ab", "é" * 20]
    hashes = hash_event_ids(pa.array(ids))
    assert hashes.tolist() == [-3994729092535627104, 6456296046722647275, -8210057280305969056, -8445685225491878263]
    assert np.array_equal([hash_event_ids(pa.array(ids)[index : index + 1])[0] for index in range(4)], hashes)
    ids += ["", "NULL", "na", " 7 ", "7.0", "x.0", "12345678", "a\n", "(not set)", "[object Object]"]
    assert list(map(hash_event_id, ids)) == hash_event_ids(pa.array(ids)).tolist()


def test_small_and_large_pushes_store_the_same_rows(store, monkeypatch):
    store.push([EVENT | {"device": "app", "seconds": 1.5}], properties="device", measures="seconds")
    events = [
        EVENT | {"user_id": user_id, "event_type": " View", "item": item, "value": value, "event_id": event_id}
        for user_id, item, value, event_id in [("7.0", None, 0.1, None), (" é'\\", "NULL", -1e99, "1")] * 2
    ]
    events.append(EVENT | {"device": '"web"', "seconds": 1e-7, "event_timestamp": "2024-02-29 23:59:59.999999-01:00"})
    query = "SELECT to_jsonb(p) - 'received_at' FROM tb_private.pushed_events AS p ORDER BY 1"
    with monkeypatch.context() as patch:
        patch.delattr(pushes, "_normalize_events")
        small_summary = store.push(events)
    small_rows = fetch_rows(store, query)
    with store.open_connection() as connection:
        connection.execute("DELETE FROM tb_private.pushed_events WHERE attributes ->> 'device' IS DISTINCT FROM 'app'")
    monkeypatch.setattr(small_pushes, "MAX_SMALL_ROW_COUNT", 0)
    assert (store.push(events), fetch_rows(store, query)) == (small_summary, small_rows)
    assert (small_summary.accepted, small_summary.deduplicated) == (4, 1)


def test_push_sees_settings_that_changed_since_the_last_push(store):
    store.push([EVENT])
    with store.open_connection() as connection:
        connection.execute("INSERT INTO tb_private.attributes VALUES ('device', 'property')")
        assert store.push([EVENT | {"device": "app"}]).ignored_columns == []
        store.push([EVENT])
        connection.execute("UPDATE tb_private.settings SET kept_from = '2024-03-01'")
        assert store.push([EVENT]).skipped == 1


@pytest.mark.parametrize("max_small_row_count", [0, 50])
def test_slightly_future_and_missing_times_mean_now(store, monkeypatch, max_small_row_count):
    monkeypatch.setattr(small_pushes, "MAX_SMALL_ROW_COUNT", max_small_row_count)
    now = datetime.now(UTC)
    events = [EVENT | {"item": str(lead), "event_timestamp": now + timedelta(seconds=lead)} for lead in (59, 3600)]
    store.push(events)
    assert store.push(events).deduplicated == 2
    store.push([{"user_id": "u", "event_type": "view", "item": "untimed"}])
    query = "SELECT item FROM tb.pending_events WHERE event_time BETWEEN %s AND now() ORDER BY 1"
    assert fetch_rows(store, query, [now]) == [("59",), ("untimed",)]
    with pytest.raises(LoadError, match="no column 'event_timestamp'"):
        store.push([{"user_id": "u", "event_type": "view", "item": "a", "zeitpunkt": "2024-02-29"}])


def test_push_over_the_size_limits_is_refused(store, monkeypatch):
    monkeypatch.setattr(push_validation, "MAX_PUSH_EVENTS", 2)
    monkeypatch.setattr(push_validation, "MAX_PUSH_BYTES", 500)
    [batch] = pa.Table.from_pylist([EVENT]).to_batches()
    endless_stream = pa.RecordBatchReader.from_batches(batch.schema, itertools.repeat(batch))
    for events in (itertools.repeat(EVENT), endless_stream, pd.DataFrame([EVENT] * 3), [EVENT | {"item": "a" * 500}]):
        with pytest.raises(LoadError, match="over the limit of 2 events"):
            store.push(events)
    assert store.push([EVENT] * 2).accepted == 2


def test_user_over_the_pending_limit_is_skipped(store, monkeypatch):
    monkeypatch.setattr(push_queries, "MAX_PENDING_EVENTS", 8192)
    bot_events = pd.DataFrame([EVENT | {"user_id": "bot"}] * 30_000)
    assert store.push(bot_events).accepted == 30_000
    summary = store.push([EVENT | {"user_id": "bot", "item": "b"}, EVENT])
    assert (summary.accepted, summary.skipped_rows) == (1, {pushes.OVER_LIMIT_REASON: 1})
