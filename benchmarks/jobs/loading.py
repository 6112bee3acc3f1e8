"""Benchmarks the initial load, an incremental load of one day, and the refresh that publishes that day."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import psycopg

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
from benchmarks.peer_sql import FEATURE_COLUMNS, build_features_query, build_packed_query

CHECKSUM_QUERY = """
SELECT count(*), sum(events * weight), sum(value * weight)
FROM {}, abs(hashtext(concat(user_id, event_type, item, day))::float8) AS weight
"""
PEER_TABLES = """
CREATE TABLE IF NOT EXISTS daily_counts (
    user_id text, event_type text, item text, day date, events integer, value float8, last_event_at timestamptz,
    PRIMARY KEY (user_id, event_type, item, day)
);
CREATE TABLE IF NOT EXISTS first_days (user_id text PRIMARY KEY, first_day date);
CREATE TEMPORARY TABLE staged (user_id text, time timestamp, event_type text, item text, value float8);
"""
PEER_MERGE = """
ANALYZE staged;
INSERT INTO daily_counts AS old
SELECT user_id, event_type, item, time::date, count(*), sum(value), max(time) FROM staged GROUP BY 1, 2, 3, 4
ON CONFLICT (user_id, event_type, item, day) DO UPDATE SET events = old.events + excluded.events,
    value = old.value + excluded.value, last_event_at = greatest(old.last_event_at, excluded.last_event_at);
INSERT INTO first_days AS old SELECT user_id, min(time)::date FROM staged GROUP BY 1
ON CONFLICT (user_id) DO UPDATE SET first_day = excluded.first_day WHERE excluded.first_day < old.first_day;
CREATE INDEX IF NOT EXISTS counts_by_item ON daily_counts (item, event_type, day) INCLUDE (user_id);
"""


def measure_load(context: BenchmarkContext, path: Path, event_id: str | None = None) -> Measurement:
    import tbstore.events.load  # Exclude the lazy import from the timing.

    measurement = Measurement()
    store = tbstore.connect(context.url)
    with measurement.time_block():
        store.load(path, event_id=event_id)
    [measurement.output] = store.fetch_rows(CHECKSUM_QUERY.format("tb.daily_counts")).values
    return measurement


def measure_peer_load(context: BenchmarkContext, path: Path) -> Measurement:
    measurement = Measurement()
    with measurement.time_block(), psycopg.connect(context.peer_url) as connection, path.open("rb") as file:
        connection.execute(PEER_TABLES)
        with connection.cursor().copy("COPY staged FROM STDIN (FORMAT csv, HEADER)") as copy:
            while block := file.read(1 << 20):
                copy.write(block)
        connection.execute(PEER_MERGE)
    with psycopg.connect(context.peer_url) as connection:
        measurement.output = connection.execute(CHECKSUM_QUERY.format("daily_counts")).fetchone()
    return measurement


def measure_refresh(context: BenchmarkContext) -> Measurement:
    measurement = Measurement()
    store = tbstore.connect(context.url)
    with measurement.time_block():
        store.refresh()
    [measurement.output] = store.fetch_rows(
        "SELECT count(*), sum(i) FROM tb.user_interests, unnest(intensity) AS i"
    ).values
    return measurement


def measure_peer_refresh(context: BenchmarkContext) -> Measurement:
    from benchmarks.peer_feast import apply_stock_repo

    measurement = Measurement()
    features = build_features_query(f"date '{context.as_of}'")
    with psycopg.connect(context.peer_url, autocommit=True) as connection:
        connection.execute(
            f"CREATE MATERIALIZED VIEW user_item AS SELECT user_id, event_type, item, {FEATURE_COLUMNS}, as_of, "
            f"as_of::timestamp AS event_timestamp FROM ({features}) AS f WITH NO DATA; "
            f"CREATE MATERIALIZED VIEW user_interests AS {build_packed_query('TABLE user_item')} WITH NO DATA"
        )
        with measurement.time_block():
            connection.execute("REFRESH MATERIALIZED VIEW user_item; REFRESH MATERIALIZED VIEW user_interests")
        feast = apply_stock_repo(context)
        with measurement.time_block():
            feast.materialize(datetime(2000, 1, 1, tzinfo=UTC), datetime.now(UTC), ["user_item", "user_interests"])
        measurement.output = connection.execute("SELECT count(*), sum(intensity) FROM user_item").fetchone()
    return measurement


def run_jobs(context: BenchmarkContext, with_feast: bool) -> Iterator[JobResult]:
    peer = "COPY, then INSERT ... GROUP BY ... ON CONFLICT"
    for job, path, target in [
        ("Load a CSV into an empty store", context.history_file, 7),
        ("Load one more day", context.day_file, 2),
    ]:
        tbstore_load = run_isolated(measure_load, context, path)
        baseline_load = run_isolated(measure_peer_load, context, path)
        yield compare_measurements(job, peer, target, tbstore_load, baseline_load, additional_targets=[UNDER_1_GB])
        if path == context.history_file:
            tbstore.connect(context.url).refresh()
            vacuum_and_checkpoint(context)
    refresh_measurement = run_isolated(measure_refresh, context)
    if with_feast:
        measurements = [refresh_measurement, run_isolated(measure_peer_refresh, context)]
        for measurement, load in zip(measurements, (tbstore_load, baseline_load), strict=True):
            measurement.seconds = measurement.seconds + load.seconds
            measurement.peak_mb = max(measurement.peak_mb, load.peak_mb)
        job = "From a day's file to both views online"
        peer = "that, materialized views, stock Feast"
        yield compare_measurements(job, peer, 50, *measurements, additional_targets=[UNDER_1_GB])
    vacuum_and_checkpoint(context)
