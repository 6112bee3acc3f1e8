"""A real-time view of 10 features over 30 minutes to 30 days, read while pushes run."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from multiprocessing.synchronize import Event

import numpy as np
import pandas as pd
import psycopg
import redis
from feast import FeatureStore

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
    run_median_of_three,
    summarize_latencies,
    vacuum_and_checkpoint,
)
from benchmarks.peer_feast import apply_stock_user_view, get_repo_directory
from tbstore import FeatureDefinition, ViewDefinition
from tbstore.db.copy import copy_arrow

VIEW = ViewDefinition(
    "live",
    {
        "views": FeatureDefinition(event_type="view", function="count", windows=["30m", "6h", "7d", "30d"]),
        "carts": FeatureDefinition(event_type="cart", function="count", windows=["30m", "1d"]),
        "spend": FeatureDefinition(event_type="purchase", function="sum", windows=["6h", "7d", "30d"]),
        "idle": FeatureDefinition(event_type="view", function="seconds_since_last", windows=["30d"]),
    },
    realtime=True,
)
AGGREGATES_BY_FUNCTION = {
    "count": "count(*) {filter}",
    "sum": "coalesce(sum(e.value) {filter}, 0)",
    "seconds_since_last": "date_part('epoch', {now} - max(e.event_timestamp) {filter})",
}
COLUMNS = [f"{name}_{window}" for name, feature in VIEW.features.items() for window in feature.windows]
TYPES = {name: float if name.startswith(("spend", "idle")) else int for name in COLUMNS}
FEATURE_REFS = [f"{VIEW.name}:{name}" for name in COLUMNS]
# The others change between the two sides' runs. The historical job compares all columns.
STABLE_COLUMNS = [name for name in COLUMNS if name.endswith("d") and not name.startswith("idle")]
PUSH_BATCH_SIZE = 10
PUSH_INTERVAL_SECONDS = 0.05
ROUND_TRIP_COUNT = 300
PEER_TABLE = "CREATE TABLE events (user_id text, event_timestamp timestamptz, event_type text, item text, value float8)"
PEER_INDEX = "CREATE INDEX ON events (user_id, event_timestamp) INCLUDE (event_type, value)"


def _build_window_start(now: str, window: str) -> str:
    if window.endswith("d"):
        return f"date_trunc('day', {now}) - interval '{window[:-1]} days'"
    return f"{now} - interval '{window[:-1]} {'hours' if window.endswith('h') else 'minutes'}'"


def _build_peer_columns(now: str) -> str:
    columns = []
    for name, feature in VIEW.features.items():
        for window in feature.windows:
            condition = (
                f"e.event_type = '{feature.event_type}' AND e.event_timestamp >= {_build_window_start(now, window)}"
            )
            aggregate = AGGREGATES_BY_FUNCTION[feature.function].format(filter=f"FILTER (WHERE {condition})", now=now)
            columns.append(f"{aggregate} AS {name}_{window}")
    return ", ".join(columns)


def _build_peer_query(users: str) -> str:
    """`users` is a FROM item `u` with user_id. Each has a row."""
    return f"""
        SELECT u.user_id, {_build_peer_columns("now()")} FROM {users}
        LEFT JOIN events AS e ON e.user_id = u.user_id AND e.event_timestamp >= {_build_window_start("now()", "30d")}
        GROUP BY u.user_id
    """


def _load_events(context: BenchmarkContext) -> None:
    """Move the log so that its last day is today. Load the earlier days, and push today's events up to now."""
    now = datetime.now(UTC)
    path = context.directory / "events.parquet"
    shift = (now.date() - context.as_of).days + 1
    database = user_reads.connect_duckdb()
    database.execute(f"""
        COPY (
            SELECT user_id, (time + INTERVAL {shift} DAY)::timestamptz AS event_timestamp,
                event_type, item, value::double AS value
            FROM read_csv(['{context.history_file}', '{context.day_file}']) WHERE event_timestamp < '{now}'
        ) TO '{path}'
    """)
    user_reads.write_user_ids(context, f"SELECT DISTINCT user_id FROM '{path}'")
    store = tbstore.connect(context.url)
    store.load(path, where=f"event_timestamp < '{now.date()} 00:00+00'", keep_events=True)
    store.apply_definitions(VIEW)
    store.feast_init(get_repo_directory(context, stock=False))
    for batch in database.sql(f"FROM '{path}' WHERE event_timestamp >= '{now.date()}'").to_arrow_reader(10_000):
        store.push(batch.to_pandas())

    with psycopg.connect(context.peer_url, autocommit=True) as connection:
        connection.execute(PEER_TABLE)
        copy_arrow(connection, "events", database.sql(f"FROM '{path}'").to_arrow_reader(100_000))
        connection.execute(f"{PEER_INDEX}; ANALYZE events")
        features = _build_peer_query("(SELECT DISTINCT user_id FROM events) AS u")
        connection.execute(f"CREATE TABLE {VIEW.name} AS SELECT *, now() AS event_timestamp FROM ({features}) AS f")
    apply_stock_user_view(context, VIEW.name, TYPES).materialize(datetime(2000, 1, 1, tzinfo=UTC), datetime.now(UTC))


def _build_events(user_ids: list[str]) -> pd.DataFrame:
    columns = {"event_timestamp": datetime.now(UTC), "event_type": "cart", "item": "item-1", "value": 0.0}
    return pd.DataFrame({"user_id": user_ids, **columns})


def _build_stock_rows(user_ids: list[str], cart_count: int) -> pd.DataFrame:
    """Stock Feast takes finished values, which a stream processor would compute. That work is not timed."""
    values = {name: data_type(cart_count) for name, data_type in TYPES.items()}
    return pd.DataFrame({"user_id": user_ids, "event_timestamp": datetime.now(UTC), **values})


def _push_until_stopped(context: BenchmarkContext, system: str, started: Event, stopped: Event) -> None:
    """Push for users that no read requests, so that both sides give the same values."""
    feast = FeatureStore(str(get_repo_directory(context, stock=system == "redis")))
    random = np.random.default_rng(0)
    with psycopg.connect(context.peer_url, autocommit=True) as connection:
        while not stopped.wait(PUSH_INTERVAL_SECONDS):
            user_ids = [f"visitor-{number}" for number in random.choice(100_000, PUSH_BATCH_SIZE, replace=False)]
            if system == "tbstore":
                feast.push("events", _build_events(user_ids))
            elif system == "redis":
                feast.push(f"{VIEW.name}_push", _build_stock_rows(user_ids, 1))
            else:
                connection.execute(
                    "INSERT INTO events SELECT unnest(%s::text[]), now(), 'cart', 'item-1', 0", [user_ids]
                )
            started.set()


@contextmanager
def _run_pushes(context: BenchmarkContext, system: str) -> Iterator[None]:
    processes = multiprocessing.get_context("forkserver")
    started, stopped = processes.Event(), processes.Event()
    pusher = processes.Process(target=_push_until_stopped, args=(context, system, started, stopped))
    pusher.start()
    try:
        if not started.wait(120):
            raise TimeoutError(f"The pusher for {system} did not start.")
        yield
    finally:
        stopped.set()
        pusher.join()


def measure_sql_reads(context: BenchmarkContext, is_peer: bool, key_count: int) -> Measurement:
    is_single = key_count == 1
    query = f"SELECT user_id, {', '.join(COLUMNS)} FROM tb_features.{VIEW.name} WHERE user_id = "
    query += "%s" if is_single else "ANY(%s)"
    if is_peer:
        query = _build_peer_query(
            "(SELECT %s::text) AS u (user_id)" if is_single else "unnest(%s::text[]) AS u (user_id)"
        )
    with psycopg.connect(
        context.peer_url if is_peer else context.url, autocommit=True, prepare_threshold=0
    ) as connection:
        cursor = connection.cursor(binary=True)
        return user_reads.measure_reads(
            context,
            lambda user_ids: cursor.execute(query, user_ids if is_single else [user_ids]).fetchall(),
            key_count,
            STABLE_COLUMNS,
            lambda rows: pd.DataFrame(rows, columns=["user_id", *COLUMNS]),
        )


def measure_round_trips(context: BenchmarkContext, stock: bool) -> Measurement:
    feast = FeatureStore(str(get_repo_directory(context, stock)))
    durations = []
    cart_counts = []
    for number in range(ROUND_TRIP_COUNT):
        user_id = f"shopper-{time.time_ns()}-{number}"
        rows = _build_stock_rows([user_id], 1) if stock else _build_events([user_id])
        start = time.perf_counter()
        feast.push(f"{VIEW.name}_push" if stock else "events", rows)
        cart_counts += feast.get_online_features(FEATURE_REFS, [{"user_id": user_id}]).to_dict()["carts_30m"]
        durations.append(time.perf_counter() - start)
    return summarize_latencies(durations, cart_counts)


def _compare_historical_reads(context: BenchmarkContext) -> JobResult:
    rows = user_reads.build_entity_rows(context, np.datetime64("today", "s"), "s")
    # A user is known from their first event, so the join cannot be limited to the longest window.
    query = f"""
        SELECT r.row_index, {_build_peer_columns("r.event_timestamp")}
        FROM requests AS r JOIN '{context.directory / "events.parquet"}' AS e
            ON e.user_id = r.user_id AND e.event_timestamp < r.event_timestamp
        GROUP BY r.row_index, r.event_timestamp
    """
    return compare_measurements(
        "Real-time: 100,000 (user, timestamp) rows",
        "DuckDB on Parquet",
        2,
        run_median_of_three(user_reads.measure_feast_history, context, rows, VIEW.name, COLUMNS),
        run_median_of_three(user_reads.measure_duckdb_history, rows, query, COLUMNS),
        additional_targets=[UNDER_1_GB],
    )


def _measure_during_pushes(context: BenchmarkContext, system: str, *job: object) -> Measurement:
    with _run_pushes(context, system):
        return run_median_of_three(*job)


def run_jobs(context: BenchmarkContext) -> Iterator[JobResult]:
    context = create_group_context(context, "realtime")
    _load_events(context)
    # As durable as Postgres, which syncs each commit.
    redis.Redis(port=context.redis_port).config_set("appendfsync", "always", "appendonly", "yes")
    vacuum_and_checkpoint(context)
    for key_count in user_reads.CALL_COUNTS_BY_KEY_COUNT:
        measurements = [
            _measure_during_pushes(context, system, measure_sql_reads, context, system == "postgres", key_count)
            for system in ("tbstore", "postgres")
        ]
        job = f"Real-time: read in SQL, {key_count}"
        peer = "an indexed GROUP BY on raw events"
        yield compare_measurements(job, peer, 2, *measurements, additional_targets=[NO_WORSE_AT_P99])

        arguments = (FEATURE_REFS, key_count, STABLE_COLUMNS)
        measurements = [
            _measure_during_pushes(
                context, system, user_reads.measure_feast_reads, context, system == "redis", *arguments
            )
            for system in ("tbstore", "redis")
        ]
        job = f"Real-time: get_online_features, {key_count}"
        yield compare_measurements(job, "stock Feast on Redis, which is stale", 1, *measurements)
    measurements = [
        _measure_during_pushes(context, system, measure_round_trips, context, system == "redis")
        for system in ("tbstore", "redis")
    ]
    peer = "stock Feast's push to Redis with appendfsync always"
    yield compare_measurements("Real-time: push one event, then read it", peer, 2, *measurements)
    yield _compare_historical_reads(context)
