"""Ad hoc SQL queries on the features, and sparse training matrices."""

from collections.abc import Iterator
from datetime import timedelta

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks.harness import (
    BenchmarkContext,
    JobResult,
    Measurement,
    compare_measurements,
    compute_checksums,
    run_median_of_three,
)
from benchmarks.peer_sql import FEATURE_COLUMNS, build_features_query
from tbstore.db.snapshot import open_snapshot
from tbstore.features.names import FEATURES
from tbstore.features.transformer import FeatureMatrix

# From the head to the tail of the popularity distribution.
ITEMS = [f"item-{rank}" for rank in (1, 3, 10, 30, 100, 300, 1000, 3000)]
KEY_HASH = "abs(hashtext(concat(user_id, event_type, item))::float8)"


def _compute_top_k_checksums(rows: list[tuple]) -> list[float]:
    """Return checksums of a top-k result. Ties with the last row are excluded, as either system may return any."""
    top = pd.DataFrame(rows, columns=["user_id", *FEATURES])
    untied = top[top["intensity"] > top["intensity"].min() + 1e-9]
    return [top["intensity"].sum(), *compute_checksums(untied, ["user_id"])]


def measure_sql(context: BenchmarkContext, is_peer: bool, per_item: bool) -> Measurement:
    day = f"date '{context.as_of - timedelta(days=10)}'"
    features = f"({build_features_query(day)})" if is_peer else f"tb.features_at({day})"
    sums = ", ".join(f"sum({feature})" for feature in FEATURES)
    queries = [f"SELECT {sums}, max(length(user_id || item)) FROM {features} AS f"]
    if per_item:
        views = f"SELECT user_id, {FEATURE_COLUMNS} FROM {features} AS f WHERE event_type = 'view'"
        queries = [f"{views} AND item = '{item}' ORDER BY intensity DESC LIMIT 100" for item in ITEMS]
    measurement = Measurement()
    url = context.peer_url if is_peer else context.url
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        for query in queries:
            connection.execute(query)
        with measurement.time_block():
            results = [connection.execute(query).fetchall() for query in queries]
        if per_item:
            measurement.output = list(map(_compute_top_k_checksums, results))
        else:  # Plain sums would not detect values under the wrong keys.
            weighted_sums = ", ".join(f"sum({feature} * {KEY_HASH})" for feature in FEATURES)
            [checksums] = connection.execute(f"SELECT {weighted_sums} FROM {features} AS f")
            measurement.output = results[0][0] + checksums
    return measurement


def _build_request_rows(context: BenchmarkContext, mixed_days: bool) -> pd.DataFrame:
    users = pq.read_table(context.directory / "first_days.parquet")["user_id"].to_numpy()
    day = np.datetime64(context.as_of - timedelta(days=10))
    if not mixed_days:
        return pd.DataFrame({"user_id": users, "day": day})
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"user_id": rng.choice(users, 100_000), "day": day - rng.integers(20, size=100_000).astype("m8[D]")}
    )


def _compute_matrix_checksums(matrix: sparse.csr_matrix) -> list[float]:
    row_weights, column_weights = (np.random.default_rng(0).random(size) for size in matrix.shape)
    return [*matrix.shape, matrix.count_nonzero(), row_weights @ (matrix @ column_weights)]


def measure_feature_matrix(context: BenchmarkContext, mixed_days: bool) -> Measurement:
    measurement = Measurement()
    rows = _build_request_rows(context, mixed_days)
    with measurement.time_block():
        matrix = FeatureMatrix(context.url).fit_transform(rows)
    measurement.output = _compute_matrix_checksums(matrix)
    return measurement


def measure_duckdb_matrix(context: BenchmarkContext, mixed_days: bool) -> Measurement:
    measurement = Measurement()
    rows = _build_request_rows(context, mixed_days)
    with measurement.time_block(), duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")  # It would print among the results.
        connection.register("requests", rows.reset_index(names="row_index"))
        for table in ("daily_counts", "first_days"):
            connection.read_parquet(str(context.directory / f"{table}.parquet")).create_view(table)
        day = "r.day::date" if mixed_days else f"date '{rows['day'][0].date()}'"
        features = build_features_query(
            day, "daily_counts AS c JOIN requests AS r USING (user_id)", "c.user_id, r.row_index"
        )
        connection.execute(f"CREATE TABLE f AS SELECT row_index, event_type, item, {FEATURE_COLUMNS} FROM ({features})")
        connection.execute("CREATE TABLE pairs AS SELECT DISTINCT event_type, item FROM f ORDER BY ALL")
        entries = connection.sql(
            f"SELECT row_index, pairs.rowid::integer AS pair, {FEATURE_COLUMNS} "
            "FROM f JOIN pairs USING (event_type, item) ORDER BY row_index, pair"
        ).fetchnumpy()
        row_offsets = np.searchsorted(entries["row_index"], np.arange(len(rows) + 1)) * len(FEATURES)
        columns = entries["pair"][:, None] * len(FEATURES) + np.arange(len(FEATURES), dtype=np.int32)
        values = np.stack([entries[feature] for feature in FEATURES], axis=1, dtype=float)
        matrix = sparse.csr_matrix((values.ravel(), columns.ravel(), row_offsets))
        matrix.eliminate_zeros()
    measurement.output = _compute_matrix_checksums(matrix)
    return measurement


def run_jobs(context: BenchmarkContext) -> Iterator[JobResult]:
    for job, per_item in [
        (f"SQL: the top users of {len(ITEMS)} items", True),
        ("SQL: all nine features of all pairs", False),
    ]:
        measurements = [run_median_of_three(measure_sql, context, is_peer, per_item) for is_peer in (False, True)]
        yield compare_measurements(job, "GROUP BY on indexed daily counts", 5, *measurements)
    with open_snapshot(context.peer_url) as snapshot:
        for table, order in [("daily_counts", "day, user_id"), ("first_days", "user_id")]:
            pq.write_table(
                snapshot.fetch_table(f"SELECT * FROM {table} ORDER BY {order}"), context.directory / f"{table}.parquet"
            )
    for job, mixed_days in [("Matrix: all users at one day", False), ("Matrix: 100,000 (user, day) rows", True)]:
        measurements = [
            run_median_of_three(measure, context, mixed_days)
            for measure in (measure_feature_matrix, measure_duckdb_matrix)
        ]
        yield compare_measurements(job, "DuckDB on Parquet", 2, *measurements)
