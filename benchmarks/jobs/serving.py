"""Online reads through Feast, in process and over HTTP."""

import http.client
import json
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psycopg
from feast import FeatureStore

from benchmarks.harness import (
    NO_WORSE_AT_P99,
    BenchmarkContext,
    JobResult,
    Measurement,
    compare_measurements,
    compute_checksums,
    run_median_of_three,
    summarize_latencies,
)
from benchmarks.peer_feast import build_feature_refs, get_repo_directory
from tbstore.features.views.builtin import VIEWS
from tests.programs import find_free_port, run_program

PEER = "stock Feast on Redis"
CALL_COUNTS_BY_KEY_COUNT = {1: 3000, 100: 300}
HTTP_REQUEST_COUNT = 2000
HTTP_CLIENT_COUNT = 4


def _sample_requests(
    context: BenchmarkContext, view: str, key_count: int, call_count: int
) -> list[list[dict[str, str]]]:
    columns = ", ".join(VIEWS[view].keys)
    with psycopg.connect(context.peer_url, row_factory=psycopg.rows.dict_row) as connection:
        stored_keys = connection.execute(
            f"SELECT {columns} FROM {view} ORDER BY md5(concat({columns})) LIMIT 30000"
        ).fetchall()
    rng = np.random.default_rng(0)
    return [[stored_keys[n] for n in rng.choice(len(stored_keys), key_count, replace=False)] for _ in range(call_count)]


def measure_online_reads(context: BenchmarkContext, stock: bool, view: str, key_count: int) -> Measurement:
    feast = FeatureStore(str(get_repo_directory(context, stock)))
    features = build_feature_refs(view)
    durations = []
    columns = defaultdict(list)
    for rows in _sample_requests(context, view, key_count, CALL_COUNTS_BY_KEY_COUNT[key_count]):
        start = time.perf_counter()
        response = feast.get_online_features(features, rows).to_dict()
        durations.append(time.perf_counter() - start)
        for name, values in response.items():
            columns[name] += values
    return summarize_latencies(durations, compute_checksums(pd.DataFrame(columns), ["user_id", "event_type", "item"]))


def measure_feature_server(context: BenchmarkContext, stock: bool) -> Measurement:
    bodies = [
        json.dumps({"features": build_feature_refs(view), "entities": {key: [value] for key, value in row.items()}})
        for view in ("user_item", "user_interests")
        for [row] in _sample_requests(context, view, 1, HTTP_REQUEST_COUNT // 2)
    ]

    def post_requests(client_bodies: list[str]) -> float:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        checksum = 0.0
        for body in client_bodies:
            connection.request("POST", "/get-online-features", body.encode(), {"Content-Type": "application/json"})
            response = json.load(connection.getresponse())
            [value] = response["results"][response["metadata"]["feature_names"].index("intensity")]["values"]
            checksum += zlib.crc32(body.encode()) * np.sum(value["val"] if isinstance(value, dict) else value)
        return checksum

    measurement = Measurement()
    port = find_free_port()
    command = [Path(sys.executable).with_name("feast"), "serve", "-p", port, "--max-requests", 0, "--no-access-log"]
    directory = get_repo_directory(context, stock)
    with run_program(*command, port=port, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        post_requests(bodies[::50])  # Warm-up.
        batches = [bodies[index::HTTP_CLIENT_COUNT] for index in range(HTTP_CLIENT_COUNT)]
        with measurement.time_block(), ThreadPoolExecutor(HTTP_CLIENT_COUNT) as clients:
            measurement.output = [sum(clients.map(post_requests, batches))]
    measurement.metrics["requests a second"] = len(bodies) / measurement.seconds
    return measurement


def run_jobs(context: BenchmarkContext) -> Iterator[JobResult]:
    def measure_both_stores(measure: Callable[..., Measurement], *arguments: Any) -> list[Measurement]:
        return [run_median_of_three(measure, context, stock, *arguments) for stock in (False, True)]

    for view in ("user_item", "user_interests"):
        for key_count in CALL_COUNTS_BY_KEY_COUNT:
            job = f"get_online_features, {view}, {key_count}"
            measurements = measure_both_stores(measure_online_reads, view, key_count)
            yield compare_measurements(job, PEER, 2, *measurements, additional_targets=[NO_WORSE_AT_P99])
    measurements = measure_both_stores(measure_feature_server)
    yield compare_measurements(f"feast serve, {HTTP_REQUEST_COUNT:,} requests", PEER, 1, *measurements)
