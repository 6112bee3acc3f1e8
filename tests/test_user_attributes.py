"""User attributes: their history, their types, and the views that have a column for each."""

import random
import subprocess
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from event_support import read_server_time
from programs import create_role, execute_as_superuser
from support import Cli, fetch_rows, find_tables_containing

import tbstore
from tbstore.db.embedded.binaries import find_bin_directory
from tbstore.errors import LoadError, QueryError, TbstoreError
from tbstore.features.offline.bulk import read_view_rows
from tbstore.features.offline.reader import fetch_active_keys
from tbstore.features.online.plan import ViewLookup
from tbstore.features.online.reader import OnlineReader
from tbstore.features.views.attributes import build_attribute_view

FIRST_DAY = date(2024, 1, 1)
VALUES_BY_NAME = {"tier": ["gold", "silver", None], "points": [1.5, 1e20, None], "consent": [True, False, None]}
TYPES = {"tier": "text", "points": "float8", "consent": "boolean"}
ROW_COUNTS = """
SELECT (SELECT count(*) FROM tb_private.user_attribute_rows), (SELECT count(*) FROM tb.user_attribute_history)
"""
ANALYST_VIEWS = """
CREATE VIEW public.tiers AS SELECT user_id, tier FROM tb.user_attributes;
CREATE VIEW public.past AS SELECT * FROM tb.user_attributes_at('2999-01-01')
"""


@pytest.fixture
def load_text(store, file):
    return lambda text, **options: store.load_users(file(text, "users.csv"), **options)


def fetch_current(store, columns="*"):
    return fetch_rows(store, f"SELECT {columns} FROM tb.user_attributes ORDER BY user_id")


def fetch_at(store, day, columns="*", known_at=None):
    query = f"SELECT {columns} FROM tb.user_attributes_at(%s::date, known_at => %s::timestamptz) ORDER BY user_id"
    return fetch_rows(store, query, [day, known_at])


def generate_load(generator):
    """Return rows with some of the attributes. They are valid from several days, from one day, or from the load."""
    names = generator.sample(sorted(TYPES), generator.randint(1, 3))
    days = [FIRST_DAY + timedelta(days=offset) for offset in range(6)]
    days = generator.choice([days, [*days, None], [generator.choice(days)], [None]])
    keys = {(f"u{generator.randrange(8)}", generator.choice(days)): None for _ in range(14)}
    return [
        {"user_id": user, "valid_from": day, **{name: generator.choice(VALUES_BY_NAME[name]) for name in names}}
        for user, day in keys
    ]


def compute_expected(loads, day, today):
    """Return the rows as of `day`: apply each row that is valid before it, by valid_from and then by load."""
    values_by_user = {}
    for row in sorted((row for rows in loads for row in rows), key=lambda row: row["valid_from"] or today):
        if (row["valid_from"] or today) < day:
            values_by_user.setdefault(row["user_id"], {}).update(row)
    return [(user, *(values.get(name) for name in TYPES)) for user, values in sorted(values_by_user.items())]


def test_history_equals_reference(store, monkeypatch):
    monkeypatch.setattr("tbstore.features.attributes.staging.MAX_BATCH_ROW_COUNT", 5)
    monkeypatch.setattr("tbstore.features.attributes.staging.MAX_SORT_BYTES", 200)
    generator = random.Random(1)
    today = datetime.now(UTC).date()
    days = [*(FIRST_DAY + timedelta(days=offset) for offset in range(8)), today, today + timedelta(days=1)]
    columns = f"user_id, {', '.join(TYPES)}"
    first_rows = [{"user_id": "u0", "valid_from": FIRST_DAY, "tier": "gold", "points": 1.5, "consent": True}]
    loads = {store.load_users(pd.DataFrame(first_rows)).load_id: first_rows}
    states = []
    for step in range(24):
        if step % 4 == 3:
            load_id = generator.choice(list(loads)[1:])
            store.unload_users(load_id)
            del loads[load_id]
        else:
            rows = generator.choice(list(loads.values())) if step % 4 == 2 else generate_load(generator)
            loads[store.load_users(pd.DataFrame(rows)).load_id] = rows
        states.append((read_server_time(store), list(loads.values())))

    query = (
        f"SELECT day, {columns} FROM unnest(%s::date[]) AS day, "
        "tb.user_attributes_at(day, known_at => %s::timestamptz) ORDER BY day, user_id"
    )
    for known_at, known_loads in [*states, (None, list(loads.values()))]:
        expected = [(day, *row) for day in days for row in compute_expected(known_loads, day, today)]
        assert fetch_rows(store, query, [days, known_at]) == expected
    assert fetch_current(store, columns) == compute_expected(loads.values(), days[-1], today)


def test_row_without_valid_from_is_current_and_in_no_earlier_day(store, cli, file):
    store.fetch_rows("UPDATE tb_private.settings SET timezone = 'Pacific/Kiritimati'")
    output = cli.run("users", "load", file("Customer ID,Loyalty Tier\n 17.0 ,gold\nguest,gold\nTotal,\n")).stdout
    assert "1 user, 1 changed" in output
    assert "Skipped 1 row: no user" in output
    [(today,)] = fetch_rows(store, "SELECT tb_private.get_today()")
    assert fetch_current(store, "user_id, loyalty_tier") == [("17", "gold")]
    assert fetch_at(store, today) == []
    assert fetch_at(store, today + timedelta(days=1)) == [("17", "gold")]
    assert fetch_rows(store, "SELECT count(*) FROM tb.stored_users") == [(0,)]

    cli.run("users", "load", file(f"id,valid_from,loyalty_tier\n17,{today},silver\n17,2999-01-01,bronze\n"))
    assert fetch_current(store) == [("17", "silver")]


def test_unchanged_snapshot_adds_no_rows_and_outlasts_late_row(store, load_text):
    for day in ("2024-01-01", "2024-01-01", "2024-03-01"):
        summary = load_text(f"user_id,valid_from,tier\na,{day},gold\na,{day},gold\nb,{day},\n")
        assert fetch_rows(store, ROW_COUNTS) == [(2, 2)]
    assert (summary.users, summary.changed_users) == (2, 0)
    load_text("user_id,valid_from,tier\na,2024-02-01,silver\n")
    tiers = [fetch_at(store, day, "tier")[0] for day in ("2024-02-01", "2024-02-02", "2024-03-01", "2024-03-02")]
    assert tiers == [("gold",), ("silver",), ("silver",), ("gold",)]


def test_snapshot_gives_way_to_later_dated_row(store, load_text):
    load_text("user_id,valid_from,tier\na,2999-01-01,future\nb,2024-01-01,old\n")
    assert load_text("user_id,tier\na,now\nb,now\n").changed_users == 2
    assert fetch_current(store) == [("a", "now"), ("b", "now")]
    assert fetch_at(store, "2999-01-02") == [("a", "future"), ("b", "now")]


def test_last_time_of_day_wins_in_store_zone(store, load_text):
    store.fetch_rows("UPDATE tb_private.settings SET timezone = 'Europe/Berlin'")
    load_text("user_id,at,tier\na,2024-01-01T23:30:00Z,early\na,2024-01-02 15:00,last\n", valid_from="at")
    load_text("user_id,at,tier\na,2024-01-02 10:00,middle\n", valid_from="at")
    assert fetch_at(store, "2024-01-02") == []
    assert fetch_at(store, "2024-01-03") == [("a", "last")]


def test_types_are_inferred_without_losing_digits(store, load_text):
    columns = {
        "area": (["01234", "10115"], "text", ["01234", "10115"]),
        "zip": (["80331", "10115"], "text", ["80331", "10115"]),
        "contact": (["4915112345678", "2125551234"], "text", ["4915112345678", "2125551234"]),
        "dial": (["+4930123", "+12125"], "text", ["+4930123", "+12125"]),
        "country": (["NO", "NA"], "text", ["NO", "NA"]),
        "gender": (["F", "NULL"], "text", ["F", None]),
        "plan": (["None", "pro"], "text", ["None", "pro"]),
        "children": (["0", "1"], "float8", [0, 1]),
        "spend": (["1.234,5", "NA"], "float8", [1234.5, None]),
        "email_consent": (["0", "1"], "boolean", [False, True]),
        "member": (["Yes", "no"], "boolean", [True, False]),
        "born": (["01/02/1955", "13/02/1960"], "date", [date(1955, 2, 1), date(1960, 2, 13)]),
        "order": (["2024-01-05 10:00:00", ""], "date", [date(2024, 1, 5), None]),
        "joined": (["24 Mar 2024", "Nov 2, 1960"], "date", [date(2024, 3, 24), date(1960, 11, 2)]),
        "budget": (["1 234,5", "2\u00a0500"], "float8", [1234.5, 2500]),
        "version": (["2.0", "2.1.3"], "text", ["2.0", "2.1.3"]),
        "rank": (["1", "2"], "text", ["1", "2"]),
    }
    rows = zip(["a", "b"], *(texts for texts, _, _ in columns.values()), strict=True)
    summary = load_text("\n".join(map(";".join, [["user_id", *columns], *rows])), types="rank=text")
    assert summary.attributes == {name: data_type for name, (_, data_type, _) in columns.items()}
    assert fetch_current(store) == list(zip("ab", *(values for _, _, values in columns.values()), strict=True))


def test_several_files_are_one_load(store, file):
    paths = [file("user_id,rowid\na,x\nTotal,\n", "1.csv"), file("rowid,user_id\ny,b\n", "2.csv")]
    store.load_users(paths)
    assert fetch_current(store) == [("a", "x"), ("b", "y")]
    with pytest.raises(LoadError, match="different columns"):
        store.load_users([*paths, file("user_id,tier\nc,z\n", "3.csv")])


def test_wide_file_keeps_rows_aligned(store, load_text):
    lines = [["user_id", *(f"c{index}" for index in range(20))], *([user, *[f"é{user}"] * 20] for user in "ab")]
    load_text("\n".join(map(",".join, lines)))
    assert fetch_current(store) == list(map(tuple, lines[1:]))


def test_frame_keeps_its_types(store):
    frame = pd.DataFrame(
        {"user_id": [1.0, 2.0], "branch": ["12", "7"], "zip": [10115, None], "vip": [True, None], "empty": None}
    )
    assert store.load_users(frame).attributes == {"branch": "text", "zip": "text", "vip": "boolean"}
    assert fetch_current(store) == [("1", "12", "10115", True), ("2", "7", None, None)]
    assert list(store.load_users(frame, attributes={"shop": "branch"}).attributes) == ["shop"]


def test_bad_input_is_refused_and_changes_nothing(store, load_text):
    load_text("user_id,points,consent\na,1,true\n")
    many_columns = ",".join(f"c{index}" for index in range(201))
    for text, options, message in [
        ("user_id,points\na,2\nb,many\n", {}, "row 2, column points: 'many' is not a number"),
        ("user_id,points\na,007\n", {}, "leading zero"),
        ("user_id,consent\na,maybe\n", {}, "is not true or false"),
        ("user_id,points\na,2\n", {"types": "points=text"}, "users drop points"),
        ("user_id,points\na,2\n", {"types": "pionts=text"}, "attributes are: points"),
        ("user_id,points\na,2\n", {"types": "points=integer"}, "one of text, float8"),
        ("user_id,tier\n7,gold\n7.0,silver\n", {}, "rows 1 to 2: the user '7' has rows with different values"),
        ("user_id,valid_from,tier\na,soon,gold\n", {}, "'soon' is not a day"),
        ("user_id,valid_from,tier\na,01/02/1960,gold\n", {}, "--date-order dmy"),
        ("user_id,tier\n8.8453E+18,gold\n", {}, "lost digits"),
        ("user_id,Tier!,tier\na,1,2\n", {}, "would both be the attribute tier"),
        ("user_id,tier,tier\na,1,2\n", {}, "Several columns"),
        ("user_id,as_of\na,1\n", {}, "cannot be the attribute 'as_of'"),
        ("email,tier\na,1\n", {}, "Name it with --user"),
        (f"user_id,{many_columns}\na,{many_columns}\n", {}, "can have 200"),
    ]:
        with pytest.raises(LoadError, match=message):
            load_text(text, **options)
    assert fetch_current(store) == [("a", 1, True)]
    assert fetch_rows(store, "SELECT count(*) FROM tb.user_attribute_loads") == [(1,)]


def test_unload_and_drop_remove_attributes_unless_used(store, cli, load_text):
    load_text("user_id,tier,email\na,gold,zqxj\n")
    cli.run("users", "unload", load_text("user_id,tier,junk\na,wrong,1\nb,wrong,2\n").load_id)
    assert fetch_current(store) == [("a", "gold", "zqxj")]
    assert "no attribute load 2" in cli.run_failing("users", "unload", 2)

    store.fetch_rows(ANALYST_VIEWS)
    assert "used by the view past." in cli.run_failing("users", "drop", "email")
    store.fetch_rows("DROP VIEW past")
    cli.run("users", "drop", "email")
    assert find_tables_containing(store, "zqxj") == set()
    assert fetch_rows(store, "TABLE tiers") == [("a", "gold")]
    load_text("user_id,tier,email\na,gold,zqxj\n")
    assert fetch_current(store, "email") == [("zqxj",)]


def test_loader_adds_columns_and_views_survive_upgrade_and_restore(spare_store, file):
    store = spare_store
    _, loader = create_role(store, "loader")
    analyst_role, analyst = create_role(store, "analyst")
    loader.load_users(file("user_id,tier,junk\na,gold,1\n"))
    store.fetch_rows(f"REVOKE SELECT ON tb.user_attributes FROM {analyst_role}")
    loader.drop_user_attribute("junk")
    assert fetch_current(loader) == [("a", "gold")]
    with pytest.raises(QueryError, match="permission denied"):
        fetch_current(analyst)

    store.grant(analyst_role, "analyst")
    store.fetch_rows(ANALYST_VIEWS)
    loader.load_users(file("user_id,points\na,3\n"))
    store.fetch_rows("UPDATE tb_private.sql_files SET digest = 'older' WHERE name LIKE '%attribute%'")
    Cli(store.url).run("db", "upgrade")
    assert fetch_current(analyst) == fetch_at(analyst, "2999-01-01") == [("a", "gold", 3)]

    [(version,)] = fetch_rows(store, "SHOW server_version_num")
    pg_dump = Path(find_bin_directory(int(version) // 10_000)) / "pg_dump"
    dump = subprocess.check_output([pg_dump, "--format=custom", store.url])
    execute_as_superuser(store.url, "DROP SCHEMA tb, tb_private CASCADE")
    restore = [pg_dump.with_name("pg_restore"), "--clean", "--if-exists", "--exit-on-error", "--dbname", store.url]
    subprocess.run(restore, input=dump, check=True)
    tbstore.connect(store.url).load_users(file("user_id,vip\na,true\n"))
    assert fetch_rows(store, "TABLE past") == fetch_rows(store, "TABLE tiers") == [("a", "gold")]
    assert fetch_at(store, "2999-01-01") == [("a", "gold", 3, True)]


def test_user_without_events_is_exported_erased_and_skipped(store, load_text):
    text = "user_id,tier\nsubject-4711,zqxj\nb,gold\n"
    load_text(text)
    export = store.export_user("subject-4711")
    assert export["user_attribute_history"][0]["attributes"] == {"tier": "zqxj"}
    store.erase("subject-4711")
    assert load_text(text).skipped_rows == {"the user was erased or opted out": 1}
    assert find_tables_containing(store, "subject-4711") == find_tables_containing(store, "zqxj") == set()


def test_load_and_unload_update_declared_view(store, load_text, file):
    store.load(file("user_id,event_type,item,day\na,buy,x,2024-01-05\na,buy,x,2024-01-20\n"))
    load_text("user_id,valid_from,tier\na,2024-01-01,gold\n")
    feature = """gold = { event_type = "buy", function = "count", where = "user.tier = 'gold'", windows = ["all"] }"""
    store.apply_definitions(file(f"[views.buys.features]\n{feature}", "views.toml"))
    query = "SELECT gold_all FROM tb_features.buys_at('2024-02-01')"
    load_id = load_text("user_id,valid_from,tier\na,2024-01-10,silver\n").load_id
    assert fetch_rows(store, query) == [(1,)]
    store.unload_users(load_id)
    assert fetch_rows(store, query) == [(2,)]
    with pytest.raises(TbstoreError, match="the feature view buys"):
        store.drop_user_attribute("tier")


def test_view_reads_online_and_offline(store, load_text):
    with store.open_connection() as connection:
        assert build_attribute_view(connection) is None
        load_text("user_id,valid_from,group,vip,born,points\na,2024-01-01,x,true,1990-05-06,2\n")
        known_at = read_server_time(store)
        load_text("user_id,valid_from,group\na,2024-01-01,corrected\na,,now\n")
        view = build_attribute_view(connection)
        assert fetch_active_keys(connection, view, date(2024, 1, 2))["user_id"].tolist() == ["a"]
    fields = ["group", "vip", "born", "points"]
    assert [view.fields[name] for name in fields] == [str, bool, str, float]
    [(row, missing_row)] = OnlineReader(store.url).read_rows([ViewLookup(view, fields).build_request([["a", "b"]])])
    assert (row[:4], missing_row) == (("now", True, "1990-05-06", 2), None)

    days = np.array(["2024-01-01", "2024-01-02"], "datetime64[D]")
    with store.database.open_snapshot() as snapshot:
        for time, group in [(None, "corrected"), (known_at, "x")]:
            rows = read_view_rows(snapshot, view, fields, [["a", "a"]], days, time).to_pylist()
            assert rows == [dict.fromkeys(fields), {"group": group, "vip": True, "born": "1990-05-06", "points": 2}]
