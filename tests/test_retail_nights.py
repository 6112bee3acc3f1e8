"""Online Retail, loaded daily with overlaps, shards, late rows and pushes, gives the same results as one load."""

import os
import random

import pandas as pd
import pytest
from support import assert_close, fetch_rows, fetch_sql_features

CONFIG = """
[sources.shop]
files = "exports"
on_overlap = "{on_overlap}"
user = "CustomerID"
time = "InvoiceDate"
item = "StockCode"
event = "if(Quantity > 0, 'purchase', 'return')"
value = "Quantity * UnitPrice"
"""
DAY_COUNT = 14


def plan_daily_input(generator, rows, previous_rows, late_rows):
    """Return one run's files, the rows to push, and the rows that arrive one run late."""
    kind = generator.choice(["overlapping export", "shards", "late rows", "pushes"])
    if kind == "overlapping export" or not len(previous_rows):
        repeated_rows = previous_rows[generator.randrange(len(previous_rows) + 1) :]
        return [pd.concat([repeated_rows, rows]), late_rows], None, rows[:0]
    if kind == "shards":
        return [rows[0::3], rows[1::3], pd.concat([late_rows, rows[2::3]])], None, rows[:0]
    is_pushed = rows["CustomerID"].isin(generator.sample(sorted(rows["CustomerID"].dropna().unique()), 3))
    if kind == "pushes":
        return [pd.concat([late_rows, rows[~is_pushed]])], rows[is_pushed], rows[:0]
    is_late = rows.index.isin(generator.sample(list(rows.index), 10))
    return [pd.concat([late_rows, rows[~is_late]])], None, rows[is_late]


def convert_to_events(rows):
    quantities = rows["Quantity"].astype(float)
    return pd.DataFrame(
        {
            "user_id": rows["CustomerID"],
            "event_type": quantities.map(lambda quantity: "purchase" if quantity > 0 else "return"),
            "item": rows["StockCode"],
            "value": quantities * rows["UnitPrice"].astype(float),
            "event_timestamp": rows["InvoiceDate"],
        }
    )


def run_daily_loads(store, directory, day_paths, on_overlap, seed):
    generator = random.Random(seed)
    config_path = directory / "tbstore.toml"
    config_path.write_text(CONFIG.format(on_overlap=on_overlap))
    (directory / "exports").mkdir()
    days = [pd.read_csv(path, dtype=str, keep_default_na=False, na_values=[""]) for path in day_paths]
    late_rows = previous_rows = days[0][:0]
    retry = None
    for run_index, rows in enumerate([*days, None]):
        files, pushed, next_late_rows = (
            ([late_rows], None, None) if rows is None else plan_daily_input(generator, rows, previous_rows, late_rows)
        )
        for index, file_rows in enumerate(file_rows for file_rows in files if len(file_rows)):
            path = directory / f"exports/{run_index:03}-{index}.csv"
            file_rows.to_csv(path, index=False)
            os.utime(path, (0, 0))
        for events in (retry, pushed, pushed):
            if events is not None:
                store.push(convert_to_events(events))
        store.run(config_path)
        if rows is not None:
            # The next export can repeat these. Rows that were pushed or are yet to come are in no export.
            excluded = next_late_rows if pushed is None else pushed
            previous_rows = rows.drop(excluded.index)
            late_rows = next_late_rows
            retry = pushed


def read_results(store):
    counts = fetch_rows(store, "SELECT user_id, event_type, item, day, events, value FROM tb.daily_counts")
    return {row[:4]: {"events": row[4], "value": row[5]} for row in counts}, fetch_sql_features(store, "tb.features")


@pytest.mark.parametrize("on_overlap", ["add", "replace"])
def test_irregular_daily_loads_equal_single_load(store, new_store, data_set, tmp_path, on_overlap):
    """TBSTORE_ALL_NIGHTS=1 runs it on the whole year."""
    day_paths = sorted((data_set("online_retail") / "by-day").glob("*.csv"))
    day_paths = day_paths if os.environ.get("TBSTORE_ALL_NIGHTS") else day_paths[-DAY_COUNT:]
    run_daily_loads(store, tmp_path, day_paths, on_overlap, seed=on_overlap)
    with new_store() as reference_store:
        columns = {"user": "CustomerID", "time": "InvoiceDate", "item": "StockCode", "value": "Quantity * UnitPrice"}
        reference_store.load(day_paths, event_type="purchase", where="Quantity > 0", **columns)
        reference_store.load(day_paths, event_type="return", where="Quantity < 0", **columns)
        assert reference_store.refresh() == store.status()["published_day"]
        for actual, expected in zip(read_results(store), read_results(reference_store), strict=True):
            assert_close(actual, expected)
