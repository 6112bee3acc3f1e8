"""Text files that are not one header and RFC 4180 rows, JSON documents, and the limits on input."""

import bz2
import gzip
import io
import json
import zipfile

import pyarrow as pa
import pytest

from tbstore.errors import LoadError
from tbstore.events.readers import archives, json_documents
from tbstore.events.readers.tables import read_table

HEADER = "user_id,time,item,value\n"
FIRST_ROW = "1,2024-03-01,tent,5\n"
SECOND_ROW = "2,2024-03-02,gas stove,7\n"
EXPECTED_ROWS = [("1", "2024-03-01", "tent", 5), ("2", "2024-03-02", "gas stove", 7)]
RECORDS = [dict(zip(["user_id", "time", "item", "value"], row, strict=True)) for row in EXPECTED_ROWS]
VARIANTS = {
    "repeated header": HEADER + FIRST_ROW + HEADER + HEADER + SECOND_ROW,
    "repeated byte order mark": f"\ufeff{HEADER}{FIRST_ROW}\ufeff{HEADER}{SECOND_ROW}".replace("\n", "\r\n"),
    "repeated title": f"Sales\n{HEADER}{FIRST_ROW}Sales\n{HEADER}{SECOND_ROW}",
    "reordered header": f"{HEADER}{FIRST_ROW}value,time,item,user_id\n7,2024-03-02,gas stove,2\n",
    "total": f"{HEADER}{FIRST_ROW}{SECOND_ROW}Total,,,12\n",
    "total under time": f"{HEADER}{FIRST_ROW}{SECOND_ROW},TOTAL:,,12\n\n",
    "subtotals": f"{HEADER}{FIRST_ROW}Subtotal,,,5\n{SECOND_ROW}Grand total (2 orders),12\n",
    "dated total": f"{HEADER}{FIRST_ROW}{SECOND_ROW}Total,2024-03-31,,12\n",
    "daily totals": f"{HEADER}{FIRST_ROW}TOTAL:,2024-03-01,,5\n{SECOND_ROW}TOTAL:,2024-03-02,,7\n",
    "excel subtotals": f"{HEADER}{FIRST_ROW}1 Total,,,5\n{SECOND_ROW}2 Total,,,7\nGrand Total,,,12\n",
    "dated subtotals": f"{HEADER}{FIRST_ROW}1 Total,2024-03-01,,5\n{SECOND_ROW}Total for 2,2024-03-09,,7\n",
    "write.table": '"user_id" "time" "item" "value"\n"1" 1 2024-03-01 "tent" 5\n"2" 2 "2024-03-02" "gas stove" 7\n',
    "write.table with commas": f"{HEADER}7,{FIRST_ROW}3,{SECOND_ROW}",
    "multi-line fields": 'user_id,time,item,value,note\n1,2024-03-01,tent,5,"Hi,\nred, green, blue, pink, or grey"\n'
    '2,2024-03-02,gas stove,7,"See\nmy order:\n1,2024-03-01,tent,5,x\nThanks"\n',
    "currency in name": HEADER.replace("value", "Amount (USD)") + FIRST_ROW + SECOND_ROW,
    "psql": "user_id | time | item | value\n---+---+---+---\n 1 | 2024-03-01 | tent | 5\n"
    " 2 | 2024-03-02 | gas stove | 7\n(2 rows)\n",
    "hive separator": (HEADER + FIRST_ROW + SECOND_ROW).replace(",", "\x01"),
    "single spaces": 'user_id time item value\n1 2024-03-01 10:00:00 tent 5\n2 2024-03-02 "gas stove" 7\n',
    "left-aligned": "User ID  Order Date  Item       Note  Value\n-------  ----------  ---------  ----  -----\n"
    "1        2024-03-01  tent       a     5\n2        2024-03-02  gas stove        7\n",
    "right-aligned": "user_id                time      item value\n      1 2024-03-01 10:00:00      tent     5\n"
    "      2 2024-03-02 10:00:00 gas stove     7\n",
    "ragged spaces": " user_id  date item  value\n 1 20240301  tent   5\n 2  20240302  gas stove   7\n",
    "json array": json.dumps(RECORDS),
    "indented json array": "\ufeff" + json.dumps(RECORDS, indent=2),
    "concatenated json arrays": json.dumps(RECORDS[:1]) + "\n" + json.dumps(RECORDS[1:]),
    "indented json objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "json lines with byte order marks": "".join(f"\ufeff{json.dumps(record)}\n" for record in RECORDS),
    "unused duplicate name": "user_id,time,item,value,x,x\n1,2024-03-01,tent,5,a,b\n2,2024-03-02,gas stove,7,c,d\n",
    "equal duplicates": "user_id,time,item,value,user_id\n1,2024-03-01,tent,5,1\n2,2024-03-02,gas stove,7,2\n",
}


@pytest.fixture(scope="module")
def empty_store(new_store):
    with new_store() as store:
        store.init()
        yield store


@pytest.fixture
def preview_rows(empty_store, file):
    def run_dry_load(content, **options):
        events = content if isinstance(content, pa.Table) else file(content)
        counts = empty_store.load(events, dry_run=True, **options).first_counts
        return [(row["user_id"], str(row["day"]), row["item"], row["value"]) for row in counts]

    return run_dry_load


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_expected_rows(preview_rows, variant):
    assert preview_rows(VARIANTS[variant]) == EXPECTED_ROWS


def test_names_one_space_apart_are_separate_columns(preview_rows):
    content = " customer_id  date units  amount\n 007 20240301  1   11.50\n"
    assert preview_rows(content, item="NULL") == [("007", "2024-03-01", "(none)", 11.5)]


def test_columns_option_takes_list(preview_rows):
    assert preview_rows(FIRST_ROW + SECOND_ROW, columns=["user_id", "time", "item", "value"]) == EXPECTED_ROWS


def test_columns_option_reads_headerless_files(preview_rows):
    for content in ("1 2024-03-01 tent 5\n2  2024-03-02  gas stove  7\n", f"{HEADER}{FIRST_ROW}\ufeff{SECOND_ROW}"):
        assert preview_rows(content, columns=HEADER.strip()) == EXPECTED_ROWS


@pytest.mark.parametrize("separator", ["\t", "|"])
@pytest.mark.parametrize(
    "titles",
    [['"Best of', "Boots", 'TV 32"', "Hat"], ['"Best of" album', '"', 'a "b" c', '"open'], ['"', '"', "a", "b"]],
)
def test_bare_quotes_are_text_in_logs(file, separator, titles):
    rows = [["user", "title", "time"], *([str(user), title, "2024-03-01"] for user, title in enumerate(titles))]
    table = read_table(file("".join(separator.join(row) + "\n" for row in rows)))
    assert table["title"].tolist() == titles


def test_bare_quotes_in_unused_column_lose_no_events(preview_rows):
    content = 'user\ttime\titem\ttitle\n1\t2024-03-01\ta\t"Best of\n2\t2024-03-01\tb\tTV 32"\n'
    assert [row[0] for row in preview_rows(content)] == ["1", "2"]


def test_quoted_fields_of_tab_separated_file_are_parsed(file):
    table = read_table(file('user\ttitle\n1\t"two\nlines"\n2\t"a\tb ""c"""\n3\t"bare\n'))
    assert table["title"].tolist() == ["two\nlines", 'a\tb "c"', '"bare']


@pytest.mark.parametrize(
    "rows",
    [
        '1,2024-03-01,a,"Best of\n2,2024-03-01,b,TV 32"\n',
        '"1,a",2024-03-01,a,"Best of\n2,2024-03-01,b,c\n\n3,2024-03-01,b,TV 32"\n',
        '1,x,"Best of,a\n2,x,TV 32",b\n',
    ],
)
def test_stray_quotes_around_rows_make_bad_row(preview_rows, rows):
    with pytest.raises(LoadError, match=r"line 2: .*stray quote merges it with the rows up to line"):
        preview_rows("user,time,item,title\n" + rows, time="date '2024-03-01'")


@pytest.mark.parametrize("line", ["1 Main St, Apt 2, Springfield, IL", "1 Main St,Suite 4,x,y", "Phone,55501234,x,y"])
def test_quoted_address_with_as_many_fields_as_row_loads(preview_rows, line):
    content = f'user,time,item,address\n1,2024-03-01,a,"Depot 1\n{line}"\n2,2024-03-01,b,x\n'
    assert [row[0] for row in preview_rows(content)] == ["1", "2"]


def test_backslash_escapes_and_null_markers(file):
    table = read_table(file('user,item,note\n1,"TV 32\\"",\\N\n2,"{\\"a\\":1,\\"b\\":2}",x\n3,\\N,x\n\\.\n'))
    assert table.to_dict("list") == {
        "user": ["1", "2", "3"],
        "item": ['TV 32"', '{"a":1,"b":2}', None],
        "note": [None, "x", "x"],
    }


def test_total_row_is_noted_and_item_named_total_is_kept(empty_store, file):
    summary = empty_store.load(file("item,user,time\nTotal,1,2024-03-01\ntent,2,2024-03-01\nTotal,2,\n"), dry_run=True)
    assert summary.events == 2
    assert "Ignored 1 total row" in summary.notes[0]
    assert len(read_table(file("item,released\ntent,2024-03-01\nTotal,\n"))) == 2


def test_duplicate_name_needs_position(preview_rows):
    columns = [["order-1"], ["2024-03-01"], ["tent"], ["u1"]]
    frame = pa.table(columns, names=["id", "time", "item", "id"])
    for content in ("id,time,item,id\norder-1,2024-03-01,tent,u1\n", frame):
        for user in ("id", "trim(ID)"):
            with pytest.raises(LoadError, match=r"2 columns are named id.* id_1 or id_4"):
                preview_rows(content, user=user)
        assert preview_rows(content, user="id_1")[0][0] == "order-1"
        assert preview_rows(content, user="id_4")[0][0] == "u1"


def test_json_array_is_streamed_and_keeps_digits(file, monkeypatch):
    monkeypatch.setattr(json_documents, "BLOCK_LENGTH", 7)
    content = '[{"id": 31733645.3711323316, "text": "], {\\n"},\n{"id": 2}]'
    assert read_table(file(content)).to_dict("list") == {"id": ["31733645.3711323316", "2"], "text": ["], {\n", None]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(RECORDS)[:-1], "record 3 .* truncated"),
        (json.dumps([RECORDS[0], RECORDS[1] | {"time": "never"}], indent=2), "record 2, column time"),
        (HEADER + FIRST_ROW + HEADER + "2,never,tent,1\n", "line 4, column time"),
        ("user time item\n1 2024-03-01 tent\n2 2024-03-01\n", "line 3: .* 2 fields"),
        ("[]", "input is empty"),
        ("user,time" + "," * 10_000, "over 10,000 columns"),
        (b"Obj\x01\x04\x14avro.codec", "is an Avro file"),
        ("--\n-- PostgreSQL database dump\n--\n", "is an SQL dump"),
    ],
    ids=range(8),
)
def test_rejection_names_cause(preview_rows, content, cause):
    with pytest.raises(LoadError, match=cause):
        preview_rows(content)


def test_input_past_limit_is_rejected(file, monkeypatch):
    monkeypatch.setattr(archives, "RATIO_EXEMPT_BYTES", 100_000)
    content = bytes(4_000_000)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("events.csv", content)
    for bomb in (gzip.compress(content), bz2.compress(content), archive.getvalue()):
        with pytest.raises(LoadError, match="over 500 times its size"):
            read_table(file(bomb))
    nested = HEADER.encode()
    for _ in range(5):
        nested = gzip.compress(nested)
    with pytest.raises(LoadError, match="compressed more than 4 times"):
        read_table(file(nested))
    for prefix in ("", "["):
        with pytest.raises(LoadError, match="over 16,000,000 bytes long"):
            read_table(file(prefix + '{"user": "' + "a" * 40_000_000))


def test_total_row_is_skipped_without_time_column(store, file):
    path = file("user_id,item,amount\nu,a,1\nv,a,2\nTotal,,3\n")
    assert store.load(path, time="date '2024-03-01'", dry_run=True).events == 2


@pytest.mark.parametrize(
    "content",
    [
        "  user_id        date\n0      u1  2024-03-01\n1      u1  2024-03-02\n",
        ",user_id,date\n0,u1,2024-03-01\n0,u1,2024-03-02\n",
        "Unnamed: 0,user_id,date\n0,u1,2024-03-01\n1,u1,2024-03-02\n",
        pa.table({"user_id": ["u1"] * 2, "date": ["2024-03-01", "2024-03-02"], "__index_level_0__": [4, 7]}),
    ],
    ids=range(4),
)
def test_index_column_is_neither_user_nor_item(preview_rows, content):
    assert preview_rows(content) == [("u1", f"2024-03-0{day}", "(none)", 0) for day in (1, 2)]


def test_unnamed_last_column_does_not_shift_header(preview_rows):
    with pytest.raises(LoadError, match=r"line 2: .* 4 fields, and the header has 3\. If a column"):
        preview_rows("user,time,item\n1,2024-03-01,tent,5\n2,2024-03-02,tent,7\n")


@pytest.mark.parametrize(
    ("row", "options", "is_user"),
    [
        ("total,2024-03-02,lamp,3", {}, True),
        ("Total,2024-03-02,tent,3", {}, True),
        ("Mobil Total,2024-03-02,,3", {}, True),
        ("Total,2024-03-02,,12", {"placeholder_ids": "none"}, True),
        ("Total,2024-03-02,,11", {"placeholder_ids": "Total"}, False),
    ],
)
def test_user_named_total_is_kept(preview_rows, row, options, is_user):
    rows = preview_rows(f"{HEADER}{FIRST_ROW}{SECOND_ROW}{row}\n", **options)
    assert [user_id for user_id, *_ in rows] == ["1", "2", *row.split(",")[:is_user]]


@pytest.mark.parametrize("row", ["Total,2024-03-02,,11", "Total,2024-03-02,All,11", "total,2024-03-02,tent,12"])
def test_ambiguous_total_fails_load(preview_rows, row):
    with pytest.raises(LoadError, match=r"label of a total row.*--placeholder-ids none"):
        preview_rows(f"{HEADER}{FIRST_ROW}{SECOND_ROW}{row}\n")


def test_exported_null_is_no_item(preview_rows):
    content = HEADER + "".join(f"1,2024-03-01,{item},1\n" for item in ("NULL", "", "<NA>", "null"))
    assert [row[2:] for row in preview_rows(content)] == [("(none)", 3), ("null", 1)]
