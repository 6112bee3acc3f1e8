"""Time every command, view and API call on event logs of several shapes, to find operations that scale badly."""

import argparse
import math
import os
import re
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil
from psycopg import sql

import tbstore
from benchmarks.harness import Measurement, get_peak_memory_mb, run_isolated
from tbstore.cli.output import print_records
from tbstore.errors import TbstoreError
from tbstore.store import Store

LAST_DAY = date(2011, 12, 9)  # As in Online Retail.
RETAIL_DIRECTORY = Path(os.environ.get("TBSTORE_DATA", "data")) / "online_retail" / "by-day"


@dataclass(frozen=True)
class Shape:
    """A synthetic event log whose users and items churn, optionally with outlier users."""

    daily_visits: int = 1000
    days: int = 91
    heavy_items: int = 0  # The number of distinct items of each of five heavy users.
    one_visit_users: int = 0
    id_padding: int = 0  # The length of each id's prefix, in units of 32 characters.

    def scale_counts(self, factor: float) -> Self:
        return replace(
            self,
            daily_visits=round(self.daily_visits * factor),
            heavy_items=round(self.heavy_items * factor),
            one_visit_users=round(self.one_visit_users * factor),
        )

    def _build_padded_id(self, column: str) -> str:
        return f"repeat(md5({column}::text), {self.id_padding}) || {column}"

    def build_events_query(self) -> str:
        """Return a deterministic DuckDB query for the events."""
        daily = self.daily_visits
        return f"""
        WITH visits AS (
            SELECT v, v // {daily} AS age, age * {daily} // 10 + hash(v) % {6 * daily} AS user_number
            FROM range({daily * self.days}) AS visits (v)
        ), events AS (
            SELECT 'u' || user_number AS user_number, age, hash(v, n, 1) % 10 AS event_type_number,
                (
                    user_number // 1000 * 50 + pow(hash(user_number, hash(v, n) % 8) % 1000 / 1000, 4) * {2 * daily}
                )::int AS item_number
            FROM visits, range(4) AS steps (n)
            UNION ALL SELECT 'heavy' || u, hash(u, i) % 50, hash(i, u) % 10, i
            FROM range(5) AS users (u), range({self.heavy_items}) AS items (i)
            UNION ALL SELECT 'once' || u, u % {self.days}, hash(u) % 10, hash(u, 1) % {2 * daily}
            FROM range({self.one_visit_users}) AS users (u)
        )
        SELECT {self._build_padded_id("user_number")} AS user_id, DATE '{LAST_DAY}' - age::int AS day,
            {self._build_padded_id("item_number")} AS item,
            coalesce(['purchase', 'search', 'click', 'impression'][event_type_number::int + 1], 'view') AS event_type
        FROM events
        """


SHAPES = {
    "three-months": Shape(),
    "two-years": Shape(days=730),
    "heavy-users": Shape(heavy_items=100_000),
    "one-visit": Shape(one_visit_users=1_000_000),
    "long-ids": Shape(id_padding=8),
    "retail": None,
}
RETAIL_EVENTS = f"""
SELECT CustomerID::int::text AS user_id, InvoiceDate::date AS day, StockCode AS item,
    if(Quantity > 0, 'purchase', 'return') AS event_type
FROM read_csv('{RETAIL_DIRECTORY}/*.csv', types = {{StockCode: text, InvoiceNo: text, CustomerID: double}})
WHERE CustomerID > 0
"""
INPUT_QUERIES = {
    "history.csv": f"FROM events WHERE day < '{LAST_DAY}'::date - 1 ORDER BY day",
    "day.csv": f"FROM events WHERE day = '{LAST_DAY}'::date - 1",
    "scheduled.csv": f"FROM events WHERE day = '{LAST_DAY}'",
    "items.csv": "SELECT DISTINCT item, item AS name, 'c' || hash(item) % 50 AS category FROM events",
    "ads.csv": "SELECT DISTINCT 'ad' || hash(item) % 500 AS ad, item AS keyword, 0.2 AS increment FROM events",
}
SYNTHETIC_KEYWORD_EVENTS = (
    "--search-event search --click-event click --impression-event impression --conversion-event purchase"
)
RETAIL_KEYWORD_EVENTS = "--search-event purchase --click-event purchase"
# Each command depends on the state that the previous ones leave. Queries and API calls run between the two lists.
BUILD_COMMANDS = """
--help
init
load history.csv
refresh
load day.csv
load day.csv --replace --where true
unload 3
load day.csv --add --where 1=1
refresh --no-score
status
status --check --max-age 99999
sql 'select * from tb.features' --format csv
items load items.csv
campaign add-many --top-items 3 --event-type purchase
campaign add top --event-type purchase --item {item}
train
audience top --share 0.5 --holdout 0.1 -o audience.csv
explain top {user}
keywords events {keyword_events}
keywords load-ads ads.csv
keywords build-graph
keywords match {item}
keywords train
keywords build
keywords evaluate --size 20 --cache 0 --users 200
run
lift 1 --days 1
report
feast init repo
verify
export-user {user}
"""
DELETE_COMMANDS = """
erase {user}
init --keep-days 64
prune
"""
FEATURE_VIEWS = ("user_item", "user_interests", "user_stats", "user_categories")
API_CALLS = [
    *(f"{call} {view}" for call in ("online", "historical") for view in FEATURE_VIEWS),
    "FeatureMatrix",
    "predict",
    "keyword_client",
    "push",
]
RELATIONS = """
SELECT oid::regclass::text, array(
    SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND atttypid = 'text'::regtype
)
FROM pg_class AS c WHERE relnamespace = 'tb'::regnamespace AND relkind IN ('v', 'm')
UNION ALL
SELECT format('tb.%s(%s)', proname, CASE proargnames[1] WHEN 'as_of' THEN '{past}' ELSE '{past}, {last}' END),
    proargnames
FROM pg_proc WHERE pronamespace = 'tb'::regnamespace AND proretset ORDER BY 1
"""


class Job(NamedTuple):
    name: str
    measure: Callable[[], Measurement]


def _write_input_files(directory: Path, events_query: str) -> Measurement:
    """Write INPUT_QUERIES' files. The measurement's output is the top buyer and the top item of the last 28 days."""
    import duckdb

    (directory / "tbstore.toml").write_text('[sources.default]\nfiles = "scheduled.csv"\n')
    with duckdb.connect() as connection:
        connection.execute(f"CREATE TABLE events AS {events_query}")
        for file_name, query in INPUT_QUERIES.items():
            connection.sql(query).write_csv(str(directory / file_name))
        is_recent_purchase = f"day > '{LAST_DAY}'::date - 28 AND event_type = 'purchase'"
        query = f"SELECT mode(user_id), mode(item) FROM events WHERE {is_recent_purchase}"
        [(user, item)] = connection.sql(query).fetchall()
    return Measurement(output=(user, item))


def _measure_command(directory: Path, arguments: list[str]) -> Measurement:
    command = [sys.executable, "-m", "tbstore", "--db", "store", *arguments]
    measurement = Measurement()
    with measurement.time_block():
        process = subprocess.run(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if process.returncode:
        raise TbstoreError(process.stderr.strip().rpartition("\n")[2])
    cpu_times = os.times()
    measurement.peak_mb = get_peak_memory_mb(resource.RUSAGE_CHILDREN)
    measurement.metrics["cpu"] = cpu_times.children_user + cpu_times.children_system
    return measurement


def _measure_query(store: Store, query: str) -> Measurement:
    measurement = Measurement()
    with store.open_connection() as connection, measurement.time_block():
        connection.execute(f"SET statement_timeout = '60s'; EXPLAIN (ANALYZE, TIMING off) {query}")
    return measurement


def _iter_query_jobs(store: Store, user: str, item: str) -> Iterator[Job]:
    """Yield a full scan of each view and set-returning function in `tb`, and a lookup by each of its keys."""
    days = {"past": f"'{LAST_DAY - timedelta(days=10)}'", "last": f"'{LAST_DAY}'"}
    for relation, columns in store.fetch_rows(RELATIONS).values:
        query = f"SELECT * FROM {relation.format(**days)}"
        name = relation.partition("(")[0]
        yield Job(name, partial(_measure_query, store, query))
        for column, value in {"user_id": user, "item": item, "keyword": item}.items():
            if column in columns:
                lookup = f"{query} WHERE {column} = {sql.quote(value)}"
                yield Job(f"{name}, one {column}", partial(_measure_query, store, lookup))


def _measure_api_call(directory: Path, name: str, user: str, item: str) -> Measurement:
    """Time one of API_CALLS. `name` is the call, and for Feast also the feature view."""
    import pandas as pd
    from feast import FeatureStore

    from tbstore.features.transformer import FeatureMatrix
    from tbstore.keywords.cookie.encryption import generate_key

    store = tbstore.connect(directory / "store")
    feast = FeatureStore(str(directory / "repo"))
    entity = {"user_id": user, "event_type": "purchase", "item": item}
    users = [user, *store.sql("SELECT user_id FROM tb.user_interests ORDER BY md5(user_id) LIMIT 999")["user_id"]]
    timestamps = [pd.Timestamp(LAST_DAY - timedelta(days=index % 20), tz="UTC") for index in range(len(users))]
    rows = pd.DataFrame(entity | {"user_id": users, "event_timestamp": timestamps})
    call_name, _, view = name.partition(" ")
    keys = list(entity) if view == "user_item" else ["user_id"]
    features = [f"{view}:{'events' if view == 'user_stats' else 'intensity'}"]
    calls: dict[str, Callable[[], object]] = {
        "online": lambda: feast.get_online_features(features, [{key: entity[key] for key in keys}]).to_dict(),
        "historical": lambda: feast.get_historical_features(rows[[*keys, "event_timestamp"]], features).to_df(),
        "FeatureMatrix": lambda: FeatureMatrix(store.url).fit_transform(
            pd.DataFrame({"user_id": users, "day": LAST_DAY})
        ),
        "predict": lambda: store.predict("top"),
        "keyword_client": lambda: store.keyword_client(generate_key()).warm_up(),
        "push": lambda: store.push(rows.assign(event_timestamp=pd.Timestamp.now("UTC"))),
    }
    if call_name == "online":  # Warm up: the first request reads the registry.
        calls[call_name]()
    measurement = Measurement()
    with measurement.time_block():
        calls[call_name]()
    return measurement


def _iter_jobs(directory: Path, store: Store, shape: Shape | None) -> Iterator[Job]:
    """Yield all jobs in order, for a log of `shape`, or for Online Retail if that is None."""
    events_query = shape.build_events_query() if shape else RETAIL_EVENTS
    keyword_events = SYNTHETIC_KEYWORD_EVENTS if shape else RETAIL_KEYWORD_EVENTS
    user, item = run_isolated(_write_input_files, directory, events_query).output

    def iter_command_jobs(templates: str) -> Iterator[Job]:
        for template in templates.strip().splitlines():
            arguments = shlex.split(template.format(user=user, item=item, keyword_events=keyword_events))
            yield Job(template, partial(run_isolated, _measure_command, directory, arguments))

    yield from iter_command_jobs(BUILD_COMMANDS)
    yield from _iter_query_jobs(store, user, item)
    for name in API_CALLS:
        yield Job(name, partial(run_isolated, _measure_api_call, directory, name, user, item))
    yield from iter_command_jobs(DELETE_COMMANDS)


def _read_backend_cpu_seconds(postmaster: psutil.Process, background_processes: list[psutil.Process]) -> float:
    """Return the CPU time of the backends that have exited. On a busy machine it varies less than elapsed time."""
    backends = [child for child in postmaster.children() if child not in background_processes]
    psutil.wait_procs(backends, timeout=0.5)
    cpu_times = postmaster.cpu_times()
    return cpu_times.children_user + cpu_times.children_system


def run_survey(
    shape_name: str, scale: float, skip_pattern: str | None, output_directory: Path | None
) -> Iterator[dict[str, Any]]:
    """Yield a record for each job. The store is kept under `output_directory`, or deleted if that is None."""
    shape = SHAPES[shape_name]
    if shape is not None:
        shape = shape.scale_counts(scale)
    with ExitStack() as cleanup:
        if output_directory:
            directory = output_directory / shape_name
        else:
            directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tbstore-")))
        store = tbstore.connect(directory / "store")
        cleanup.callback(store.stop)
        pid_file = next(directory.rglob("postmaster.pid"))
        postmaster = psutil.Process(int(pid_file.read_text().split()[0]))
        background_processes = postmaster.children()
        for job in _iter_jobs(directory, store, shape):
            if skip_pattern and re.search(skip_pattern, job.name):
                continue
            initial_cpu_seconds = _read_backend_cpu_seconds(postmaster, background_processes)
            error_message = None
            try:
                measurement = job.measure()
            except TbstoreError as error:
                measurement = Measurement(math.nan)
                error_message = str(error)
            server_cpu_seconds = _read_backend_cpu_seconds(postmaster, background_processes) - initial_cpu_seconds
            record = {
                "shape": shape_name,
                "job": job.name,
                "seconds": round(measurement.seconds, 4),
                "client_cpu": round(measurement.metrics["cpu"], 2) if measurement.metrics else None,  # Commands only.
                "server_cpu": round(server_cpu_seconds, 2),
                "peak_mb": measurement.peak_mb or None,  # Of the client's largest process.
                "error": error_message,
            }
            print(*record.values(), sep=" | ", file=sys.stderr)
            yield record


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: all whose data is available")
    parser.add_argument("--scale", type=float, default=1, help="multiply the numbers of users and items")
    parser.add_argument("--skip", metavar="REGEX", help="skip the jobs whose name matches")
    parser.add_argument(
        "--keep", metavar="DIRECTORY", type=lambda text: Path(text).resolve(), help="keep the stores in this directory"
    )
    parser.add_argument("--format", choices=["table", "csv", "json"], default="table")
    arguments = parser.parse_args()
    shape_names = arguments.shape or [name for name, shape in SHAPES.items() if shape or RETAIL_DIRECTORY.is_dir()]
    records = []
    for shape_name in shape_names:
        records.extend(run_survey(shape_name, arguments.scale, arguments.skip, arguments.keep))
    print_records(records, arguments.format)


if __name__ == "__main__":
    main()
