"""Runs tbstore and its peer in separate processes, checks that their results agree, and compares their times."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psycopg

from tbstore.features.names import FEATURES

# Keys of Measurement.metrics.
P99_LATENCY = "p99 ms"
DISK_USAGE = "MB beside the daily counts"


@dataclass(frozen=True)
class BenchmarkContext:
    """The files and servers of one run. tbstore and its peers have a database each, on one Postgres server."""

    directory: Path
    url: str
    peer_url: str
    redis_port: int
    as_of: date  # The day after the events of `day_file`.

    @property
    def history_file(self) -> Path:
        return self.directory / "history.csv"

    @property
    def day_file(self) -> Path:
        return self.directory / "day.csv"

    @property
    def searches_file(self) -> Path:
        return self.directory / "searches.parquet"


@dataclass
class Measurement:
    """One implementation's run of one job."""

    seconds: float = 0.0
    output: Any = ()  # Checksums of the job's output, which must agree between tbstore and its peer.
    peak_mb: int = 0  # Peak resident memory of the client, without Postgres or Redis.
    metrics: dict[str, float] = field(default_factory=dict)  # Secondary metrics, by label.

    @contextmanager
    def time_block(self) -> Iterator[None]:
        """Add the block's elapsed time to `seconds`."""
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


class Target(NamedTuple):
    """A condition that a job must meet in addition to its speed ratio."""

    name: str
    is_met: Callable[[Measurement, Measurement], bool]  # Takes tbstore's measurement and the peer's.


NO_WORSE_AT_P99 = Target(
    "no worse at p99", lambda tbstore, peer: tbstore.metrics[P99_LATENCY] <= peer.metrics[P99_LATENCY]
)
UNDER_1_GB = Target("under 1 GB", lambda tbstore, _: tbstore.peak_mb * 2**20 < 10**9)
TENTH_OF_PEER_DISK_USAGE = Target(
    "a tenth of the disk", lambda tbstore, peer: 10 * tbstore.metrics[DISK_USAGE] <= peer.metrics[DISK_USAGE]
)


@dataclass(frozen=True)
class JobResult:
    """One row of the output. The field names are the keys of `--format json`."""

    job: str
    peer: str
    seconds: float
    peer_seconds: float
    ratio: float  # peer_seconds / seconds
    target: float
    met: bool  # Whether `ratio` reaches `target`, and every additional target of the job is met.
    peak_mb: int
    peer_peak_mb: int
    notes: str


def summarize_latencies(durations: list[float], checksums: Any) -> Measurement:
    """Return the median and p99 of many short calls' `durations`, discarding the first tenth as warm-up."""
    warm_durations = durations[len(durations) // 10 :]
    p99_ms = 1000 * np.quantile(warm_durations, 0.99)
    return Measurement(float(np.median(warm_durations)), checksums, metrics={P99_LATENCY: p99_ms})


def get_peak_memory_mb(rusage_scope: int) -> int:
    """Return the peak resident memory for `resource.RUSAGE_SELF` or `resource.RUSAGE_CHILDREN`."""
    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(rusage_scope).ru_maxrss // units_per_mb


def _run_with_peak_memory(measure: Callable[..., Measurement], *arguments: Any) -> Measurement:
    with redirect_stdout(sys.stderr):  # Feast prints progress, and stdout is for the results.
        measurement = measure(*arguments)
    measurement.peak_mb = measurement.peak_mb or get_peak_memory_mb(resource.RUSAGE_SELF)
    return measurement


def run_isolated(measure: Callable[..., Measurement], *arguments: Any) -> Measurement:
    """Call `measure(*arguments)` in a new process, so that it shares no cache or peak memory with other jobs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        return executor.submit(_run_with_peak_memory, measure, *arguments).result()


def run_median_of_three(measure: Callable[..., Measurement], *arguments: Any) -> Measurement:
    """Return the median of three isolated runs of a short, repeatable job. The first may have a cold page cache."""
    measurements = [run_isolated(measure, *arguments) for _ in range(3)]
    return sorted(measurements, key=lambda measurement: measurement.seconds)[1]


def vacuum_and_checkpoint(context: BenchmarkContext) -> None:
    """Finish both databases' background work, so that no job is slowed by an earlier job's writes."""
    for url in (context.url, context.peer_url):
        with psycopg.connect(url + "&user=postgres", autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE")
            connection.execute("CHECKPOINT")


def create_group_context(context: BenchmarkContext, name: str) -> BenchmarkContext:
    """Return a context with two new databases and its own directory, which links to the event files."""
    directory = context.directory / name
    directory.mkdir()
    for path in (context.history_file, context.day_file):
        (directory / path.name).symlink_to(path)
    with psycopg.connect(context.url, autocommit=True) as connection:
        for database in (name, f"{name}_peer"):
            connection.execute(f"CREATE DATABASE {database}")
    url, peer_url = (context.url.replace("/tbstore?", f"/{database}?") for database in (name, f"{name}_peer"))
    return replace(context, directory=directory, url=url, peer_url=peer_url)


def compute_column_checksums(rows: pd.DataFrame, keys: list[str], columns: Sequence[str]) -> list[float]:
    """Return each column's sum, with each value weighted by a hash of the columns `keys`. A null counts as -1."""
    weights = pd.util.hash_pandas_object(rows[keys].astype(str), index=False).to_numpy() / 2**64  # (n_rows,)
    return list(weights @ rows[list(columns)].astype(float).fillna(-1).to_numpy())


def compute_checksums(rows: pd.DataFrame, keys: list[str]) -> list[float]:
    """Return the row count and each feature's sum, with each value weighted by a hash of the columns `keys`.

    A row may hold parallel arrays, which count as one row for each element.
    """
    rows = rows.dropna(subset="intensity")
    array_columns = [column for column in rows if np.ndim(rows[column].iloc[0])]
    rows = rows.explode(array_columns or "intensity")
    return [len(rows), *compute_column_checksums(rows, keys, list(FEATURES))]


def _check_results_agree(job: str, tbstore: Measurement, peer: Measurement, tolerance: float) -> None:
    actual = np.asarray(tbstore.output, float)
    expected = np.asarray(peer.output, float)
    if not actual.any() or actual.shape != expected.shape or not np.allclose(actual, expected, rtol=tolerance):
        raise AssertionError(f"{job}: tbstore returned {tbstore.output}, and its peer returned {peer.output}")


def compare_measurements(
    job: str,
    peer_name: str,
    target_ratio: float,
    tbstore: Measurement,
    peer: Measurement,
    tolerance: float = 1e-6,
    additional_targets: Sequence[Target] = (),
) -> JobResult:
    """Return the job's result. Raise AssertionError if the checksums differ by more than the relative `tolerance`."""
    _check_results_agree(job, tbstore, peer, tolerance)
    ratio = peer.seconds / tbstore.seconds
    is_met_by_target = {target.name: target.is_met(tbstore, peer) for target in additional_targets}
    notes = [f"{name} {value:.4g} against {peer.metrics[name]:.4g}" for name, value in tbstore.metrics.items()]
    notes += [f"{name}: {'met' if is_met else 'missed'}" for name, is_met in is_met_by_target.items()]
    return JobResult(
        job=job,
        peer=peer_name,
        seconds=tbstore.seconds,
        peer_seconds=peer.seconds,
        ratio=ratio,
        target=target_ratio,
        met=bool(ratio >= target_ratio and all(is_met_by_target.values())),
        peak_mb=tbstore.peak_mb,
        peer_peak_mb=peer.peak_mb,
        notes="; ".join(notes),
    )
