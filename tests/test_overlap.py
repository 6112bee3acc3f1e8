"""Input that overlaps what the store has: late rows, shards, new exports, corrections and tables."""

import gzip
from datetime import timedelta

import pandas as pd
import pytest
from event_support import assert_stored_events, generate_events, read_counts, write_event_log
from support import DAY, fetch_rows, subtract_days

from tbstore.errors import LoadError, OverlapError, QueryError, RunError

POLICIES = ["stop", "add", "replace"]


@pytest.fixture
def run_source(store, tmp_path):
    """Return a function that writes files into a scheduled source, and runs it."""

    def run_pipeline(on_overlap, files, options=""):
        for name, events in files.items():
            write_event_log(tmp_path / "web" / name, events)
        (tmp_path / "tbstore.toml").write_text(f'[sources.web]\nfiles = "web"\non_overlap = "{on_overlap}"\n{options}')
        return store.run(tmp_path / "tbstore.toml")

    return run_pipeline


@pytest.fixture
def load_log(store, tmp_path):
    return lambda name, events, **options: store.load(write_event_log(tmp_path / name, events), **options)


def change_values(events):
    return [event._replace(value=event.value + 10) if index % 7 == 0 else event for index, event in enumerate(events)]


@pytest.mark.parametrize("names", [("1.csv", "2.csv"), ("latest.csv", "latest.csv")])
@pytest.mark.parametrize("on_overlap", POLICIES)
def test_late_row_is_added(store, run_source, on_overlap, names):
    yesterday = generate_events(subtract_days(2), 1001)
    today = generate_events(subtract_days(1), 1000)
    late_row = yesterday.pop(500)
    run_source(on_overlap, {names[0]: yesterday})
    assert run_source(on_overlap, {names[1]: [late_row, *today]})["events"] == 1001
    assert_stored_events(store, [*yesterday, late_row, *today])


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Tokyo"])
@pytest.mark.parametrize("on_overlap", POLICIES)
def test_files_split_in_another_zone_are_summed(store, run_source, on_overlap, zone):
    store.init(timezone=zone)
    files = {f"{9 - age}.csv": generate_events(subtract_days(age), 1200) for age in (4, 3, 2, 1)}
    run_source(on_overlap, dict(list(files.items())[:1]))
    run_source(on_overlap, dict(list(files.items())[1:]))
    assert_stored_events(store, [event for events in files.values() for event in events], zone)


@pytest.mark.parametrize("in_one_run", [False, True])
@pytest.mark.parametrize("on_overlap", ["add", "replace"])
def test_shards_are_summed_and_individually_corrected(store, run_source, on_overlap, in_one_run):
    events = generate_events(subtract_days(1), 216, user_count=6, item_count=2)
    shards = {f"part-{index}.csv": events[index::3] for index in range(3)}
    for files in [shards] if in_one_run else [{name: shard} for name, shard in shards.items()]:
        run_source(on_overlap, files)
    assert_stored_events(store, events)
    corrected = change_values(events[1::3])[5:]
    run_source("replace", {"part-1.csv": corrected})
    assert_stored_events(store, events[0::3] + corrected + events[2::3])


@pytest.mark.parametrize("kept_rows", [20, 150])
def test_truncated_file_is_restored(store, run_source, kept_rows):
    events = generate_events(subtract_days(1), 200)
    run_source("replace", {"1.csv": events})
    if kept_rows == 20:
        with pytest.raises(RunError, match="replace 200 events with 20"):
            run_source("replace", {"1.csv": events[:kept_rows]})
        assert_stored_events(store, events)
    else:
        run_source("replace", {"1.csv": events[:kept_rows]})
        assert_stored_events(store, events[:kept_rows])
    run_source("replace", {"1.csv": events})
    assert_stored_events(store, events)


@pytest.mark.parametrize("options", [{}, {"add": True}, {"replace": True}])
def test_appended_file_changes_only_own_events(store, load_log, options):
    events = generate_events(subtract_days(2), 100, day_count=2)
    other_events = generate_events(subtract_days(2), 100, seed=1)
    load_log("log.csv", events[:60])
    load_log("other.csv", other_events, add=True)
    summary = load_log("log.csv", events, **options)
    assert (summary.events, summary.duplicate_events, summary.replaced_events) == (140, 60, 0)
    assert_stored_events(store, events + other_events)


def test_rotated_and_reexported_logs_count_once(store, run_source, tmp_path):
    events = generate_events(subtract_days(3), 100, day_count=3, user_count=3, item_count=1)
    run_source("add", {"app.log": events[:130]})
    run_source("add", {"app.log": events[250:], "app.log.1": events[:250]})
    assert_stored_events(store, events)
    (tmp_path / "web/app.log.1.gz").write_bytes(gzip.compress((tmp_path / "web/app.log.1").read_bytes()))
    assert run_source("add", {"export.csv": sorted(events), "start.csv": events[:50]})["events"] == 0
    assert_stored_events(store, events)


@pytest.mark.parametrize(
    ("option", "change"),
    [
        ('value = "2 * value"', lambda event: event._replace(value=2 * event.value)),
        ("item = \"'x' || item\"", lambda event: event._replace(item="x" + event.item)),
        ('event_id = "event_id"', lambda event: event),
    ],
)
def test_changed_option_does_not_duplicate_file(store, run_source, option, change):
    events = generate_events(subtract_days(2), 50, day_count=2)
    run_source("add", {"1.csv": events[:80]})
    run_source("add", {"1.csv": events}, option)
    assert_stored_events(store, list(map(change, events)))


@pytest.mark.parametrize("options", ["", 'event_id = "event_id"'])
@pytest.mark.parametrize("in_one_run", [False, True])
@pytest.mark.parametrize("on_overlap", POLICIES)
def test_windows_that_overlap_within_days_count_once(store, run_source, on_overlap, in_one_run, options):
    events = generate_events(subtract_days(4), 200, day_count=4, user_count=10, item_count=3)
    windows = [(0, 330), (60, 450), (445, 690), (250, 690), (500, 800)]
    files = {f"{index}.csv": events[start:stop] for index, (start, stop) in enumerate(windows)}
    for run_files in [files] if in_one_run else [{name: window} for name, window in files.items()]:
        run_source(on_overlap, run_files, options)
    assert_stored_events(store, events)


def test_overlapping_files_of_one_command_count_once(store, tmp_path):
    events = generate_events(subtract_days(3), 100, day_count=3)
    paths = [write_event_log(tmp_path / f"{start}.csv", events[start : start + 150]) for start in (0, 70, 150)]
    assert (store.load(paths, dry_run=True).events, read_counts(store)) == (300, {})
    summary = store.load(paths)
    assert (summary.events, summary.duplicate_events) == (300, 150)
    assert_stored_events(store, events)
    assert (store.unload(summary.load_id), read_counts(store)) == (300, {})


@pytest.mark.parametrize("name", ["history.csv", "correction.csv"])
def test_unload_reverts_correction(store, load_log, name):
    events = generate_events(subtract_days(3), 100, day_count=3)
    load_log("history.csv", events)
    on_day = [event for event in events if event.event_timestamp.date() == subtract_days(2)]
    corrected = change_values([event for index, event in enumerate(on_day) if index % 10])
    with pytest.raises(OverlapError, match="--replace if the input corrects"):
        load_log(name, corrected)
    assert_stored_events(store, events)
    summary = load_log(name, corrected, replace=True)
    assert_stored_events(store, [event for event in events if event not in on_day] + corrected)
    store.unload(summary.load_id)
    assert_stored_events(store, events)


def test_unload_of_middle_version_keeps_latest(store, load_log):
    versions = [generate_events(subtract_days(1), 100)]
    versions += [change_values(versions[0][10:]), change_values(versions[0][5:90])]
    load_ids = [load_log("1.csv", version, replace=True).load_id for version in versions]
    store.unload(load_ids[1])
    assert_stored_events(store, versions[2])
    store.unload(load_ids[2])
    assert_stored_events(store, versions[0])


def test_unload_keeps_events_of_later_export(store, load_log):
    events = generate_events(subtract_days(2), 100, day_count=2, user_count=5)
    first = load_log("1.csv", events[:150])
    load_log("2.csv", events[50:])
    store.unload(first.load_id)
    assert_stored_events(store, events[50:])


def test_unload_rejects_possible_double_count(store, load_log):
    events = generate_events(subtract_days(1), 100, user_count=5)
    first = load_log("1.csv", events)
    load_log("2.csv", events[:60], add=True)
    last = load_log("3.csv", events[40:], add=True)
    with pytest.raises(QueryError, match=f"Unload {last.load_id} first"):
        store.unload(first.load_id)
    assert_stored_events(store, events)


def test_ambiguous_overlap_error_names_options(store, load_log):
    events = generate_events(subtract_days(1), 100)
    other_events = generate_events(subtract_days(1), 100, seed=1)
    load_log("1.csv", events)
    for options in ({}, {"replace": True}):
        with pytest.raises(OverlapError, match="--add if these are further events, --replace --force if"):
            load_log("2.csv", other_events, **options)
    half_repeated = events[::2] + other_events[::2]
    with pytest.raises(OverlapError, match="--add --force if these are further events"):
        load_log("2.csv", half_repeated, add=True)
    assert_stored_events(store, events)
    store.unload(load_log("2.csv", half_repeated, add=True, force=True).load_id)
    load_log("2.csv", other_events[:1], replace=True, force=True)
    assert_stored_events(store, other_events[:1] + [e for e in events if e.event_type != other_events[0].event_type])


def test_date_only_duplicates_require_equal_counts(store, load_log):
    events = [
        event._replace(event_timestamp=subtract_days(1))
        for event in generate_events(subtract_days(1), 300, user_count=10)
    ]
    load_log("1.csv", events[:150])
    assert load_log("sorted.csv", sorted(events[:150]), add=True).events == 0
    assert load_log("2.csv", events[150:], add=True).events == 150


@pytest.mark.parametrize("seed", range(4))
def test_dense_shards_with_minute_timestamps_lose_no_events(store, load_log, seed):
    events = generate_events(subtract_days(1), 3000, seed=seed, user_count=3, item_count=1)
    events = [e._replace(event_timestamp=e.event_timestamp.replace(second=0, microsecond=0)) for e in events]
    for index in range(3):
        try:
            load_log(f"{index}.csv", events[index::3], add=True)
        except OverlapError:
            load_log(f"{index}.csv", events[index::3], add=True, force=True)
    assert_stored_events(store, events)


def test_late_rows_with_few_identical_lines_are_added(store, run_source):
    events = generate_events(subtract_days(1), 300)
    late_rows = events[50:200:50] + generate_events(subtract_days(1), 10, seed=1)
    run_source("add", {"1.csv": events})
    run_source("add", {"2.csv": late_rows}, "force = true")
    run_source("add", {"3.csv": sorted(events + late_rows)}, "force = true")
    assert_stored_events(store, events + late_rows)


def test_file_truncated_mid_line_is_restored(store, file):
    content = "time,item,user\n" + "".join(f"2024-01-01 10:{minute},a,user{minute}\n" for minute in range(10, 40))
    for version in (content, content[:-2], content):
        store.load(file(version), add=True)
    assert sorted(key[0] for key in read_counts(store)) == [f"user{minute}" for minute in range(10, 40)]


def test_event_id_counts_once_across_files_days_sources_and_pushes(store, load_log):
    events = generate_events(subtract_days(40), 30)
    second_line = events[0]._replace(item="other")
    retries = [event._replace(event_timestamp=event.event_timestamp + timedelta(days=35)) for event in events[:10]]
    assert load_log("1.csv", [*events[:20], events[1], second_line], event_id="event_id").duplicate_events == 1
    assert load_log("2.csv", retries + events[15:25], event_id="event_id", source="app").events == 5
    summary = store.push(pd.DataFrame(events[20:]))
    assert (summary.accepted, summary.deduplicated) == (5, 5)
    load_log("3.csv", events[28:], event_id="event_id", source="backup")
    store.refresh()
    assert_stored_events(store, [*events, second_line])


def test_replace_updates_single_events_by_id(store, load_log):
    events = generate_events(subtract_days(2), 100, user_count=2, item_count=1)
    load_log("1.csv", events, event_id="event_id", keep_events=True)
    updates = [events[3]._replace(value=99.0), events[4]._replace(event_timestamp=events[4][3] + timedelta(days=1))]
    summary = load_log("updates.csv", updates, event_id="event_id", keep_events=True, replace=True)
    assert_stored_events(store, events[:3] + updates + events[5:])
    assert fetch_rows(store, "SELECT count(DISTINCT event_time) FROM tb.events") == [(100,)]
    store.unload(summary.load_id)
    assert_stored_events(store, events)


def test_rows_without_id_are_not_deduplicated(store, file):
    ids = ["7", " 7.0 ", "", "", "null", "NULL", "07"]
    store.load(file("user,day,id\n" + "".join(f"ann,2024-01-01,{raw_id}\n" for raw_id in ids)), event_id="id")
    assert fetch_rows(store, "SELECT count(*), count(event_key) FROM tb.events") == [(6, 2)]
    with pytest.raises(LoadError, match=r"line 2, column id: '8.8453E\+18' has lost digits"):
        store.load(file("user,day,id\nann,2024-01-02,8.8453E+18\n"), event_id="id")


def test_event_details_are_stored_and_corrected(cli, store, file):
    rows = 'user,time,item,shop,cut\nann,2024-01-01 10:00,a,"O\'N ""x""",0.5\nann,2024-01-01 11:00,a,,\n'
    options = ["--property", "store=shop", "--measure", "discount=cut * 2", "--keep-events"]
    query = "SELECT extract(hour FROM event_time), attributes FROM tb.events ORDER BY 1"
    cli.run("load", file(rows), *options)
    assert fetch_rows(store, query) == [(10, {"store": 'O\'N "x"', "discount": 1}), (11, {})]
    cli.run("load", file(rows.replace(",,", ",12.0,")), *options, "--replace")
    assert fetch_rows(store, query)[1:] == [(11, {"store": "12"})]
    assert "is a property in this store" in cli.run_failing("load", file(rows), "--measure", "store=cut")
    assert "not a valid name" in cli.run_failing("load", file(rows), "--property", "My Store=shop")


@pytest.mark.parametrize("option", ["value", "count", "user", "item", "where", "event_id"])
@pytest.mark.parametrize("bad_line", [2, 4])
def test_failing_expression_produces_bad_row(store, file, tmp_path, option, bad_line):
    codes = ["x-y" if line == bad_line else f"x-{line}" for line in (2, 3, 4)]
    path = file("user,day,item,code\n" + "".join(f"ann,2024-01-01,a,{code}\n" for code in codes))
    options = {option: "split_part(code, '-', 2)::INTEGER" + " > 0" * (option == "where")}
    with pytest.raises(LoadError, match=f"line {bad_line}, column .*'x-y' makes this expression fail"):
        store.load(path, **options)
    summary = store.load(path, **options, bad_rows=tmp_path / "bad.csv")
    assert list(summary.skipped_rows.values()) == [1]


@pytest.fixture
def run_table_source(store, file):
    """Create a table with ten days of events. Return a function that runs a source and returns event counts by age."""
    store.fetch_rows(
        "CREATE TABLE log AS SELECT 'u' || n AS user_id, %s - n %% 10 - 1 AS day FROM generate_series(0, 49) n", [DAY]
    )

    def run_pipeline(source, **options):
        store.run(file(f"[sources.db]\n{source}", "tbstore.toml"), **options)
        return dict(fetch_rows(store, "SELECT %s - day, events FROM tb.daily_volume", [DAY]))

    return run_pipeline


def test_source_synchronizes_with_table(store, run_table_source):
    expected = run_table_source('table = "log"')
    store.fetch_rows(
        "DELETE FROM log WHERE day IN (%s, %s, %s)", [subtract_days(1), subtract_days(6), subtract_days(10)]
    )
    store.fetch_rows("UPDATE log SET day = %s WHERE day = %s", [subtract_days(3), subtract_days(2)])
    store.fetch_rows("INSERT INTO log VALUES ('late', %s)", [subtract_days(8)])
    # The days before the table's first stay, because a table may drop its old rows.
    expected = {age: count for age, count in expected.items() if age not in (1, 2, 6)} | {3: 10, 8: 6}
    assert run_table_source('table = "log"') == expected
    assert (run_table_source('table = "log"'), fetch_rows(store, "SELECT count(*) FROM tb.loads")) == (expected, [(2,)])


def test_backfill_loads_rows_before_since(store, run_table_source):
    source = 'query = "select * from log where day >= {since}"'
    expected = run_table_source(source)
    store.fetch_rows("INSERT INTO log VALUES ('late', %s), ('late', %s)", [subtract_days(4), subtract_days(9)])
    assert run_table_source(source) == expected | {4: 6}
    assert run_table_source(source, backfill_from=subtract_days(10)) == expected | {4: 6, 9: 6}


def test_backfill_keeps_days_dropped_from_table(store, run_table_source):
    source = 'query = "select * from log where day >= {since}"'
    expected = run_table_source(source)
    store.fetch_rows("DELETE FROM log WHERE day < %s OR day = %s", [subtract_days(7), subtract_days(6)])
    del expected[6]
    assert run_table_source(source, backfill_from=subtract_days(100)) == expected


def test_emptied_table_removes_only_recent_days(store, run_table_source):
    expected = run_table_source('table = "log"')
    store.fetch_rows("DELETE FROM log")
    for _ in range(2):
        assert run_table_source('table = "log"') == {age: count for age, count in expected.items() if age > 3}
