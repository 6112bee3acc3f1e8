"""Polars and Arrow frames follow the same rules as files, in loads and in pushes."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import fetch_counts, fetch_rows

from tbstore.errors import LoadError
from tbstore.events.readers import frames

LONG_ITEM = "an item that does not fit inline in a string view"
EVENTS = pl.DataFrame(
    {
        "user_id": ["007", "007", None, "8"],
        "event_type": pl.Series(["View", "view", "view", "buy"], dtype=pl.Categorical),
        "item": [LONG_ITEM, LONG_ITEM, "a", None],
        "value": pl.Series([Decimal("1.50"), Decimal("1.25"), None, None], dtype=pl.Decimal(10, 2)),
        "event_timestamp": [datetime(2024, 1, 1, hour) for hour in (10, 11, 12, 23)],
    }
)
EXPECTED_COUNTS = [
    ("007", "view", LONG_ITEM, date(2024, 1, 1), 2, 2.75),
    ("8", "buy", "(none)", date(2024, 1, 1), 1, 0),
]
CONVERTERS = {
    "polars": lambda frame: frame,
    "polars lazy": pl.DataFrame.lazy,
    "arrow table": pa.table,
    "arrow batch": lambda frame: frame.to_arrow().combine_chunks().to_batches()[0],
    "arrow reader": lambda frame: pa.table(frame).to_reader(max_chunksize=1),
}


def load_and_push(store, create_frame):
    """Return the counts of a dry run of the load, after checking that a push stores the same."""
    preview = store.load(create_frame(), dry_run=True).first_counts
    store.push(create_frame())
    store.refresh()
    counts = fetch_counts(store)
    assert sorted(tuple(row.values()) for row in preview) == sorted(counts)
    return counts


@pytest.mark.parametrize("kind", CONVERTERS)
def test_frame_gives_expected_counts(store, monkeypatch, kind):
    monkeypatch.setattr(frames, "ROW_GROUP_SIZE", 3)
    assert load_and_push(store, lambda: CONVERTERS[kind](EVENTS)) == EXPECTED_COUNTS


@pytest.mark.parametrize(
    ("times", "expected_day"),
    [
        (pl.Series([datetime(2024, 1, 1, 23)], dtype=pl.Datetime("ns")), 1),
        (pl.Series([datetime(2024, 1, 1, 23, tzinfo=UTC)], dtype=pl.Datetime("ms", "UTC")), 2),
        (pl.Series([datetime(2024, 1, 1, 10)], dtype=pl.Datetime("ns")).dt.replace_time_zone("America/New_York"), 2),
        (pl.Series([date(2024, 1, 1)]), 1),
        (pl.Series(["2024-01-01T23:00Z"]), 2),
    ],
    ids=["naive", "utc", "zoned", "date", "string"],
)
def test_frame_times_use_store_time_zone(store, times, expected_day):
    store.init(timezone="Asia/Tokyo")
    [count] = load_and_push(store, lambda: EVENTS[:1].with_columns(event_timestamp=times))
    assert count[3] == date(2024, 1, expected_day)


def test_float_ids_are_normalized_or_rejected(store):
    frame = EVENTS.with_columns(user_id=pl.Series([17850.0, None, float("nan"), 8845298781299428018.0]))
    with pytest.raises(LoadError, match=r"row 4, column user_id: .* lost digits"):
        store.load(frame)
    with pytest.raises(LoadError, match=r"Event 4 of the push .* lost digits"):
        store.push(frame)
    assert [count[0] for count in load_and_push(store, lambda: frame[:3])] == ["17850"]


def test_null_enum_and_wide_decimal_columns_load(store):
    frame = EVENTS[:1].with_columns(item=None, event_type=pl.Series(["buy"], dtype=pl.Enum(["view", "buy"])))
    table = pa.table(frame.drop("value")).append_column("value", pa.array([Decimal("1.5")], pa.decimal256(50, 2)))
    assert load_and_push(store, lambda: table) == [("007", "buy", "(none)", date(2024, 1, 1), 1, 1.5)]


def test_nested_columns_load(store):
    items = [[{"sku": LONG_ITEM}, {"sku": "b"}]]
    frame = pl.DataFrame({"user": ["ann"], "day": [date(2024, 1, 1)], "items": items})
    store.load(frame, unnest="items", item="items.sku")
    assert [count[2] for count in fetch_counts(store)] == [LONG_ITEM, "b"]


def test_empty_frames_store_nothing(store):
    for frame in (EVENTS.clear(), EVENTS.clear().lazy(), pa.table(EVENTS).schema.empty_table()):
        assert store.load(frame).events == 0
        assert store.push(frame).accepted == 0
    assert store.push(pl.DataFrame()).accepted == 0
    for frame in (pl.DataFrame(), pd.DataFrame()):
        with pytest.raises(LoadError, match="has no columns"):
            store.load(frame)
    assert fetch_rows(store, "SELECT count(*) FROM tb.loads") == [(0,)]


def test_series_is_not_loaded_as_frame(store, file):
    with pytest.raises(LoadError, match="Series cannot be read as a table"):
        store.load(EVENTS["user_id"])
    assert store.load(pd.Series([file("user,day\nann,2024-01-01\n")])).events == 1


def test_repeated_frame_is_deduplicated_and_repr_shows_summary(store):
    assert repr(store.load(EVENTS)).startswith("Load 1: 3 events, 2 users")
    assert "already loaded" in repr(store.load(EVENTS.lazy()))
    store.push(EVENTS)
    assert repr(store.push(pa.table(EVENTS))).startswith("Accepted 0 events, and deduplicated 3.")
