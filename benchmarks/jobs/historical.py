"""Feast's point-in-time retrieval."""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np
import pandas as pd
import psycopg
from feast import FeatureStore

from benchmarks.harness import (
    DISK_USAGE,
    TENTH_OF_PEER_DISK_USAGE,
    BenchmarkContext,
    JobResult,
    Measurement,
    compare_measurements,
    compute_checksums,
    run_isolated,
    run_median_of_three,
)
from benchmarks.peer_feast import apply_stock_repo, build_feature_refs, get_repo_directory
from benchmarks.peer_sql import build_features_query, build_packed_query

USER_COUNT = 10_000
SNAPSHOT_DAYS = 28
SELECT_TABLE_MEGABYTES = "SELECT sum(pg_total_relation_size(oid)) / 2 ^ 20 FROM pg_class WHERE relkind = 'r' AND {}"


def build_snapshots(context: BenchmarkContext) -> Measurement:
    with psycopg.connect(context.peer_url, autocommit=True) as connection:
        for age in range(SNAPSHOT_DAYS):
            rows = build_packed_query(build_features_query(f"date '{context.as_of - timedelta(days=age)}'"))
            connection.execute(f"INSERT INTO snapshots {rows}" if age else f"CREATE TABLE snapshots AS {rows}")
        connection.execute("CREATE INDEX ON snapshots (user_id, event_timestamp)")
        connection.execute("VACUUM ANALYZE snapshots")
    apply_stock_repo(context, ["snapshots"])
    return Measurement()


def measure_retrieval(context: BenchmarkContext, stock: bool) -> Measurement:
    with psycopg.connect(context.peer_url) as connection:
        active_users_query = "SELECT user_id FROM snapshots WHERE event_timestamp = %s ORDER BY md5(user_id) LIMIT %s"
        users = [user for (user,) in connection.execute(active_users_query, [context.as_of, USER_COUNT])]
    ages = pd.to_timedelta(np.random.default_rng(0).integers(SNAPSHOT_DAYS, size=len(users)), "D")
    noon = pd.Timestamp(context.as_of, tz="UTC") + pd.Timedelta(hours=12)
    entities = pd.DataFrame({"user_id": users, "event_timestamp": noon - ages})
    features = [
        ref.replace("user_interests", "snapshots") if stock else ref for ref in build_feature_refs("user_interests")
    ]
    measurement = Measurement()
    feast = FeatureStore(str(get_repo_directory(context, stock)))
    with measurement.time_block():
        rows = feast.get_historical_features(entities, features).to_df()
    measurement.output = compute_checksums(rows, ["user_id", "event_type", "item"])
    # The daily counts are excluded, because both stores keep them.
    table_condition = "relname = 'snapshots'" if stock else "relname IN ('activity', 'users', 'pairs')"
    with psycopg.connect(context.peer_url if stock else context.url) as connection:
        [(measurement.metrics[DISK_USAGE],)] = connection.execute(SELECT_TABLE_MEGABYTES.format(table_condition))
    return measurement


def run_jobs(context: BenchmarkContext) -> Iterator[JobResult]:
    run_isolated(build_snapshots, context)
    measurements = [run_median_of_three(measure_retrieval, context, stock) for stock in (False, True)]
    job = f"get_historical_features, {USER_COUNT:,} users"
    yield compare_measurements(
        job, "stock Feast on daily snapshots", 2, *measurements, additional_targets=[TENTH_OF_PEER_DISK_USAGE]
    )
