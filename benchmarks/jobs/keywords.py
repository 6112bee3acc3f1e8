"""Building all keyword profiles, and updating one cookie. The peer differs only in scoring and selection."""

import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq

import tbstore
from benchmarks.harness import (
    BenchmarkContext,
    JobResult,
    Measurement,
    compare_measurements,
    run_median_of_three,
    summarize_latencies,
)
from benchmarks.peer_keywords import PeerProfiler
from tbstore.keywords.client import Event
from tbstore.keywords.cookie.encryption import generate_key
from tbstore.keywords.models.utility import UtilityModel
from tbstore.keywords.selection.profiler import Profiler
from tbstore.keywords.statistics.history import KINDS
from tbstore.keywords.statistics.keyword_statistics import KeywordStatistics
from tbstore.simulate.searches import EVENT_TYPES, build_keyword_graph

PEER = "predict_proba and plain greedy for each user"
UPDATE_COUNT = 3000


def prepare_store(context: BenchmarkContext) -> str:
    """Load the simulated searches into a separate database, so that other jobs are unaffected. Return its URL."""
    tbstore.connect(context.url).fetch_rows("CREATE DATABASE keywords")
    store = tbstore.connect(context.url.replace("/tbstore?", "/keywords?"))
    store.load(context.searches_file)
    store.refresh()
    store.load_keyword_graph(build_keyword_graph().to_pandas())
    search, impression, click, conversion = EVENT_TYPES
    store.train_keywords(search, click, impression, conversion, learner="logistic")
    return store.url


def measure_build(url: str, use_peer: bool) -> Measurement:
    """Time a build, from reading the daily counts to the commit."""
    measurement = Measurement()
    selection_measurement = Measurement()
    store = tbstore.connect(url)

    def create_profiler(model: UtilityModel, statistics: KeywordStatistics, eligible_ages: None) -> SimpleNamespace:
        profiler = PeerProfiler(url, statistics) if use_peer else Profiler(model, statistics, eligible_ages)
        return SimpleNamespace(select_profiles=selection_measurement.time_block()(profiler.select_profiles))

    with patch("tbstore.keywords.selection.building.Profiler", create_profiler), measurement.time_block():
        store.build_keyword_profiles()
    measurement.metrics["seconds of scoring and choosing"] = selection_measurement.seconds
    checksums = "SELECT count(*), sum(gain::float8), sum(gain::float8 * rank * ascii(md5(keyword)))"
    [measurement.output] = store.fetch_rows(f"{checksums} FROM tb.keyword_profiles").values
    return measurement


def measure_update(context: BenchmarkContext, url: str, use_peer: bool) -> Measurement:
    """Time cookie updates on the events of the most active users, whose cookies reach capacity."""
    events = pq.read_table(context.searches_file).to_pandas().loc[lambda rows: rows["event_type"].isin(KINDS)]
    events = events.assign(user_event_count=events.groupby("user_id")["time"].transform("size"))
    events = events.sort_values(["user_event_count", "user_id", "time"], ascending=[False, True, True])[:UPDATE_COUNT]
    client = tbstore.connect(url).keyword_client(generate_key())
    if use_peer:
        client = replace(client, profiler=PeerProfiler(url, client.profiler.statistics))
    cookies = {}
    durations = []
    profile_keywords = []
    for row in events.itertuples():
        event = Event(row.event_type, row.item)
        event_time = row.time.to_pydatetime()
        start = time.perf_counter()
        cookies[row.user_id], profile, _ = client.update(cookies.get(row.user_id), event, event_time)
        durations.append(time.perf_counter() - start)
        profile_keywords += profile
    checksum = np.mean([zlib.crc32(keyword.encode()) for keyword in profile_keywords])
    return summarize_latencies(durations, [len(profile_keywords), checksum])


def run_jobs(context: BenchmarkContext) -> Iterator[JobResult]:
    url = prepare_store(context)
    # tbstore scores in float32 and the peer in float64, so near ties can be ordered differently.
    measurements = [run_median_of_three(measure_build, url, use_peer) for use_peer in (False, True)]
    yield compare_measurements("Build all users' keyword profiles", PEER, 10, *measurements, tolerance=1e-4)
    measurements = [run_median_of_three(measure_update, context, url, use_peer) for use_peer in (False, True)]
    yield compare_measurements("Update one cookie", PEER, 10, *measurements, tolerance=1e-4)
