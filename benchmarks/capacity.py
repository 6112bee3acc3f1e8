"""Measure the disk space and the time that a store needs per simulated user and per event."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tbstore
from benchmarks.data import HISTORY_DAYS, SIZES, write_event_files
from tbstore.cli.output import print_records
from tbstore.simulate.shop import Simulation

CAMPAIGN_COUNT = 10
LISTED_TABLE_COUNT = 7
TABLE_SIZES = """
SELECT coalesce(pg_partition_root(oid), oid)::regclass::text, sum(pg_total_relation_size(oid))::bigint FROM pg_class
WHERE relnamespace::regnamespace::text IN ('tb', 'tb_private') AND relkind IN ('r', 'm') GROUP BY 1 ORDER BY 2 DESC
"""


def _time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_capacity(directory: Path, size: str) -> list[dict[str, object]]:
    """Build a store of `size` in `directory`, and return each step's seconds and the largest tables' bytes."""
    history_file = directory / "history.csv"
    day_file = directory / "day.csv"
    simulation = Simulation(*SIZES[size], days=HISTORY_DAYS + 1, seed=1, keywords=False)
    write_event_files(simulation, history_file, day_file)
    store = tbstore.connect(directory / "store")
    try:
        seconds_by_step = {"first load": _time_call(lambda: store.load(history_file))}
        store.refresh()
        seconds_by_step["one more day"] = _time_call(lambda: store.load(day_file))
        seconds_by_step["refresh"] = _time_call(store.refresh)
        store.add_campaigns(top_items=CAMPAIGN_COUNT, event_type="purchase")
        seconds_by_step[f"train {CAMPAIGN_COUNT} campaigns"] = _time_call(store.train)
        seconds_by_step["refresh and score"] = _time_call(store.refresh)
        status = store.status()
        table_sizes = store.fetch_rows(TABLE_SIZES).values
    finally:
        store.stop()

    user_count = status["users"]
    event_count = status["events"]
    totals = [
        ("users", "count", user_count),
        ("events", "count", event_count),
        *((step, "seconds", seconds) for step, seconds in seconds_by_step.items()),
        ("all tables", "bytes", sum(byte_count for _, byte_count in table_sizes)),
        *((table, "bytes", byte_count) for table, byte_count in table_sizes[:LISTED_TABLE_COUNT]),
    ]
    return [
        {"what": name, "unit": unit, "all": total, "per user": total / user_count, "per event": total / event_count}
        for name, unit, total in totals
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.capacity", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="large")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tbstore-") as directory:
        print_records(measure_capacity(Path(directory), arguments.size), "table")


if __name__ == "__main__":
    main()
