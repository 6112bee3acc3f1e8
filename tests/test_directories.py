"""The directories that Spark, Hive, Delta and BigQuery write, and the loader's own temporary directory."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from urllib.parse import quote

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import fetch_rows

from tbstore.errors import LoadError
from tbstore.events.readers.directories import expand_paths
from tbstore.operations.config import SourceConfig
from tbstore.operations.source_loader import load_source

UNDATED_CSV = "user_id,item\nu1,p1\n"
DATED_CSV = "user_id,time,item\nu1,2024-03-01,p1\n"
DELTA_HEADER = [{"protocol": {"minReaderVersion": 1}}, {"metaData": {"id": "table"}}]


@pytest.fixture(scope="module")
def empty_store(new_store):
    with new_store() as store:
        store.init()
        yield store


@pytest.fixture
def write_tree(tmp_path):
    """A function that writes text, bytes or Arrow tables by relative path, and returns their root directory."""

    def write_files(contents_by_name):
        for name, content in contents_by_name.items():
            path = tmp_path / "table" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, pa.Table):
                pq.write_table(content, path)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "table"

    return write_files


def preview_events(store, path, **options):
    counts = store.load(path, dry_run=True, **options).first_counts
    return [(str(row["day"]), row["event_type"], row["item"], row["events"]) for row in counts]


def list_names(paths):
    return [path.name for path in expand_paths(paths)]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(UNDATED_CSV.encode()),
        '{"user_id": "u1", "item": "p1"}',
        pa.table({"user": ["u1"], "item": ["p1"]}),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_partitions_with_equal_bytes_are_distinct(empty_store, write_tree, content):
    names = ["dt=2024-03-01/event=add%20to%2Fcart", "dt=2024-03-01/event=view", "dt=2024-03-02/event=view"]
    directory = write_tree({f"{name}/000000_0": content for name in names})
    assert preview_events(empty_store, directory) == [
        ("2024-03-01", "add to/cart", "p1", 1),
        ("2024-03-01", "view", "p1", 1),
        ("2024-03-02", "view", "p1", 1),
    ]


def test_later_load_adds_only_new_partition(store, write_tree):
    directory = write_tree({"date=2024-03-01/part-0.csv": UNDATED_CSV})
    store.load(directory)
    # An earlier version recorded only the digest of the content.
    store.fetch_rows("UPDATE tb_private.load_files SET digest = split_part(digest, '/', 1)")
    for day in ("2024-03-02", "2024-03-03"):
        write_tree({f"date={day}/part-0.csv": UNDATED_CSV})
        summary = store.load(directory)
        assert (summary.files, summary.events, summary.replaced_events) == (1, 1, 0)
    assert store.load(directory).load_id is None
    assert fetch_rows(store, "SELECT count(DISTINCT day), sum(events) FROM tb.daily_counts") == [(3, 3)]


def test_equal_events_in_sibling_partitions_all_count(store, write_tree):
    content = "user_id,time,item\n" + "".join(f"u{index},2024-03-01 10:00:{index:02},p1\n" for index in range(20))
    directory = write_tree({f"country={country}/part-0.csv": content for country in ("DE", "FR")})
    assert store.load(directory).events == 40
    write_tree({"country=US/part-0.csv": content})
    assert store.load(directory).events == 20
    write_tree({"country=US/part-0.csv": content + "u1,2024-03-01 11:00:00,p1\n"})
    assert store.load(directory).events == 1
    assert fetch_rows(store, "SELECT sum(events) FROM tb.daily_counts") == [(61,)]


@pytest.mark.parametrize(
    ("key", "event_count"),
    [("country", 2), ("app_version", 2), ("conversion", 2), ("job_title", 2), ("batch_id", 1), ("snapshot", 1)],
)
def test_key_decides_whether_equal_partitions_are_copies(empty_store, write_tree, key, event_count):
    directory = write_tree({f"{key}={value}/part-0.csv": DATED_CSV for value in (1, 2)})
    assert empty_store.load(directory, dry_run=True).events == event_count


def test_partition_values_are_columns(empty_store, write_tree):
    names = ["sku=007", "sku=__HIVE_DEFAULT_PARTITION__", "sku=8"]
    directory = write_tree({f"year=2024/month=3/day=01/{name}/part-0.csv": "user_id\nu1\n" for name in names})
    assert preview_events(empty_store, directory, where="year = 2024") == [
        ("2024-03-01", "event", item, 1) for item in ("(none)", "007", "8")
    ]
    archive = shutil.make_archive(directory, "zip", directory)
    assert len(preview_events(empty_store, archive)) == 3


@pytest.mark.parametrize("column", ["date", "Date", "order_date"])
def test_file_column_wins_over_directory(empty_store, write_tree, column):
    table = pa.table({"user": ["u1"], column: ["2024-03-01"], "product": ["p1"]})
    directory = write_tree({f"date=2024-03-{day}/orders.parquet": table for day in (10, 11)})
    assert preview_events(empty_store, directory) == [("2024-03-01", "event", "p1", 1)]


def test_directory_is_not_inferred_beside_unknown_time_column(empty_store, write_tree):
    directory = write_tree({"date=2024-03-10/orders.csv": DATED_CSV.replace("time", "purchased_at")})
    with pytest.raises(LoadError, match="--time"):
        empty_store.load(directory, dry_run=True)


def test_markers_and_empty_shards_are_ignored(empty_store, write_tree):
    directory = write_tree(
        {
            "part-00000": DATED_CSV,
            "part-00001": "user_id,time,item\n",
            "part-00002.gz": gzip.compress(b""),
            "events-000000000003.json": "",
            "_temporary/0/task/part-00004": DATED_CSV.replace("p1", "uncommitted"),
            **dict.fromkeys(["_SUCCESS", ".part-00000.crc", "manifest", "SHA256SUMS", "part-5._COPYING_"], "x"),
        }
    )
    for paths in (directory, directory / "*", directory / "**" / "part-*", sorted(directory.iterdir())):
        assert preview_events(empty_store, paths) == [("2024-03-01", "event", "p1", 1)]


def test_shard_without_users_is_skipped(empty_store, write_tree):
    contents = {
        f"user_id={user}/part-0.csv": "time,item\n2024-03-01,a\n" for user in ("u1", "__HIVE_DEFAULT_PARTITION__")
    }
    summary = empty_store.load(write_tree(contents), dry_run=True)
    assert (summary.events, summary.skipped_rows) == (1, {"no user": 1})


def test_scheduled_source_skips_markers_and_empty_shards(store, write_tree):
    directory = write_tree({"part-00000": "", "_SUCCESS": "", "_temporary/0/part-00001": DATED_CSV})
    source = SourceConfig(files="**/*")
    for expected_count in (0, 1):
        for path in directory.rglob("*"):
            os.utime(path, (0, 0))  # A recently modified file delays the run.
        with psycopg.connect(store.url, autocommit=True) as connection:
            summaries = list(load_source(connection, "spark", source, directory, None))
        assert sum(summary.events for summary in summaries) == expected_count
        write_tree({"part-00001": DATED_CSV})


def test_uncommitted_spark_files_are_ignored(write_tree):
    old, new, retried, running = (f"part-{index}-tid-{tid}-a.csv" for index, tid in enumerate([1, 2, 2, 3]))
    directory = write_tree(
        {
            **dict.fromkeys([old, new, retried, running, "_started_1", "_started_2", "_started_3"], ""),
            "_committed_1": json.dumps({"added": [old], "removed": []}),
            "_committed_2": json.dumps({"added": [new], "removed": [old]}),
            **dict.fromkeys(["stream/a.csv", "stream/b.csv"], ""),
            "stream/_spark_metadata/0": 'v1\n{"path": "s3://bucket/stream/a.csv", "action": "add"}',
        }
    )
    assert list_names(directory) == [new, "a.csv"]


def format_commit(version, *actions):
    return {f"_delta_log/{version:020}.json": "\n".join(map(json.dumps, actions))}


def test_delta_log_selects_files(write_tree):
    names = ["a.parquet", "b.parquet", "c.parquet", "uncommitted.parquet"]
    paths = [f"time=10%3A00/{name}" for name in names]
    additions = [{"add": {"path": quote(path)}} for path in paths]
    directory = write_tree(
        dict.fromkeys(paths, "")
        | format_commit(0, *DELTA_HEADER, *additions[:2])
        | format_commit(1, additions[2], {"remove": additions[0]["add"]})
    )
    for pattern in (directory, directory / "*" / "*.parquet", [directory / path for path in paths]):
        assert list_names(pattern) == names[1:3]
    with pytest.raises(LoadError, match="Delta table has removed"):
        list_names(directory / paths[0])

    (directory / "_delta_log" / f"{0:020}.json").unlink()
    with pytest.raises(LoadError, match=r"Delta table .* lacks version 0"):
        list_names(directory)
    checkpoint = pa.Table.from_struct_array(pa.array([*DELTA_HEADER, *additions[:2]]))
    incomplete_name = f"_delta_log/{1:020}.checkpoint.{1:010}.{2:010}.parquet"
    write_tree({f"_delta_log/{0:020}.checkpoint.parquet": checkpoint, incomplete_name: checkpoint})
    assert list_names(directory) == names[1:3]
    (directory / paths[1]).unlink()
    with pytest.raises(LoadError, match=r"lacks its file b\.parquet"):
        list_names(directory)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (format_commit(0, *DELTA_HEADER, {"add": {"path": "a", "deletionVector": {"cardinality": 1}}}), "deletion"),
        (
            format_commit(0, DELTA_HEADER[0], {"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}),
            "Delta .* column mapping",
        ),
        ({"metadata/v1.metadata.json": "{}"}, "Iceberg"),
        ({".hoodie/hoodie.properties": ""}, "Hudi"),
    ],
)
def test_table_with_hidden_deletions_is_rejected(write_tree, metadata, cause):
    directory = write_tree({"data/a.parquet": ""} | metadata)
    for pattern in (directory, directory / "data" / "*.parquet"):
        with pytest.raises(LoadError, match=cause):
            list_names(pattern)


def test_ga4_daily_table_supersedes_intraday_table(write_tree):
    names = ["events_20240301.json", "events_intraday_20240302.json", "events_intraday_20240301-000000000000.json"]
    assert list_names(write_tree(dict.fromkeys(names, "")) / "events_*") == names[:2]


SCRATCH_PROGRAM = """
import os, signal, sys, threading
from tbstore.events.scratch import create_scratch_directory

def hold_copy():
    with create_scratch_directory() as directory:
        (directory / "copy").write_text("user_id")
        print("ready", flush=True)
        sys.stdin.read()

with create_scratch_directory():
    pass
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""


@pytest.mark.parametrize(
    ("statement", "expected_status"),
    [
        ("hold_copy()", -signal.SIGTERM),
        ("threading.Thread(target=hold_copy).start()", -signal.SIGTERM),
        ("signal.signal(signal.SIGTERM, lambda *_: os._exit(7)); hold_copy()", 7),
    ],
    ids=["default", "thread", "own handler"],
)
def test_sigterm_removes_temporary_copies(tmp_path, statement, expected_status):
    command = [sys.executable, "-c", SCRATCH_PROGRAM + statement]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert process.wait(10) == expected_status
    deadline = time.monotonic() + (0 if statement == "hold_copy()" else 10)
    while any(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(tmp_path.iterdir())
