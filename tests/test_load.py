"""The rules of loading: formats, columns, ids, times, repeats and bad rows."""

import bz2
import gzip
import json
import lzma
import zipfile
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from reference import Event
from support import fetch_counts, fetch_rows, subtract_days, write_events

from tbstore.errors import LoadError
from tbstore.events import pipeline, writer
from tbstore.events.readers import layouts
from tbstore.events.readers.tables import read_table
from tbstore.events.staging import chunks, scan, sorting
from tbstore.events.staging.arrays import sort_groups

CSV = """user_id,time,event,item,value
007,2024-01-01 10:00:00,View,a,1.5
007,2024-01-01 11:00:00,view,a,1
8,2024-01-02 00:00:00,buy,,
"""
EXPECTED_COUNTS = [("007", "view", "a", date(2024, 1, 1), 2, 2.5), ("8", "buy", "(none)", date(2024, 1, 2), 1, 0.0)]


def read_sample_frame(file):
    return pd.read_csv(file(CSV), dtype={"user_id": str})


def write_sample_zip(file):
    path = file("", "events.zip")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("events.csv", CSV)
    return path


WRITERS_BY_FORMAT = {
    "csv": lambda file: file(CSV, "it's [1].csv"),
    "excel csv": lambda file: file("\ufeff" + CSV.replace("\n", "\r\n")),
    "tsv": lambda file: file(CSV.replace(",", "\t"), "events.tsv"),
    "gzip": lambda file: file(gzip.compress(CSV.encode()), "events.csv.gz"),
    "bzip2": lambda file: file(bz2.compress(CSV.encode()), "events.csv.bz2"),
    "xz": lambda file: file(lzma.compress(CSV.encode()), "events.csv.xz"),
    "zstd": lambda file: file(pa.compress(CSV.encode(), "zstd", asbytes=True), "events.csv.zst"),
    "zip": write_sample_zip,
    "jsonl": lambda file: file(read_sample_frame(file).to_json(orient="records", lines=True), "events.jsonl"),
    "jsonl gzip": lambda file: file(gzip.compress(WRITERS_BY_FORMAT["jsonl"](file).read_bytes()), "events.jsonl.gz"),
    "parquet": lambda file: file(
        read_sample_frame(file).astype({"time": "datetime64[ns]"}).to_parquet(), "events.parquet"
    ),
}


@pytest.mark.parametrize("file_format", WRITERS_BY_FORMAT)
def test_formats_give_equal_counts(store, file, file_format):
    store.load(WRITERS_BY_FORMAT[file_format](file))
    assert fetch_counts(store) == EXPECTED_COUNTS


def test_load_prints_column_mapping_and_summary(cli, file):
    result = cli.run("load", file(CSV + ",2024-01-02,view,a,\n9,2024-01-02,spam,a,\n"), "--where", "event <> 'spam'")
    assert "user = user_id, time = time, item = item, event type = event" in result.stderr
    assert "Days are in UTC" in result.stderr
    assert "3 events, 2 users, 2 items, 2 days (2024-01-01 to 2024-01-02)" in result.stdout
    assert "1 row: no user" in result.stdout
    assert "1 row: left out by --where" in result.stdout


@pytest.mark.parametrize(
    ("header", "error_message"),
    [
        ("who,when,what", "Name it with --user and --time"),
        ("user_id,customer_id,date", "the user could be user_id or customer_id"),
        ("user_id,date,thing", "Name it with --item"),
    ],
)
def test_inference_error_lists_columns(cli, file, header, error_message):
    message = cli.run_failing("load", file(f"{header}\n1,2024-01-01,2\n"))
    assert error_message in message
    assert header.replace(",", ", ") in message


def test_load_mixes_formats_and_column_orders(store, file):
    other = file(json.dumps({"item": "a", "ts": "2024-01-01T12:00Z", "user": "007", "action": "view"}), "more.json")
    store.load([file(CSV), other])
    assert fetch_counts(store)[0][4] == 3


def test_ids_stay_text(store, file):
    unchanged_ids = [
        "007",
        "7",
        "-8845298781299428018",
        "31733645.3711323316",
        "1e5",
        "1.50",
        "007.0",
        "O'Neil %s",
        "é",
    ]
    rows = [*unchanged_ids, " 17850.0 ", "17850", "", "None", "null", "NaN", "undefined"]
    summary = store.load(file("user,day,item\n" + "".join(f"{raw_id},2024-01-01,{raw_id}\n" for raw_id in rows)))
    assert {(row[0], row[2], row[4]) for row in fetch_counts(store)} == {(i, i, 1) for i in unchanged_ids} | {
        ("17850", "17850", 2)
    }
    assert summary.skipped_rows == {"no user": 5}


def test_json_numbers_keep_digits(store, file):
    ids = ["-8845298781299428018", "31733645.3711323316"]
    store.load(file("".join(f'{{"user": {raw_id}, "day": "2024-01-01"}}\n' for raw_id in ids), "events.jsonl"))
    assert [row[0] for row in fetch_counts(store)] == ids


def test_late_json_key_is_detected(store, file):
    view = '{"user": 1, "day": "2024-01-01", "item": "a"}\n'
    store.load(file(view * 30_000 + view.replace("}", ', "revenue": 9.5}'), "events.jsonl"))
    assert fetch_counts(store)[0][4:] == (30_001, 9.5)


def test_load_rejects_inexact_float_id(store, file):
    frame = pd.DataFrame({"user": [17850.0, None, 8845298781299428018.0], "day": date(2024, 1, 1)})
    with pytest.raises(LoadError, match=r"row 3, column user: .* lost digits"):
        store.load(file(frame.to_parquet(), "events.parquet"))


def test_expressions_infer_column_types(store, file):
    rows = "Shop,No,Day,Clock,Code,Qty,Unit Price,Cap\n1,007,2024-01-01,23:30,0042,10,2.5,9\n"
    rows += "1,8,2024-01-01,10:00,0042,2,1,9\n"
    store.load(
        file(rows),
        user="Shop || '-' || No",
        time="Day || ' ' || Clock",
        item="code",
        count="Qty",
        value='Qty * "Unit Price"',
        where="Qty > Cap AND Code LIKE '00%' AND year(Day) = 2024",
    )
    assert fetch_counts(store) == [("1-007", "event", "0042", date(2024, 1, 1), 10, 25.0)]


@pytest.mark.parametrize("where", ["Quantty > 0", "value >", "1; DROP TABLE sample"])
def test_invalid_expression_lists_columns(cli, file, where):
    assert "columns are: user_id, time, event" in cli.run_failing("load", file(CSV), "--where", where)


@pytest.mark.parametrize(
    ("time", "options", "day"),
    [
        ("2024-07-01 02:00:00", {}, 1),
        ("2024-07-01T02:00:00Z", {}, 30),
        ("2024-07-01T08:00:00+05:30", {}, 30),
        ("2024-07-01 02:00:00", {"source_timezone": "UTC"}, 30),
        ("2024-07-01 04:30:00", {"source_timezone": "UTC"}, 1),
        ("2024-07-01", {"source_timezone": "UTC"}, 1),
        ("20240701", {}, 1),
        ("1719799200", {}, 30),
        ("1719799200000", {}, 30),
        ("1719799200000000", {}, 30),
        ("01/07/2024 02:00", {"time_format": "%d/%m/%Y %H:%M"}, 1),
    ],
)
def test_days_use_store_time_zone(store, file, monkeypatch, time, options, day):
    monkeypatch.setenv("PGTZ", "Pacific/Kiritimati")
    store.init(timezone="America/New_York")
    store.load(file(f"user,time\n1,{time}\n"), **options)
    assert fetch_counts(store)[0][3].day == day


def test_last_event_time_is_stored(store, file):
    store.load(file(CSV))
    last = fetch_rows(store, "SELECT last_event_at FROM tb.loaded_counts WHERE user_id = '007'")
    assert last == [(datetime(2024, 1, 1, 11, tzinfo=UTC),)]


@pytest.mark.parametrize(
    ("row", "error_message"),
    [
        ("1,yesterday,view,a,1,1", "line 5, column time: 'yesterday' is not a time"),
        ("1,31/02/2024,view,a,1,1", "line 5, column time: '31/02/2024' is not a time.*--time-format"),
        ("1,,view,a,1,1", "line 5, column time: an empty value"),
        ("1,2999-01-01,view,a,1,1", "line 5, column time: '2999-01-01' is in the future"),
        ("1,1970-01-01,view,a,1,1", "line 5, column time: '1970-01-01' is before"),
        ("1,2024-01-01,,a,1,1", "line 5, column event: an empty value"),
        ("1,2024-01-01,view,a,lots,1", "line 5, column value: 'lots' is not a number"),
        ("1,2024-01-01,view,a,inf,1", "line 5, column value: 'inf' is too large"),
        ("1,2024-01-01,view,a,1,-1", "line 5, column count: '-1' is not a whole number"),
        ("1,2024-01-01,view,a,1,1.5", "line 5, column count: '1.5' is not a whole number"),
        ("1,2024-01-01,view,a\0b,1,1", "line 5, column item: .* NUL"),
        (f"1,2024-01-01,view,{'a' * 1001},1,1", "line 5, column item: .* over 1000 bytes"),
        ("1,2024-01-01,view,a,1", "line 5: .* 5 fields, and the header has 6"),
        ("1,2024-01-01,view,a,b,1,1", "line 5: .* 7 fields"),
        ('1,2024-01-01,view,a,1,"1', "line 5: not a well-formed CSV row"),
    ],
    ids=range(15),
)
def test_bad_row_aborts_load_with_location(store, file, row, error_message):
    start = 'user,time,event,item,value,count\n1,2024-01-01,view,"two\nlines",1,1\n\n'
    with pytest.raises(LoadError, match=f"bad.csv, {error_message}"):
        store.load([file(CSV), file(f"{start}{row}\n1,2024-01-01,view,a,1,1\n", "bad.csv")])
    assert fetch_rows(store, "SELECT * FROM tb.loads") == []
    assert fetch_rows(store, "SELECT * FROM tb.daily_counts") == []


@pytest.mark.parametrize("row", ["2,2024-01-01,a,b", "2,2024-01-01", '2,2024-01-01,"a'])
def test_malformed_row_at_scan_boundary_loses_no_rows(store, file, tmp_path, monkeypatch, row):
    monkeypatch.setattr(layouts, "MAX_LINE_BYTES", 160)  # A parallel scan segment then has ten of these lines.
    valid_row = "1,2024-01-01,aa\n"
    path = file(f"user,time,item \n{valid_row * 90}{row}\n{valid_row * 5}")
    assert store.load(path, dry_run=True, bad_rows=tmp_path / "bad.csv").events == 95
    with pytest.raises(LoadError, match="line 92: not a well-formed CSV row"):
        read_table(path)


def test_quoted_line_break_at_scan_boundary_loads(store, file, monkeypatch):
    monkeypatch.setattr(layouts, "MAX_LINE_BYTES", 160)
    valid_row = "1,2024-01-01,aa\n"
    quoted_lines = "1,yyyy-mm-dd,aa\n" * 4  # With times, they would be rows between stray quotes.
    path = file(f'user,time,item \n{valid_row * 77}1,2024-01-01,"a\n{quoted_lines}1,yyyy-mm-dd,a"\n{valid_row * 5}')
    assert store.load(path, dry_run=True).events == 83


def test_load_rejects_truncated_file(cli, file):
    assert "cut.csv.gz cannot be read" in cli.run_failing("load", file(gzip.compress(CSV.encode())[:-12], "cut.csv.gz"))
    assert "cut.jsonl, line 2" in cli.run_failing(
        "load", file('{"user": 1, "day": "2024-01-01"}\n{"user": 2, "da', "cut.jsonl")
    )
    assert "no file at" in cli.run_failing("load", "absent.csv")


def test_load_skips_file_with_same_content_and_options(store, file):
    first = store.load([file(CSV), file(CSV, "copy.csv")])
    assert (first.events, len(first.skipped_files)) == (3, 1)
    assert store.load(file(CSV, "renamed.csv"), add=True).load_id is None
    assert fetch_counts(store) == EXPECTED_COUNTS
    assert store.load(file(CSV), source="app").events == 3
    assert [row[4] for row in fetch_counts(store)] == [4, 2]


def test_overlap_requires_add_or_replace(cli, store, file):
    store.load(file(CSV))
    overlapping_path = file("user_id,time,event,item\n9,2024-01-01,view,b\n", "overlapping.csv")
    message = cli.run_failing("load", overlapping_path)
    assert all(part in message for part in ("2024-01-01", "'view'", "--add", "--replace"))
    assert fetch_counts(store) == EXPECTED_COUNTS
    assert "Replaced 2 earlier events on 1 day" in cli.run("load", overlapping_path, "--replace").stdout
    assert fetch_counts(store) == [EXPECTED_COUNTS[1], ("9", "view", "b", date(2024, 1, 1), 1, 0.0)]


def test_replaced_file_is_restored_only_when_loaded_alone(store, file):
    original = file(CSV)
    corrected = file("user_id,time,event,item\n9,2024-01-01,view,b\n", "corrected.csv")
    store.load(original)
    store.load(corrected, replace=True)
    assert store.load([original, corrected], replace=True).load_id is None
    with pytest.raises(LoadError, match="count it twice"):
        store.load(original, add=True)
    store.load(original, replace=True)
    assert fetch_counts(store) == EXPECTED_COUNTS


def test_unloaded_file_can_be_reloaded(cli, store, file):
    store.load(file(CSV))
    assert "Removed 3 events" in cli.run("unload", 1).stdout
    assert fetch_counts(store) == []
    assert "no load 1" in cli.run_failing("unload", 1)
    store.load(file(CSV))
    assert fetch_counts(store) == EXPECTED_COUNTS


def test_load_rejects_user_key_collision(store, file):
    store.load(file(CSV))
    store.fetch_rows("UPDATE tb_private.users SET user_id = 'other' WHERE user_id = '8'")
    with pytest.raises(LoadError, match="'8' and 'other' have the same 64-bit key"):
        store.load(file(CSV), source="app")


def test_id_validation_is_consistent_across_chunks(store, file, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "SCAN_BATCH_SIZE", 2)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    rows = [
        "1,a,1",
        "1.0,b,1",
        "#REF!,a,1",
        "2,1E+15,0",
        "null,1E+15,1",
        "3,c,0",
        " 1,a ,2",
        "4,spam,1",
        "#REF!,spam,1",
    ]
    path = file("day,user,item,count\n" + "".join(f"2024-01-01,{row}\n" for row in rows))
    summary = store.load(path, where="item <> 'spam'", bad_rows=tmp_path / "bad.csv")
    assert [(row[0], row[2], row[4]) for row in fetch_counts(store)] == [("1", "a", 3), ("1", "b", 1)]
    assert list(summary.skipped_rows.values()) == [2, 1, 1, 2]  # --where, no user, zero, bad.
    assert fetch_rows(store, "SELECT (SELECT count(*) FROM tb.users), count(*) FROM tb.pairs") == [(1, 2)]


def test_load_rejects_daily_count_overflow(store, file):
    with pytest.raises(LoadError, match="over 2,147,483,647 events for one item in a day"):
        store.load(file("user,day,count\n" + "1,2024-01-01,2000000000\n" * 2))


def test_sort_groups_handles_key_overflow():
    keys = np.random.default_rng(0).choice([0, 5, 2**31 - 1], (3, 200))
    order, starts = sort_groups(*keys)
    assert np.array_equal(keys[:, order[starts]], np.unique(keys, axis=1))


def test_batch_size_and_bulk_path_do_not_change_results(new_store, tmp_path, monkeypatch):
    events = [Event(f"u{n % 7}", "view", f"i{n % 5}", subtract_days(n * n % 150)) for n in range(600)]
    path = write_events(tmp_path / "events.csv", events)

    def load_and_read_store():
        with new_store() as store:
            store.load(path)
            indexes = fetch_rows(store, "SELECT indexdef FROM pg_indexes WHERE schemaname = 'tb_private' ORDER BY 1")
            activity = fetch_rows(store, "SELECT user_id, item, last_day, days, user_first_day FROM tb.activity")
            return indexes, sorted(activity), fetch_counts(store)

    expected = load_and_read_store()
    monkeypatch.setattr(pipeline, "BATCH_ROW_COUNT", 11)
    monkeypatch.setattr(scan, "SCAN_BATCH_SIZE", 70)
    monkeypatch.setattr(sorting, "SORT_BATCH_SIZE", 50)
    monkeypatch.setattr(sorting, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(writer, "MIN_BULK_ROW_COUNT", 0)
    assert load_and_read_store() == expected
