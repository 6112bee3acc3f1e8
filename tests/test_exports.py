"""Variants of real exports: each gives the counts of the canonical file, or is rejected with its cause."""

import csv
import io
import json
import unicodedata
import zipfile
from datetime import date, datetime

import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import fetch_counts, fetch_rows

from tbstore.errors import LoadError
from tbstore.events.readers.tables import read_table

HEADER = ["user_id", "time", "item", "value"]
ROWS = [
    ["007", datetime(2024, 1, 3, 0, 30), "café crème", 1.5],
    ["007", datetime(2024, 1, 13, 12, 5), "tea, green", 1250.25],
    ["8", datetime(2024, 2, 25, 23, 30), "Müsli £2", -3.75],
]
# 23:30 in London is the next day in Tokyo, so these counts also check the time of day.
EXPECTED_COUNTS = [
    ("007", "event", "café crème", date(2024, 1, 3), 1, 1.5),
    ("007", "event", "tea, green", date(2024, 1, 13), 1, 1250.25),
    ("8", "event", "Müsli £2", date(2024, 2, 26), 1, -3.75),
]


def format_csv(time="%Y-%m-%d %H:%M:%S", number=str, header=HEADER, **dialect):
    text = io.StringIO()
    rows = [[user, at.strftime(time), item, number(value)] for user, at, item, value in ROWS]
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def format_german_number(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def build_workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def build_zip(*texts):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as zipped:
        for number, text in enumerate(texts):
            zipped.writestr(f"export/{number}.csv", text)
    return content.getvalue()


CANONICAL_CSV = format_csv()
LINES = CANONICAL_CSV.splitlines(keepends=True)
VARIANTS = {
    "semicolons and decimal commas": format_csv(number=format_german_number, delimiter=";"),
    "quoted decimal commas": format_csv(number=format_german_number),
    "thousands commas": format_csv(number="{:,}".format),
    "thousands spaces": format_csv(
        number=lambda v: format_german_number(v).replace(".", "\u00a0").replace("-", "\u2212"), delimiter="|"
    ),
    "utf-16 with BOM": format_csv(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without BOM": CANONICAL_CSV.encode("utf-16-le"),
    "windows-1252": CANONICAL_CSV.encode("cp1252"),
    "windows-1252 late in the file": (LINES[0] + ",2024-01-01,none,0\n" * 9000 + "".join(LINES[1:])).encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CANONICAL_CSV),
    "header case and spaces": format_csv(header=[" User ID", "TIME ", "Item", " Value "]),
    "titles": "Sales report, January, 2024\n\nExported,2024-03-01\n" + CANONICAL_CSV,
    "sep line": "sep=;\n" + format_csv(delimiter=";"),
    "empty rows": LINES[0] + "\n   \n,,,\n" + "".join(LINES[1:]) + ",\n\n",
    "mixed line ends": CANONICAL_CSV.replace("\n", "\r\n", 2),
    "separators at the end": CANONICAL_CSV.replace("\n", ",\n"),
    "zip of two": build_zip(LINES[0] + LINES[1], LINES[0] + "".join(LINES[2:])),
    "xlsx": build_workbook(Notes=[["Read me"]], Sales=[["Sales"], [], HEADER, *ROWS[:2], [], [8, *ROWS[2][1:]]]),
    **{
        time: format_csv(time)
        for time in [
            "%d/%m/%Y %H:%M",
            "%m/%d/%Y %I:%M:%S %p",
            "%m/%d/%y %I:%M%p",
            "%d.%m.%Y, %H:%M",
            "%d-%b-%Y %H:%M",
            "%B %d, %Y at %I:%M %p",
            "%a, %d %b %Y %H:%M:%S GMT",
            "%d/%b/%Y:%H:%M:%S +0000",
            "%Y-%m-%d %H:%M:%S +00:00",
            "%Y-%m-%d %H:%M:%S,000",
            "%Y/%m/%d %H:%M",
            "%Y%m%dT%H%M%SZ",
            "%Y%m%d%H%M",
            "%Y%m%d%H%M%S",
        ]
    },
}


@pytest.fixture(scope="module")
def tokyo_store(new_store):
    with new_store() as store:
        store.init(timezone="Asia/Tokyo")
        yield store


@pytest.fixture
def preview_load(tokyo_store, file):
    def run_dry_load(content, **options):
        summary = tokyo_store.load(file(content), dry_run=True, source_timezone="Europe/London", **options)
        return [tuple(row.values()) for row in summary.first_counts]

    return run_dry_load


@pytest.mark.parametrize("variant", VARIANTS)
def test_export_variant_gives_expected_counts(preview_load, variant):
    assert preview_load(VARIANTS[variant]) == EXPECTED_COUNTS


def format_two_times(first, second):
    return f"user,time\n1,{first}\n1,{second}\n"


@pytest.mark.parametrize(
    ("content", "cause", "options", "field", "expected"),
    [
        (format_two_times("01/02/2024", "03/04/2024"), "--date-order dmy", {"date_order": "mdy"}, 3, date(2024, 1, 2)),
        (
            format_two_times("13-01-24 10:00", "14-01-24 10:00"),
            "--date-order ymd",
            {"date_order": "dmy"},
            3,
            date(2024, 1, 13),
        ),
        (
            format_two_times("Jan 13 10:00:00", "14 Feb"),
            "no year. Give it with --year",
            {"year": 2023},
            3,
            date(2023, 1, 13),
        ),
        (
            format_two_times("1111", "1112"),
            "--time-format",
            {"time_format": "%m%d", "year": 2014},
            3,
            date(2014, 11, 11),
        ),
        (format_two_times("45294.99", "45296"), "--time-format excel", {"time_format": "excel"}, 3, date(2024, 1, 4)),
        ("user;day;value\n1;2024-01-01;1.250\n", "--decimal comma", {"decimal": "comma"}, 5, 1250),
        ('user,day,value\n1,2024-01-01,"1,250"\n', "--decimal point", {"decimal": "point"}, 5, 1250),
        ("7,2024-01-01\n8,2024-01-02\n", "--columns", {"columns": "user,day"}, 0, "7"),
        (build_workbook(A=[HEADER, ROWS[0]], B=[HEADER, ROWS[2]]), "--sheet.* A, B", {"sheet": "B"}, 0, "8"),
    ],
    ids=range(9),
)
def test_ambiguous_input_error_names_option(preview_load, content, cause, options, field, expected):
    with pytest.raises(LoadError, match=cause):
        preview_load(content)
    assert preview_load(content, **options)[0][field] == expected


def test_late_date_determines_date_order(preview_load):
    assert preview_load("user,time\n" + "1,01/02/2024\n" * 5000 + "1,13/02/2024\n")[0][3:5] == (date(2024, 2, 1), 5000)


def format_items(*items):
    return "user,day,item\n" + "".join(f"1,2024-01-01,{item}\n" for item in items)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encoding_is_detected(file, encoding):
    long_prefix = ["tea"] * 20_000  # Longer than chardet's default sample.
    block_boundary = "a" * (2**16 - len(format_items("")))  # The next character straddles the first 64 kB.
    for items in (
        ["tea"],
        ["é"],
        ["çà"],
        ["€5", "Größe"],
        ["NESCAFÉ® Gold", "crème brûlée"],
        ["••••", "jäääär"],
        [*long_prefix, "£"],
        [block_boundary + "é"],
    ):
        assert read_table(file(format_items(*items).encode(encoding)))["item"].tolist() == items


@pytest.mark.parametrize(
    ("item", "encoding"),
    [
        ("příliš žluťoučký", "cp1250"),
        ("Чайник", "cp1251"),
        ("Ποτήρι νερού", "cp1253"),
        ("Şeker", "cp1254"),
        ("قهوة عربية", "cp1256"),
        ("緑茶とカップ", "cp932"),
    ],
)
def test_encoding_option_selects_code_page(preview_load, item, encoding):
    assert preview_load(format_items(item).encode(encoding), encoding=encoding)[0][2] == item


def test_other_code_page_prints_encoding_option(cli, file):
    warning = cli.run("load", file(format_items("Şeker").encode("cp1254")), "--dry-run").stderr
    assert "is read as cp1252" in warning
    assert "--encoding" in warning
    for item, encoding in [
        ("žluťoučký", "cp1250"),
        ("Чайник", "cp1251"),
        ("Ποτήρι", "cp1253"),
        ("绿茶", "gbk"),
        ("Чай", "cp1251"),
        ("テレビ", "cp932"),
    ]:
        assert "--encoding" in cli.run_failing("load", file(format_items(item).encode(encoding)))


def test_encoding_option_does_not_apply_to_workbook(preview_load):
    assert preview_load(build_workbook(A=[HEADER, ROWS[0]]), encoding="cp1252") == EXPECTED_COUNTS[:1]


def test_error_cell_is_invalid_only_in_used_column(preview_load):
    book = build_workbook(A=[[*HEADER, "margin"], [*ROWS[0], "#DIV/0!"]])
    assert preview_load(book) == EXPECTED_COUNTS[:1]
    with pytest.raises(LoadError, match=r"line 2, column margin: .*#DIV/0!"):
        preview_load(book, value="margin")


def test_cell_with_lines_like_rows_loads(preview_load):
    book = build_workbook(A=[[*HEADER, "note"], [*ROWS[0], "a,2024-01-01,b,c,d\ne,2024-01-02,f,g,h"]])
    assert preview_load(book) == EXPECTED_COUNTS[:1]


@pytest.mark.parametrize(
    ("cell", "cause"), [("XFD1048576", "fit in memory"), ("CA1048576", "fit in memory"), ("XFD3", "over 2,000 columns")]
)
def test_sparse_workbook_is_rejected(preview_load, cell, cause):
    book = openpyxl.load_workbook(io.BytesIO(build_workbook(A=[HEADER, ROWS[0]], B=[HEADER])))
    book["B"][cell] = "x"
    content = io.BytesIO()
    book.save(content)
    with pytest.raises(LoadError, match=f"{cause}.* stray cell"):
        preview_load(content.getvalue(), sheet="B")
    assert preview_load(content.getvalue(), sheet="A") == EXPECTED_COUNTS[:1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (
            format_two_times("2024-01-01 00:30:00 GMT", "2024-07-01 00:30:00 BST"),
            "line 3, .* a zone with several meanings",
        ),
        (format_two_times("13/01/2024", "01/13/2024"), "not all in one order"),
        ("Report\n\n" + CANONICAL_CSV + "9,,,1248\n", "line 7, column time: an empty value"),
        (CANONICAL_CSV + "8.8453E+18,2024-01-01,a,1\n", "line 5, column user_id: .* lost digits"),
        (build_workbook(A=[HEADER, [8845298781299428018, *ROWS[0][1:]]]), "sheet A, line 2, .* lost digits"),
        (CANONICAL_CSV + "1,2024-01-01," + "a" * 2_100_000 + ",1\n", "line 5: the line is over 2,000,000 bytes"),
        ("a" * 5_000_000, "line 1: the line is over 2,000,000 bytes"),
        (bytes(range(256)) * 9, "CSV, JSON Lines, Parquet or a workbook|columns are"),
        (build_workbook(A=[HEADER, [*ROWS[0][:2], "#N/A", 1]]), "line 2, column item: .*#N/A.* formula that failed"),
        (CANONICAL_CSV + "#REF!,2024-01-01,a,1\n", "line 5, column user_id: .* formula that failed"),
        (CANONICAL_CSV.encode() + b"9,2024-01-01,caf\xc3,1\n", "is not UTF-8.* text"),
    ],
    ids=range(12),
)
def test_rejection_names_cause(preview_load, content, cause):
    with pytest.raises(LoadError, match=cause):
        preview_load(content)


def test_nested_json_keeps_digits_and_drops_quotes(preview_load):
    line = '{"at": "2024-01-01", "who": {"id": 31733645.3711323316}, "p": {"sku": "007", "price": 2.5, "n": 4}}'
    options = {"user": "who.id", "time": "at", "value": "p.price * p.n", "where": "p.n > 1"}
    expected = [("31733645.3711323316", "event", "007", date(2024, 1, 1), 1, 10)]
    assert preview_load(line, item="p.sku", **options) == preview_load(line, item="p -> 'sku'", **options) == expected
    with pytest.raises(LoadError, match=r"'p\.Sku' does not work: no row has it"):
        preview_load(line, item="p.Sku", **options)


def test_ga4_export_loads_with_preset(store, data_set, file):
    [path] = data_set("ga4_bigquery").glob("*.parquet")
    columns = ["user_pseudo_id", "event_timestamp", "event_name", "items", "ecommerce"]
    rows = pq.read_table(path, columns=columns).sort_by("event_timestamp").to_pylist()
    events_by_key = {}
    for index, row in enumerate(rows):
        transaction_id = row["event_name"] == "purchase" and row["ecommerce"]["transaction_id"]
        is_transaction = transaction_id not in (False, None, "(not set)")
        events_by_key.setdefault((row["user_pseudo_id"], transaction_id) if is_transaction else index, row)
    events = list(events_by_key.values())
    assert "'view_item' and 'purchase' events share almost no items" in str(
        store.load(path, preset="ga4", dry_run=True)
    )
    summary = store.load(path, preset="ga4-names")
    assert (summary.days, summary.events) == (92, sum(len(event["items"]) or 1 for event in events))
    assert not any("'purchase'" in note for note in summary.notes)
    assert {user for (user,) in fetch_rows(store, "SELECT user_id FROM tb.users")} == {
        e["user_pseudo_id"] for e in events
    }
    revenue = sum(item["item_revenue"] or 0 for event in events for item in event["items"])
    assert fetch_rows(store, "SELECT sum(value) FROM tb.daily_counts") == [(revenue,)]

    first = fetch_counts(store)
    store.load(file("\n".join(map(json.dumps, rows)), "ga4.json"), preset="ga4-names", replace=True)
    assert fetch_counts(store) == first


def test_frame_table_and_query_load_like_files(cli, store):
    store.init(timezone="Asia/Tokyo")
    frame = pd.DataFrame([*ROWS[:2], [8, *ROWS[2][1:]]], columns=HEADER)
    store.load(frame.assign(time=frame["time"].dt.tz_localize("UTC")).set_index("user_id"))
    assert fetch_counts(store) == EXPECTED_COUNTS

    store.fetch_rows('CREATE TABLE "Web log" (user_id text, time timestamptz, item text, value numeric)')
    for row in ROWS:
        store.fetch_rows("""INSERT INTO "Web log" VALUES (%s, %s AT TIME ZONE 'UTC', %s, %s)""", row)
    assert "Deduplicated 3" in cli.run("load", "--table", '"Web log"', "--replace").stdout
    assert fetch_counts(store) == EXPECTED_COUNTS
    reordered_query = """SELECT * FROM "Web log" WHERE item LIKE '%' ORDER BY time DESC;"""
    assert "already loaded" in cli.run("load", "--query", reordered_query, "--add").stdout
    assert "read-only" in cli.run_failing("load", "--query", 'DELETE FROM "Web log" RETURNING *')
    assert "no table absent" in cli.run_failing("load", "--table", "absent")


def test_dry_run_shows_counts_and_changes_nothing(cli, store, file):
    output = cli.run("load", file(CANONICAL_CSV), "--dry-run").stdout
    assert "would load 3 events, 2 users" in output
    assert "tea, green" in output
    assert fetch_rows(store, "SELECT count(*) FROM tb.loads") == [(0,)]


def test_bad_rows_are_written_to_file(store, file, tmp_path):
    bad_lines = '9,never,a,1\n9,2024-01-01,"stray,1\n' + LINES[2] + "9,2024-01-01\n9,2024-01-01,=cmd(),lots\n"
    path = file("Title\n" + LINES[0] + LINES[1] + bad_lines + LINES[3])
    bad_rows_path = tmp_path / "bad.csv"
    with pytest.raises(LoadError, match="other than bad rows"):
        store.load(path, bad_rows=path)
    summary = store.load(path, bad_rows=bad_rows_path)
    assert (summary.events, summary.skipped_rows) == (3, {f"bad, and set aside in {bad_rows_path}": 4})
    rows_by_line = {
        row["place"].split("line ")[1]: row for row in csv.DictReader(bad_rows_path.read_text().splitlines())
    }
    assert sorted(rows_by_line) == ["4", "5", "7", "8"]
    assert rows_by_line["5"]["row"] == '9,2024-01-01,"stray,1'
    assert json.loads(rows_by_line["8"]["row"])["item"] == "=cmd()"
    with pytest.raises(LoadError, match="No row is good"):
        store.load(file("user,time\n1,never\n"), bad_rows=bad_rows_path)


def test_read_table_returns_strings(file, data_set):
    assert read_table(file("Catalogue;\n Item ;Name\n007;\n;\n8;NA\n")).to_dict("list") == {
        "Item": ["007", "8"],
        "Name": [None, "NA"],
    }
    for path in data_set("iab_taxonomy").glob("*.tsv"):
        assert read_table(path)["Unique ID"].notna().all()


def test_catalogue_takes_encoding_option(cli, store, file):
    path = file("item,name\n1,Чайник\n".encode("cp1251"), "items.csv")
    assert "--encoding" in cli.run_failing("items", "load", path)
    cli.run("items", "load", path, "--encoding", "cp1251")
    assert store.fetch_rows("SELECT name FROM tb.items").values == [("Чайник",)]
