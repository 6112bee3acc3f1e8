"""The values of real-time views, against an independent reference."""

from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from declared_reference import compute_view
from declared_support import (
    FEATURES,
    FILTERS,
    KEYS_BY_VIEW,
    LOAD_OPTIONS,
    add_categories,
    assert_equal_rows,
    define_view,
    fetch_view,
    generate_events,
    load_categories,
)
from support import DAY, fetch_rows

from tbstore import TbstoreError

REALTIME_FEATURES = FEATURES | {
    "clicks": {"function": "count", "windows": ["30m", "1h", "36h"]},
    "earlier": {"function": "sum", "column": "value", "windows": ["1h", "1d"], "offset": "12h"},
    "heat": {"function": "count", "half_life": "6h"},
    "days": {"function": "active_days", "windows": ["36h", "7d"]},
    "idle": {"function": "seconds_since_last", "event_type": "view"},
}
CARTS = {"carts": {"event_type": "cart", "function": "count", "windows": ["30m", "1d"]}}


def push_events(store, events):
    return store.push(events.rename(columns={"time": "event_timestamp"}))


def read_clock(store):
    return fetch_rows(store, "SELECT clock_timestamp()")[0][0]


def test_loaded_and_pushed_events_match_the_reference(store, tmp_path):
    events = generate_events(5, ages=(0, 1, 2, 7, 8, 28, 29, 30, 57))
    events.loc[events["user_id"] == "u2", "item"] = "e"
    is_pushed = (events.index % 2 == 0) | (events["user_id"] == "u2")  # Out of order, with a new user and a new item.
    store.init(timezone="CET")
    store.load(events[~is_pushed], **LOAD_OPTIONS, keep_events=True)
    load_categories(store, tmp_path)
    views = [define_view(name, REALTIME_FEATURES, keys, realtime=True) for name, keys in KEYS_BY_VIEW.items()]
    store.apply_definitions(views)
    before_push = read_clock(store)
    push_events(store, events[is_pushed])
    after_push = read_clock(store)

    def assert_views_match(time, expected_events, known_at=None, names=KEYS_BY_VIEW):
        for name in names:
            keys = KEYS_BY_VIEW[name]
            call = f"{name}_at('{time}'" + (f", '{known_at}')" if known_at else ")")
            expected = compute_view(add_categories(expected_events), keys, REALTIME_FEATURES, time, FILTERS)
            assert_equal_rows(fetch_view(store, call, keys), expected)

    noon = pd.Timestamp(DAY) + pd.Timedelta(hours=12)  # Some events are at that moment, and some 36 hours earlier.
    assert_views_match(noon, events)
    assert_views_match(noon - pd.Timedelta(hours=11), events, after_push, ["by_user", "by_item"])
    store.refresh(DAY)
    assert fetch_rows(store, "SELECT count(*) FROM tb.pending_events") == [(0,)]
    assert_views_match(noon + pd.Timedelta(microseconds=1), events, names=["by_user", "by_store"])
    assert_views_match(noon, events, after_push)
    assert_views_match(noon, events[~is_pushed], before_push, ["by_user"])


def build_carts(*times):
    return pd.DataFrame({"user_id": "u", "event_type": "cart", "item": "a", "time": times, "event_id": map(str, times)})


def test_pushed_event_is_in_the_next_read(store):
    store.apply_definitions(define_view("live", CARTS, realtime=True))
    assert fetch_view(store, "live") == {}
    now = datetime.now(UTC)
    push_events(store, build_carts(now, now - timedelta(minutes=31)))
    assert fetch_view(store, "live") == {("u",): {"carts_30m": 1, "carts_1d": 2}}
    assert fetch_view(store, "live_at(now() + interval '30 minutes')")["u",]["carts_30m"] == 0
    assert fetch_rows(store, "SELECT count(*) FROM tb.recent_events") == [(2,)]


def test_event_in_a_push_and_a_file_counts_once(store):
    store.apply_definitions(define_view("live", CARTS, realtime=True))
    carts = build_carts(*pd.date_range(f"{DAY} 10:00", periods=3, freq="min"))
    counts_by_time = {}

    def assert_cart_count(expected_count):
        counts_by_time[read_clock(store)] = expected_count
        assert fetch_view(store, f"live_at('{DAY} 10:10')")["u",]["carts_30m"] == expected_count
        for known_at, count in counts_by_time.items():
            assert fetch_view(store, f"live_at('{DAY} 10:10', '{known_at}')")["u",]["carts_30m"] == count

    push_events(store, carts[:2])
    assert_cart_count(2)
    load = store.load(carts[1:], event_id="event_id", keep_events=True)
    assert_cart_count(3)
    store.unload(load.load_id)
    assert_cart_count(2)
    store.load(carts, event_id="event_id", keep_events=True)
    assert_cart_count(3)
    store.refresh(DAY + timedelta(days=1))
    assert_cart_count(3)


def test_window_that_splits_events_without_times_fails(store):
    store.load(build_carts(f"{DAY} 10:00", f"{DAY} 11:00").drop(columns="event_id"))
    store.apply_definitions(define_view("live", CARTS, realtime=True))
    assert fetch_view(store, f"live_at('{DAY} 12:00')") == {("u",): {"carts_30m": 0, "carts_1d": 2}}
    for arguments in (f"'{DAY} 11:10'", f"'{DAY} 11:10', now()", f"'{DAY} 10:10'"):
        with pytest.raises(TbstoreError, match=f"times of events on {DAY}, which were loaded without them"):
            fetch_view(store, f"live_at({arguments})")
