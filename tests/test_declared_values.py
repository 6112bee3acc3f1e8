"""The values of declared features, against an independent reference."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from declared_reference import CHANGE_COLUMNS, compute_view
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
from support import DAY, fetch_rows, find_tables_containing, subtract_days

from tbstore import TbstoreError
from tbstore.features.offline import bulk
from tbstore.features.views.catalogue import read_declared_views

ALL_VIEWS = [define_view(name, FEATURES, keys) for name, keys in KEYS_BY_VIEW.items()]
SPEND = {"spend": {"function": "sum", "column": "value", "windows": ["1d", "all"]}}


def assert_views_match(store, events, day, known_at=None, names=KEYS_BY_VIEW):
    for name in names:
        keys = KEYS_BY_VIEW[name]
        call = f"{name}_at(%s)" if known_at is None else f"{name}_at(%s, known_at => %s)"
        actual = fetch_view(store, call, keys, [day] if known_at is None else [day, known_at])
        assert_equal_rows(actual, compute_view(add_categories(events), keys, FEATURES, day, FILTERS))


def read_last_change_time(store):
    return fetch_rows(store, "SELECT last_change_at FROM tb.settings")[0][0]


def build_events(*rows):
    events = pd.DataFrame(rows, columns=["user_id", "item", "age", "value"])
    return events.assign(event_type="buy", time=events.pop("age").map(subtract_days))


def test_new_definitions_cover_stored_history(store, tmp_path):
    events = generate_events(1)
    store.load(events, **LOAD_OPTIONS)
    load_categories(store, tmp_path)
    store.apply_definitions(ALL_VIEWS)
    assert fetch_view(store, "by_user") == {}

    store.refresh(DAY)
    assert_views_match(store, events, DAY)
    assert_views_match(store, events, subtract_days(29), read_last_change_time(store))
    for day in (subtract_days(70), subtract_days(7), DAY + timedelta(days=40)):
        assert_views_match(store, events, day, names=["by_user"])
    for name, keys in KEYS_BY_VIEW.items():
        assert fetch_view(store, name, keys) == fetch_view(store, f"{name}_at('{DAY}')", keys)


def assert_rollups_equal_counts(store):
    for name, keys in KEYS_BY_VIEW.items():
        for day in (subtract_days(8), DAY + timedelta(days=1)):
            expected = fetch_view(store, f"{name}_at('{day}', known_at => null)", keys)
            assert_equal_rows(fetch_view(store, f"{name}_at('{day}')", keys), expected)


def test_rollups_follow_every_kind_of_change(store, tmp_path):
    events = generate_events(2)
    history = events[events["time"] < pd.Timestamp(subtract_days(1))]
    store.load(history, **LOAD_OPTIONS)
    store.apply_definitions(ALL_VIEWS)
    load_categories(store, tmp_path)
    first_known_at = read_last_change_time(store)

    store.load(events.drop(history.index), **LOAD_OPTIONS)
    assert_rollups_equal_counts(store)

    late_events = generate_events(3, 12, ages=(2, 90)).replace({"u2": "new"})
    late_load = store.load(late_events, **LOAD_OPTIONS, source="late")
    is_corrected = events["time"].dt.date == subtract_days(30)
    correction = events[is_corrected][2:].assign(value=7.0)
    store.load(correction, **LOAD_OPTIONS, replace=True, force=True)
    assert_rollups_equal_counts(store)

    store.unload(late_load.load_id)
    store.erase("u1")
    assert_rollups_equal_counts(store)
    replaced_types = is_corrected & events["event_type"].isin(correction["event_type"])
    assert_views_match(store, pd.concat([events[~replaced_types], correction]).query("user_id != 'u1'"), DAY)
    assert_views_match(store, history.query("user_id != 'u1'"), DAY, first_known_at, ["by_user", "by_item"])


def test_small_window_is_exact_after_huge_value(store):
    store.load(build_events(("u", "a", 9, 1e30), ("u", "a", 3, 0.1), ("u", "b", 2, 5.1), ("u", "c", 2, -5.1)))
    store.apply_definitions(define_view("spending", SPEND))
    store.load(build_events(("u", "a", 1, 0.01)))
    days = "generate_series(%s::date - 2, %s, '1 day') AS day, tb_features.spending_at(day::date)"
    assert fetch_rows(store, f"SELECT spend_1d FROM {days} ORDER BY day", [DAY, DAY]) == [(0.1,), (0,), (0.01,)]


def test_active_days_reproduce_the_nine_features(store):
    store.load(generate_events(4), time="time")
    features = {
        "frequency": {"event_type": "buy", "function": "active_days", "windows": ["56d"], "change": True},
        "intensity": {"event_type": "buy", "function": "active_days", "windows": ["56d"], "half_life": "1d"},
        "recency": {"event_type": "buy", "function": "days_since_last"},
    }
    store.apply_definitions(define_view("nine", features, ("user_id", "item")))
    change = ", ".join(CHANGE_COLUMNS)
    expected = fetch_rows(
        store,
        f"SELECT user_id, item, frequency, {change}, intensity, recency FROM tb.features_at(%s, decay => 2) "
        "WHERE event_type = 'buy'",
        [DAY],
    )
    actual = fetch_view(store, f"nine_at('{DAY}') WHERE frequency_56d > 0", ("user_id", "item"))
    assert len(actual) == len(expected) > 10
    for user_id, item, *values in expected:
        assert list(actual[user_id, item].values()) == pytest.approx(values, rel=1e-12)


def test_erasure_leaves_no_id_or_item_in_rollups(store):
    store.load(build_events(("person-1", "rare-item", 3, 1), ("person-1", "a", 2, 2), ("other", "a", 1, 4)))
    items = {"items": {"function": "top_k", "column": "item"}}
    store.apply_definitions([define_view("by_user", items), define_view("by_item", SPEND, ("item",))])
    store.erase("person-1")
    assert find_tables_containing(store, "person-1") | find_tables_containing(store, "rare-item") == set()
    assert fetch_view(store, f"by_item_at('{DAY}')", ("item",)) == {("a",): {"spend_1d": 4, "spend_all": 4}}


def test_retention_prunes_rollups_and_keeps_the_longest_window(store):
    rows = [("active", "a", age, 1) for age in range(1, 200)]
    store.load(build_events(("lapsed", "old-item", 190, 5), *rows))
    features = {"spend": {"function": "sum", "windows": ["90d"]}, "latest": {"function": "last", "column": "item"}}
    store.apply_definitions(define_view("spending", features))
    store.init(keep_days=56)
    store.refresh()
    assert store.prune().isoformat() == "2023-12-01"

    expected = {("active",): {"spend_90d": 90, "latest": "a"}, ("lapsed",): {"spend_90d": 0, "latest": None}}
    assert fetch_view(store, "spending") == fetch_view(store, f"spending_at('{DAY}', null)") == expected
    assert not any("spending" in table for table in find_tables_containing(store, "old-item"))
    with pytest.raises(TbstoreError, match="those before 2023-12-01 have been pruned"):
        fetch_view(store, "spending_at('2024-02-01')")


def test_online_retail_with_invoice_as_property(store, data_set):
    files = sorted((data_set("online_retail") / "by-day").glob("2011-1*.csv"))
    columns = {"user": "CustomerID", "time": "InvoiceDate", "item": "StockCode", "value": "Quantity * UnitPrice"}
    store.load(files, **columns, event_type="purchase", where="Quantity > 0", property="order_id=InvoiceNo")
    features = {
        "spend": {"function": "sum", "column": "value", "windows": ["30d"]},
        "orders": {"function": "count_distinct", "column": "order_id", "windows": ["30d"]},
        "largest_line": {"function": "max", "column": "value", "windows": ["30d"]},
        "basket": {"expression": "spend_30d / orders_30d"},
    }
    store.apply_definitions(define_view("spending", features))

    log = pd.concat(pd.read_csv(file, dtype={"CustomerID": "Int64"}, parse_dates=["InvoiceDate"]) for file in files)
    log = log.query("Quantity > 0 and CustomerID.notna() and InvoiceDate < '2011-12-01'")
    log = log.assign(value=log["Quantity"] * log["UnitPrice"], InvoiceNo=log["InvoiceNo"].astype(str))
    expected = {
        (str(user),): {"spend_30d": 0, "orders_30d": 0, "largest_line_30d": None, "basket": None}
        for user in log["CustomerID"]
    }
    for user, lines in log.query("InvoiceDate >= '2011-11-01'").groupby("CustomerID"):
        spend, orders = lines["value"].sum(), lines["InvoiceNo"].nunique()
        values = (spend, orders, lines["value"].max(), spend / orders)
        expected[str(user),] = dict(zip(expected[str(user),], values, strict=True))
    assert len(expected) > 2000
    assert_equal_rows(fetch_view(store, "spending_at('2011-12-01')"), expected)


def test_bulk_read_equals_sql(store, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH_SIZE", 2)
    store.load(build_events(("a\\\"'", "x", 3, 1), ("é\t😀", "x", 2, 2), ("é\t😀", "x", 1, 4)))
    store.apply_definitions(define_view("spending", SPEND))
    user_ids = ["é\t😀", "unknown", "a\\\"'", "é\t😀", "é\t😀"]
    days = np.array([DAY, DAY, DAY, subtract_days(1), subtract_days(2)], "datetime64[D]")
    with store.database.open_snapshot() as snapshot:
        view = read_declared_views(snapshot)["spending"]
        for known_at in (None, read_last_change_time(store)):
            rows = bulk.read_view_rows(snapshot, view, ["spend_all"], [user_ids], days, known_at)
            assert rows.to_pydict() == {"spend_all": [6, None, 1, 2, None]}


def test_decayed_mean_of_old_events_is_not_null(store):
    store.load(build_events(("u", "a", 1300, 9), ("u", "a", 1301, 3)))
    store.apply_definitions(define_view("spending", {"typical": {"function": "mean", "half_life": "1d"}}))
    for arguments in (f"'{DAY}'", f"'{DAY}', null"):
        assert fetch_view(store, f"spending_at({arguments})") == {("u",): {"typical": 7}}


def test_name_of_both_a_property_and_an_attribute_must_be_qualified(store):
    store.load(build_events(("u", "a", 1, 1)).assign(tier="basic"), property="tier")
    store.load_users(pd.DataFrame({"user_id": ["u"], "valid_from": "2020-01-01", "tier": "gold"}))
    with pytest.raises(TbstoreError, match=r"Write event\.tier or user\.tier"):
        store.apply_definitions(define_view("tiers", {"gold": {"function": "count", "where": "tier = 'gold'"}}))
    features = {f"{owner}_tier": {"function": "last", "column": f"{owner}.tier"} for owner in ("event", "user")}
    store.apply_definitions(define_view("tiers", features, ("user_id", "tier")))
    expected = {("u", "basic"): {"event_tier": "basic", "user_tier": "gold"}}
    assert fetch_view(store, f"tiers_at('{DAY}')", ("user_id", "tier")) == expected
