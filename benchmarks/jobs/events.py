"""Benchmarks loads with event ids, and pushes, in separate stores."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import duckdb
import pandas as pd

import tbstore
from benchmarks.harness import (
    UNDER_1_GB,
    BenchmarkContext,
    JobResult,
    Measurement,
    compare_measurements,
    run_isolated,
    vacuum_and_checkpoint,
)
from benchmarks.jobs.loading import measure_load

MAX_EVENT_ID_SLOWDOWN = 1.5
MIN_PUSHED_EVENTS_PER_SECOND = 50_000
PUSH_BATCH_SIZE = 10_000
PUSH_BATCH_COUNT = 20


def write_copy_with_event_ids(path: Path) -> Measurement:
    """Write a copy of the file with a UUID in each row, as most trackers send."""
    rows = f"read_csv('{path}', all_varchar = true)"
    duckdb.execute("SET enable_progress_bar = false")  # It would print among the results.
    duckdb.execute(f"COPY (SELECT *, uuid() AS event_id FROM {rows}) TO '{path.with_suffix('.ids')}' (FORMAT csv)")
    return Measurement()


def create_store(context: BenchmarkContext, name: str) -> BenchmarkContext:
    tbstore.connect(context.url).fetch_rows(f"CREATE DATABASE {name}")
    return replace(context, url=context.url.replace("/tbstore?", f"/{name}?"))


def measure_pushes(context: BenchmarkContext, with_ids: bool) -> Measurement:
    """Push events of the last day's users, with current timestamps, as a collector would."""
    import tbstore.events.pushes  # Exclude the lazy import from the timing.

    measurement = Measurement()
    store = tbstore.connect(context.url)
    sample = pd.read_csv(context.day_file, dtype={"user_id": str, "item": str}).drop(columns="time")
    event_count = PUSH_BATCH_SIZE * PUSH_BATCH_COUNT
    events = sample.sample(event_count, replace=True, random_state=0).reset_index(drop=True)
    events["event_timestamp"] = pd.date_range(end=pd.Timestamp.now("UTC"), periods=event_count, freq="us")
    if with_ids:
        events["event_id"] = [str(uuid.uuid4()) for _ in range(event_count)]
    initial_pending_count = store.status()["pushed_events"]
    with measurement.time_block():
        for start in range(0, event_count, PUSH_BATCH_SIZE):
            store.push(events[start : start + PUSH_BATCH_SIZE])
    measurement.output = [int(store.status()["pushed_events"] - initial_pending_count)]
    return measurement


def run_jobs(context: BenchmarkContext) -> Iterator[JobResult]:
    plain_bench = create_store(context, "plain")
    id_bench = create_store(context, "with_ids")
    for job, path in [
        ("Load a CSV with event ids", context.history_file),
        ("Load one more day with ids", context.day_file),
    ]:
        run_isolated(write_copy_with_event_ids, path)
        baseline_load = run_isolated(measure_load, plain_bench, path)
        vacuum_and_checkpoint(plain_bench)
        tbstore_load = run_isolated(measure_load, id_bench, path.with_suffix(".ids"), "event_id")
        vacuum_and_checkpoint(id_bench)
        path.with_suffix(".ids").unlink()
        yield compare_measurements(
            job,
            "the same load without ids",
            1 / MAX_EVENT_ID_SLOWDOWN,
            tbstore_load,
            baseline_load,
            additional_targets=[UNDER_1_GB],
        )
    event_count = PUSH_BATCH_SIZE * PUSH_BATCH_COUNT
    target_measurement = Measurement(event_count / MIN_PUSHED_EVENTS_PER_SECOND, [event_count])
    for job, has_ids in [("Push batches of 10,000 events", False), ("Push batches of 10,000 events with ids", True)]:
        push_measurement = run_isolated(measure_pushes, id_bench, has_ids)
        yield compare_measurements(
            job,
            f"{MIN_PUSHED_EVENTS_PER_SECOND:,} events a second",
            1,
            push_measurement,
            target_measurement,
            additional_targets=[UNDER_1_GB],
        )
    for name in ("plain", "with_ids"):
        tbstore.connect(context.url).fetch_rows(f"DROP DATABASE {name}")
