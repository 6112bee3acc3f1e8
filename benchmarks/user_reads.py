"""Measurements that the groups of declared and real-time views share, for a view keyed by user."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import duckdb
import numpy as np
import pandas as pd
from feast import FeatureStore

from benchmarks.harness import BenchmarkContext, Measurement, compute_column_checksums, summarize_latencies
from benchmarks.peer_feast import get_repo_directory

CALL_COUNTS_BY_KEY_COUNT = {1: 2000, 100: 200}
HISTORICAL_ROW_COUNT = 100_000


def connect_duckdb() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect()
    connection.execute(
        "SET enable_progress_bar = false; SET timezone = 'UTC'"
    )  # The bar would print among the results.
    return connection


def write_user_ids(context: BenchmarkContext, query: str) -> None:
    """Record the users that requests are drawn from."""
    connect_duckdb().execute(f"COPY ({query} ORDER BY 1) TO '{context.directory / 'users.parquet'}'")


def read_user_ids(context: BenchmarkContext) -> np.ndarray:
    return pd.read_parquet(context.directory / "users.parquet")["user_id"].to_numpy()


def measure_reads(
    context: BenchmarkContext,
    read: Callable[[list[str]], Any],
    key_count: int,
    checked_columns: Sequence[str],
    convert: Callable[[Any], pd.DataFrame] = pd.DataFrame,
) -> Measurement:
    """Time `read` on random users. `convert` makes a frame of its result, outside the timing."""
    user_ids = read_user_ids(context)
    random = np.random.default_rng(0)
    durations = []
    results = []
    for _ in range(CALL_COUNTS_BY_KEY_COUNT[key_count]):
        request = random.choice(user_ids, key_count, replace=False).tolist()
        start = time.perf_counter()
        results.append(read(request))
        durations.append(time.perf_counter() - start)
    rows = pd.concat(convert(result).astype(object) for result in results[::10])
    return summarize_latencies(durations, compute_column_checksums(rows, ["user_id"], checked_columns))


def measure_feast_reads(
    context: BenchmarkContext, stock: bool, feature_refs: list[str], key_count: int, checked_columns: Sequence[str]
) -> Measurement:
    feast = FeatureStore(str(get_repo_directory(context, stock)))

    def read_features(user_ids: list[str]) -> dict[str, list[Any]]:
        return feast.get_online_features(feature_refs, [{"user_id": user_id} for user_id in user_ids]).to_dict()

    return measure_reads(context, read_features, key_count, checked_columns)


def build_entity_rows(context: BenchmarkContext, end: np.datetime64, unit: str) -> pd.DataFrame:
    """Return random users at random times, in whole `unit`s, of the 20 days up to `end`."""
    random = np.random.default_rng(0)
    span = np.timedelta64(20, "D") // np.timedelta64(1, unit)
    times = end - random.integers(span, size=HISTORICAL_ROW_COUNT).astype(f"m8[{unit}]")
    user_ids = random.choice(read_user_ids(context), HISTORICAL_ROW_COUNT)
    return pd.DataFrame({"user_id": user_ids, "event_timestamp": pd.to_datetime(times, utc=True)})


def _compute_row_checksums(rows: pd.DataFrame, columns: Sequence[str]) -> list[float]:
    return compute_column_checksums(rows.reset_index(names="row_index"), ["row_index"], columns)


def measure_feast_history(context: BenchmarkContext, rows: pd.DataFrame, view: str, columns: list[str]) -> Measurement:
    measurement = Measurement()
    feast = FeatureStore(str(get_repo_directory(context, stock=False)))
    feast.list_feature_views()  # Feast opens its registry on first use, once for each process.
    with measurement.time_block():
        features = feast.get_historical_features(rows, [f"{view}:{name}" for name in columns]).to_df()
    measurement.output = _compute_row_checksums(features, columns)
    return measurement


def measure_duckdb_history(rows: pd.DataFrame, query: str, columns: list[str]) -> Measurement:
    """`query` reads the table `requests`, and returns row_index and `columns` for each row that has values."""
    measurement = Measurement()
    with measurement.time_block(), connect_duckdb() as connection:
        connection.register("requests", rows.reset_index(names="row_index"))
        features = rows.join(connection.execute(query).df().set_index("row_index")[columns])
    measurement.output = _compute_row_checksums(features, columns)
    return measurement
