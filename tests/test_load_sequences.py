"""What a load stores by default about the single events of a daily count."""

import pandas as pd
import pytest
from declared_reference import compute_view
from declared_support import assert_equal_rows, define_view, fetch_view, generate_events
from support import DAY, fetch_rows, subtract_days

from tbstore.errors import LoadError, TbstoreError
from tbstore.events import pipeline
from tbstore.events.staging import sorting

FEATURES = {
    "smallest": {"function": "min", "column": "value", "windows": ["7d"]},
    "largest": {"function": "max", "column": "value", "windows": ["7d"]},
    "latest": {"function": "last", "column": "value", "windows": ["7d"]},
    "large": {"function": "count", "where": "value > 2", "windows": ["7d"]},
}
RECENT = {"events": {"function": "count", "windows": ["30m"]}, "spend": {"function": "sum", "windows": ["30m"]}}
EVENT_DAY = subtract_days(1)


def build_purchases(*values, **columns):
    """Return purchases of one item on EVENT_DAY, at 10:00, 11:00 and so on."""
    times = pd.date_range(f"{EVENT_DAY} 10:00", periods=len(values), freq="h")
    return pd.DataFrame({"user_id": "u", "event_type": "buy", "item": "a", "time": times, "value": values, **columns})


def read_features(store):
    return tuple(fetch_view(store, f"amounts_at('{DAY}')")["u",].values())


def count_sequences(store):
    return fetch_rows(store, "SELECT count(event_sequence) FROM tb.count_history WHERE is_current")[0][0]


@pytest.mark.parametrize("max_in_memory_bytes", [0, sorting.MAX_IN_MEMORY_BYTES])
def test_plain_load_matches_the_reference(store, monkeypatch, max_in_memory_bytes):
    monkeypatch.setattr(sorting, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    monkeypatch.setattr(pipeline, "BATCH_ROW_COUNT", 40)
    events = generate_events(5, 300, ages=(0, 1, 2))[["user_id", "event_type", "item", "time", "value"]]
    events = events.assign(value=events["value"].where(events["event_type"] != "view", 0))
    events["time"] += pd.to_timedelta(events.index, "us")
    store.load(events)
    keys = ("user_id", "item")
    store.apply_definitions(define_view("amounts", FEATURES, keys))
    expected = compute_view(events, keys, FEATURES, DAY, {"value > 2": lambda rows: rows["value"] > 2})
    assert_equal_rows(fetch_view(store, f"amounts_at('{DAY}')", keys), expected)
    assert fetch_rows(store, "SELECT * FROM tb.events") == []


def test_only_varied_counts_store_their_rows(store):
    store.apply_definitions(define_view("amounts", FEATURES))
    store.load(build_purchases(1.0, 2.0, quantity=[1, 2]), count="quantity")
    assert count_sequences(store) == 0
    store.load(build_purchases(0.1, 0.1, 0.1, item="b"), source="rounded")  # Their mean is not 0.1.
    assert read_features(store)[0] == 0.1
    store.load(build_purchases(9.0, 0.0, item="c", quantity=[3, 2]), count="quantity", source="varied")
    assert read_features(store)[1::2] == (3, 3)


def test_replace_corrects_single_values_of_equal_sum(store):
    store.apply_definitions(define_view("amounts", FEATURES))
    store.load(build_purchases(2.0, 2.0))
    for first, last in [(1.0, 3.0), (3.0, 1.0), (0.0, 4.0), (2.0, 2.0)]:
        corrected = store.load(build_purchases(first, last, note=f"{first}"), replace=True)
        assert corrected.replaced_events == 2
        assert read_features(store)[:3] == (min(first, last), max(first, last), last)
        repeated = store.load(build_purchases(first, last, note="again"), replace=True)
        assert (repeated.replaced_events, repeated.duplicate_events) == (0, 2)


def test_split_count_keeps_its_order(store):
    store.apply_definitions(define_view("amounts", FEATURES))
    purchases = build_purchases(4.0, 1.0, 2.0, 3.0, id=list("wxyz"))
    store.load(purchases, event_id="id")
    moved = purchases[3:].assign(time=pd.Timestamp(subtract_days(2)))
    store.load(moved, event_id="id", replace=True)
    assert read_features(store) == (1, 4, 2, 2)
    assert fetch_rows(store, "SELECT count(*), count(event_time) FROM tb.events") == [(4, 0)]


@pytest.mark.parametrize("options", [{}, {"event_id": "id"}])
def test_real_time_view_gets_the_times_of_every_load(store, options):
    call = f"recent_at('{EVENT_DAY} 10:10')"
    purchases = build_purchases(5.0, 5.0, id=["x", "y"])
    store.load(purchases, **options)
    store.apply_definitions(define_view("recent", RECENT, realtime=True))
    with pytest.raises(TbstoreError, match="loaded without them"):
        fetch_view(store, call)
    store.load(purchases, **options, keep_events=True, replace=True)
    store.load(build_purchases(2.0, 2.0, id=["v", "w"], item="b"), **options, source="other")
    store.load(build_purchases(0.0, 0.0, id=["s", "t"], item="c"), **options, source="no values")
    assert fetch_view(store, call) == {("u",): {"events_30m": 3, "spend_30m": 7}}


def test_dry_run_refuses_a_daily_count_that_overflows(store):
    with pytest.raises(LoadError, match="over 2,147,483,647 events"):
        store.load(build_purchases(0, 0, quantity=2_000_000_000), count="quantity", dry_run=True)
