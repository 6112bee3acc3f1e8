"""A declared view of 20 window features: in SQL, as training rows, from a day's file to online, and online."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import psycopg
import pyarrow.parquet as pq

import tbstore
from benchmarks import user_reads
from benchmarks.harness import (
    NO_WORSE_AT_P99,
    UNDER_1_GB,
    BenchmarkContext,
    JobResult,
    Measurement,
    compare_measurements,
    create_group_context,
    run_isolated,
    run_median_of_three,
    vacuum_and_checkpoint,
)
from benchmarks.peer_feast import apply_stock_user_view, get_repo_directory
from benchmarks.peer_windows import COLUMNS, TYPES, VIEW, build_window_query
from tbstore.db.copy import copy_arrow
from tbstore.db.snapshot import open_snapshot

PEER_TABLE = "CREATE TABLE daily_rollup (user_id text, event_type text, day date, events integer, value float8)"
PEER_INDEX = "ALTER TABLE daily_rollup ADD PRIMARY KEY (user_id, event_type, day)"
# Plain sums would not detect values under the wrong keys.
CHECKSUMS = ", ".join(f"sum({name} * abs(hashtext(user_id)::float8))" for name in COLUMNS)


def _append_peer_rollup(connection: psycopg.Connection, path: Path) -> None:
    query = f"SELECT user_id, event_type, time::date, count(*), sum(value) FROM '{path}' GROUP BY ALL ORDER BY 3, 1"
    copy_arrow(connection, "daily_rollup", user_reads.connect_duckdb().sql(query).to_arrow_table())


def _load_history(context: BenchmarkContext) -> None:
    store = tbstore.connect(context.url)
    store.load(context.history_file)
    store.apply_definitions(VIEW)
    store.refresh()
    store.feast_init(get_repo_directory(context, stock=False))
    with psycopg.connect(context.peer_url) as connection:
        connection.execute(PEER_TABLE)
        _append_peer_rollup(connection, context.history_file)
        connection.execute(PEER_INDEX)


def measure_new_day(context: BenchmarkContext) -> Measurement:
    import tbstore.events.load  # Exclude the lazy import from the timing.

    measurement = Measurement()
    store = tbstore.connect(context.url)
    with measurement.time_block():
        store.load(context.day_file)
        store.refresh()
    [measurement.output] = store.fetch_rows(f"SELECT {CHECKSUMS} FROM tb_features.{VIEW.name}").values
    return measurement


def measure_peer_new_day(context: BenchmarkContext) -> Measurement:
    measurement = Measurement()
    features = build_window_query(f"date '{context.as_of}'")
    with psycopg.connect(context.peer_url, autocommit=True) as connection:
        connection.execute(
            f"CREATE MATERIALIZED VIEW {VIEW.name} AS "
            f"SELECT *, timestamp '{context.as_of}' AS event_timestamp FROM ({features}) AS f WITH NO DATA"
        )
        with measurement.time_block():
            _append_peer_rollup(connection, context.day_file)
            connection.execute(f"REFRESH MATERIALIZED VIEW {VIEW.name}")
        feast = apply_stock_user_view(context, VIEW.name, TYPES)
        with measurement.time_block():
            feast.materialize(datetime(2000, 1, 1, tzinfo=UTC), datetime.now(UTC))
        measurement.output = connection.execute(f"SELECT {CHECKSUMS} FROM {VIEW.name}").fetchone()
    return measurement


def measure_sql(context: BenchmarkContext, is_peer: bool) -> Measurement:
    day = f"date '{context.as_of - timedelta(days=10)}'"
    features = f"({build_window_query(day)})" if is_peer else f"tb_features.{VIEW.name}_at({day})"
    query = f"SELECT max(user_id), {', '.join(f'sum({name})' for name in COLUMNS)} FROM {features} AS f"
    measurement = Measurement()
    with psycopg.connect(context.peer_url if is_peer else context.url) as connection:
        measurement.output = connection.execute(f"SELECT {CHECKSUMS} FROM {features} AS f").fetchone()
        with measurement.time_block():
            connection.execute(query)
    return measurement


def _compare_historical_reads(context: BenchmarkContext) -> JobResult:
    path = context.directory / "daily_rollup.parquet"
    with open_snapshot(context.peer_url) as snapshot:
        pq.write_table(snapshot.fetch_table("TABLE daily_rollup"), path)
    user_reads.write_user_ids(context, f"SELECT DISTINCT user_id FROM '{path}'")
    rows = user_reads.build_entity_rows(context, np.datetime64(context.as_of - timedelta(days=10)), "D")
    requests = "(SELECT row_index, user_id, event_timestamp::date AS day FROM requests)"
    query = build_window_query("r.day", f"'{path}' AS c JOIN {requests} AS r USING (user_id)", "r.row_index, r.day")
    return compare_measurements(
        "Declared: 100,000 (user, day) rows into Python",
        "DuckDB on the rollup in Parquet",
        2,
        run_median_of_three(user_reads.measure_feast_history, context, rows, VIEW.name, COLUMNS),
        run_median_of_three(user_reads.measure_duckdb_history, rows, query, COLUMNS),
        additional_targets=[UNDER_1_GB],
    )


def run_jobs(context: BenchmarkContext) -> Iterator[JobResult]:
    context = create_group_context(context, "declared")
    _load_history(context)
    vacuum_and_checkpoint(context)
    yield compare_measurements(
        "Declared: a new day to online",
        "a rollup table, a materialized view, stock feast materialize",
        50,
        run_isolated(measure_new_day, context),
        run_isolated(measure_peer_new_day, context),
        additional_targets=[UNDER_1_GB],
    )
    vacuum_and_checkpoint(context)
    measurements = [run_median_of_three(measure_sql, context, is_peer) for is_peer in (False, True)]
    peer = "GROUP BY on a (user, event type, day) rollup"
    yield compare_measurements("Declared: all users at any day, in SQL", peer, 2, *measurements)
    yield _compare_historical_reads(context)

    feature_refs = [f"{VIEW.name}:{name}" for name in COLUMNS]
    for key_count in user_reads.CALL_COUNTS_BY_KEY_COUNT:
        measurements = [
            run_median_of_three(user_reads.measure_feast_reads, context, stock, feature_refs, key_count, COLUMNS)
            for stock in (False, True)
        ]
        job = f"Declared: get_online_features, {key_count}"
        yield compare_measurements(job, "stock Feast on Redis", 2, *measurements, additional_targets=[NO_WORSE_AT_P99])
