"""Time each job against its peer, on the same Postgres and the same simulated data."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import tbstore
from benchmarks.data import HISTORY_DAYS, SIZES, write_event_files, write_searches
from benchmarks.harness import BenchmarkContext, JobResult, vacuum_and_checkpoint
from benchmarks.jobs import declared, events, historical, keywords, loading, querying, realtime, serving, training
from benchmarks.peer_feast import get_repo_directory
from tbstore.cli.output import print_records
from tbstore.simulate.shop import Simulation
from tbstore.store import Store
from tests.programs import find_free_port, run_redis_server

# The loading group is separate: it runs first, and leaves the events in tbstore's and the peer's databases.
MODULES_BY_GROUP = {
    "events": events,
    "serving": serving,
    "historical": historical,
    "querying": querying,
    "training": training,
    "keywords": keywords,
    "declared": declared,
    "realtime": realtime,
}
GROUPS = ["loading", *MODULES_BY_GROUP]
PEER_DATABASE_GROUPS = {"loading", "serving", "historical", "querying"}
FEAST_GROUPS = {"serving", "historical"}
REDIS_GROUPS = {"serving", "declared", "realtime"}
SMALL_ONLY_GROUPS = {"serving"}  # Stock `feast materialize` is too slow for the large size.


def _load_store(store: Store, context: BenchmarkContext) -> None:
    """Put `store` in the state that the loading group leaves, without loading the peer's database."""
    for path in (context.history_file, context.day_file):
        store.load(path)
        store.refresh()
    vacuum_and_checkpoint(context)


def _run_groups(size: str, groups: set[str], seed: int) -> Iterator[JobResult]:
    """Run `groups` at one `size` in a temporary store, with only the set-up that they need."""
    simulation = Simulation(*SIZES[size], days=HISTORY_DAYS + 1, seed=seed, keywords=False)
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tbstore-")))
        store = tbstore.connect(directory / "store")
        cleanup.callback(store.stop)
        store.fetch_rows("CREATE DATABASE peer")
        peer_url = store.url.replace("/tbstore?", "/peer?")
        as_of = simulation.start + timedelta(days=HISTORY_DAYS + 1)
        context = BenchmarkContext(directory, store.url, peer_url, find_free_port(), as_of)

        if groups & REDIS_GROUPS:
            cleanup.enter_context(run_redis_server(context.redis_port, directory))
        if groups - {"keywords"}:
            write_event_files(simulation, context.history_file, context.day_file)
        if "keywords" in groups:
            write_searches(simulation, context.searches_file)
        if groups & PEER_DATABASE_GROUPS:
            yield from loading.run_jobs(context, with_feast="serving" in groups)
        elif "training" in groups:
            _load_store(store, context)
        if groups & FEAST_GROUPS:
            store.feast_init(get_repo_directory(context, stock=False))

        for group, module in MODULES_BY_GROUP.items():
            if group in groups:
                yield from module.run_jobs(context)


def run_benchmarks(size: str, groups: set[str], seed: int) -> Iterator[dict[str, Any]]:
    """Yield a record for each job of `groups`, with the size at which it was measured."""
    groups_by_size = {size: groups}
    if size != "small":
        groups_by_size = {size: groups - SMALL_ONLY_GROUPS, "small": groups & SMALL_ONLY_GROUPS}
    reported_jobs = set()
    for measured_size, size_groups in groups_by_size.items():
        if not size_groups:
            continue
        for result in _run_groups(measured_size, size_groups, seed):
            if result.job not in reported_jobs:  # The loading jobs may run at both sizes.
                reported_jobs.add(result.job)
                yield {"job": result.job, "size": measured_size} | asdict(result)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--format", choices=["table", "csv", "json"], default="table")
    parser.add_argument(
        "--only",
        action="append",
        choices=GROUPS,
        help="serving, historical and querying also run loading, which fills their peer's database",
    )
    parser.add_argument("--seed", type=int, default=7)
    arguments = parser.parse_args()
    groups = set(arguments.only or GROUPS)
    if groups & REDIS_GROUPS and not shutil.which("redis-server"):
        parser.error(f"the groups {sorted(groups & REDIS_GROUPS)} need redis-server, which is not installed")
    records = []
    with redirect_stdout(sys.stderr):  # Feast prints progress, and stdout is for the results.
        for record in run_benchmarks(arguments.size, groups, arguments.seed):
            status = "met" if record["met"] else "missed"
            print("{job} ({size}): {seconds:.4g} s, {ratio:.2f}x, {}. {notes}".format(status, **record))
            records.append(record)
    print_records(records, arguments.format)


if __name__ == "__main__":
    main()
