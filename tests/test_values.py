"""Amounts, currencies, zones, nested fields and placeholder ids, as real exports write them."""

import csv
import io
import json
from datetime import UTC, date, datetime

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import fetch_counts, fetch_rows

from tbstore.errors import LoadError
from tbstore.events import zones
from tbstore.events.validation import expressions, numbers, pushes
from tbstore.events.validation.rows import DayLimits


@pytest.fixture(scope="module")
def new_york_store(new_store):
    with new_store() as store:
        store.init(timezone="America/New_York")
        yield store


@pytest.fixture
def preview_load(new_york_store, file):
    def run_dry_load(content, *fields, **options):
        events = file(content) if isinstance(content, str) else content
        counts = new_york_store.load(events, dry_run=True, **options).first_counts
        return [tuple(row[field] for field in fields) if len(fields) > 1 else row[fields[0]] for row in counts]

    return run_dry_load


def format_csv(header, *rows):
    """Return a CSV file with a distinct user for each of `rows`, and the same day unless `header` has the time."""
    text = io.StringIO()
    has_time = any(word in header.lower() for word in ("time", "date", "created"))
    writer = csv.writer(text)
    writer.writerow(["user", *header.split(","), *([] if has_time else ["day"])])
    for index, row in enumerate(rows):
        writer.writerow(
            [f"u{index}", *(row if isinstance(row, tuple) else [row]), *([] if has_time else ["2024-03-01"])]
        )
    return text.getvalue()


AMOUNTS_BY_STYLE = {
    "point": {
        "$1,234.50": 1234.5, "-$2.00": -2, "$-2": -2, "'-2.00": -2, "(12.00)": -12, "($1,000.00)": -1000,
        "$ (3.50)": -3.5, "(3.50) USD": -3.5, "12.50-": -12.5, "\u22127.25": -7.25, "5.00 CR": -5, "5.00DR": 5,
        "$5 Cr.": -5, "CHF 1'234.50": 1234.5, "Fr. 12.-": 12, "Rs.5": 5, "₹1,23,456.78": 123456.78, "US$ 4": 4,
        "4 usd": 4, "$4.00 CAD": 4, "1500円": 1500, " $ -   ": 0, "$.50": 0.5, "1e-3": 0.001, "$1e-3": 0.001, "+£3": 3,
        "5 CRC": 5, "5 IDR": 5, "12 pcs": None, "1.2.3": None, "(5": None, "-(5)": None, "--5": None, "5%": None,
        "1,23": None, "$": None, "5 kg": None, "10-12": None, "$5k": None,
    },
    "comma": {
        "1.234,50 €": 1234.5, "-1\u202f234,50\u00a0€": -1234.5, "12,-": 12, "kr. 12,\u2013": 12, "12,50- EUR": -12.5,
        "12,50 zł": 12.5, "R$ 1.000": 1000, "12,50 kr.-": -12.5, "100 Kč": 100, "1.23": None,
    },
}  # fmt: skip


@pytest.mark.parametrize("style", AMOUNTS_BY_STYLE)
def test_amount_notations_are_parsed(style):
    query = f"SELECT text, {numbers.build_number_sql('text', style)} FROM unnest(?) AS amounts (text)"
    assert dict(duckdb.execute(query, [list(AMOUNTS_BY_STYLE[style])]).fetchall()) == AMOUNTS_BY_STYLE[style]


def test_amount_after_plain_sample_is_parsed(preview_load, monkeypatch):
    monkeypatch.setattr(expressions, "SAMPLE_ROW_COUNT", 2)
    assert preview_load(format_csv("amount", "", "5", "$1,250", "(2.50)"), "value") == [0, 5, 1250, -2.5]
    with pytest.raises(LoadError, match=r"line 4, column amount: '3 pcs' is not a number.*replace"):
        preview_load(format_csv("amount", "1", "2", "3 pcs"), "value")


@pytest.mark.parametrize(
    ("content", "options", "labels"),
    [
        (format_csv("amount", "$5", "€5"), {}, r"\$, €"),
        (format_csv("amount", "$5 CAD", "US$5"), {}, r"CAD, US\$"),
        (format_csv("amount,Currency", ("5", "usd"), ("5", "jpy")), {}, "JPY, USD"),
        (format_csv("price,n,currencyCode", ("£5", "1", "EUR")), {"value": "price * n"}, "EUR, £"),
        (format_csv("amount,unit", ("5", "EUR"), ("5", "JPY"), ("5", "kgs")), {}, "EUR, JPY"),
        (format_csv("fee", "$5", "€5"), {"measure": "fee"}, r"\$, €"),
        (
            "".join(f'{{"user": 5, "day": "2024-03-01", "p": {{"total": 5, "currency": "{c}"}}}}\n' for c in "AB"),
            {"value": "p.total"},
            "A, B",
        ),
    ],
    ids=range(7),
)
def test_mixed_currencies_fail_load(preview_load, content, options, labels):
    with pytest.raises(LoadError, match=rf"several currencies \({labels}\)"):
        preview_load(content, "value", item="NULL", **options)


@pytest.mark.parametrize(
    ("options", "expected_values"),
    [
        ({"where": "currency = 'usd'"}, [10]),
        ({"value": "Converted Amount"}, [10, 9]),
        ({"value": "total_usd"}, [10, 9]),
        ({"value": "amount * if(currency = 'jpy', 0.5, 1)"}, [10, 750]),
        ({"currency": "NULL"}, [10, 1500]),
    ],
    ids=range(5),
)
def test_single_currency_loads(preview_load, options, expected_values):
    header = "Amount,Currency,Converted Amount,Converted Currency,total_usd"
    content = format_csv(header, ("10", "usd", "$10", "usd", "10"), ("1500", "jpy", "$9", "USD", "9"))
    assert preview_load(content, "value", item="NULL", **options) == expected_values


def test_dot_in_currency_without_decimals_needs_option(preview_load):
    content = format_csv("amount,currency", ("990", "CLP"), ("12.000", "CLP"))
    with pytest.raises(LoadError, match=r"'12\.000' is in a currency with no decimals.*--decimal comma"):
        preview_load(content, "value", item="NULL")
    assert preview_load(content, "value", item="NULL", decimal="comma") == [990, 12000]
    assert preview_load(content.replace("CLP", "KWD"), "value", item="NULL") == [990, 12]


def test_zone_column_needs_option_unless_it_agrees(preview_load):
    def preview_days(time, zone, **options):
        return [
            day.day for day in preview_load(format_csv("time,TimeZone", (time, zone)), "day", item="NULL", **options)
        ]

    with pytest.raises(LoadError, match=r"(?s)TimeZone has 'UTC'.*--time .*concat_ws.*--source-timezone"):
        preview_days("2024-03-02 02:00:00", "UTC")
    assert preview_days("2024-03-02 02:00:00", "Asia/Tokyo", source_timezone="UTC") == [1]
    content = format_csv("time,TimeZone", ("2024-03-02 02:00:00", "UTC"), ("2024-03-02 23:00:00", "PST"))
    days = preview_load(content, "day", item="NULL", time="""concat_ws(' ', "time", "TimeZone")""")
    assert days == [date(2024, 3, 1), date(2024, 3, 3)]
    for time, zone in [("2024-03-02 02:00:00", "EST"), ("2024-03-02 12:00:00Z", "PST"), ("2024-03-02", "PST")]:
        assert preview_days(time, zone) == [2]


def test_giant_user_is_skipped_refused_or_noted(new_york_store, file):
    def preview_summary(*user_ids):
        content = "user,day\n" + "".join(f"{user_id},2024-03-01\n" for user_id in [*user_ids * 100, "u1", "u2"])
        return new_york_store.load(file(content), dry_run=True)

    assert preview_summary("not_logged_in", "<Anonymous>", "guest-user", "guest1", "anon_").skipped_rows == {
        "no user": 300
    }
    for user_id in ("Guest@example.com", "4294967295"):
        with pytest.raises(LoadError, match=f"'{user_id}' has 100 rows"):
            preview_summary(user_id)
    assert "'kiosk' has 100 of 102 rows" in preview_summary("kiosk").notes[0]
    assert preview_summary("kiosk", "till").notes == []


def test_value_column_with_currency_is_inferred(preview_load):
    for name in ("amount_usd", "Revenue (in EUR)", "usdAmount", "Value US$"):
        assert preview_load(format_csv(f"{name},tax_usd", ("5", "1")), "value", item="NULL") == [5]
    with pytest.raises(LoadError, match="the value could be amount_usd or amount_eur"):
        preview_load(format_csv("amount_usd,amount_eur", ("5", "4")), "value")


def test_file_loaded_without_value_is_still_skipped(store, file):
    path = file("user,day,amount_usd\nu1,2024-03-01,5\n")
    store.load(path)
    store.fetch_rows("UPDATE tb_private.load_files SET options = options - 'value'")  # As an earlier version did.
    assert store.load(path).skipped_files
    assert not store.load(path, value="amount_usd", replace=True).skipped_files


def test_zone_after_time_is_respected(store, file):
    hours_by_time = {
        "2024-07-01 02:00:00 PDT": 9, "2024-07-01 02:00:00 PST": 10, "2024-07-01 12:00 cest": 10,
        "2024-07-01 02:00:00 America/Chicago": 7, "2024-07-01 03:00:00": 3, "2024-07-01 02:00:00 -0500": 7,
        "2024-07-01 02:00:00.000 UTC": 2, "2024-07-01 12:00:00 GMT+2": 10, "Jul 1, 2024 2:00 PM EDT": 18,
        "Mon Jul 01 02:00:00 MDT 2024": 8, "Mon Jul 01 2024 02:00:00 GMT-0700 (Pacific Daylight Time)": 9,
        "2024-07-01 12:00:00 +0200 CEST": 10, "2024-07-01T12:00:00 Asia/Kuwait": 9,
        "2024-07-01T12:00:00+02:00[Europe/Paris]": 10, "2024-07-01T12:00Z[UTC]": 12,
    }  # fmt: skip
    store.load(file(format_csv("time", *hours_by_time)))
    formatted = format_csv("time", "01072024 02:00 PDT")
    store.load(file(formatted.replace("u0", "v0")), time_format="%d%m%Y %H:%M %Z", source="formatted")
    assert dict(fetch_rows(store, "SELECT user_id, last_event_at FROM tb.loaded_counts")) == {
        user_id: datetime(2024, 7, 1, hour, tzinfo=UTC)
        for user_id, hour in [*((f"u{index}", hour) for index, hour in enumerate(hours_by_time.values())), ("v0", 9)]
    }


@pytest.mark.parametrize(
    ("time", "error_message"),
    [("2024-03-01 10:00:00 CST", "a zone with several meanings"), ("15", "out of range for an epoch")],
)
def test_late_invalid_time_names_cause(preview_load, monkeypatch, time, error_message):
    monkeypatch.setattr(expressions, "SAMPLE_ROW_COUNT", 1)
    with pytest.raises(LoadError, match=f"line 3, column time: .* {error_message}"):
        preview_load(format_csv("time", "1511658000", time), "day")


@pytest.mark.parametrize("amounts", [("$10.00", "MX$500.00"), ("¥1000", "CN¥50.00")])
def test_bare_and_prefixed_symbols_are_mixed_currencies(preview_load, amounts):
    content = "user,day,amount\n" + "".join(f"u,2024-03-01,{amount}\n" for amount in amounts)
    with pytest.raises(LoadError, match="several currencies"):
        preview_load(content, "value")


def test_zone_in_header_is_respected(preview_load):
    content = format_csv("Created date (UTC)", "2024-03-02 02:00:00", "2024-03-02")
    assert preview_load(content, "day") == [date(2024, 3, 1), date(2024, 3, 2)]
    assert preview_load(content, "day", source_timezone="America/New_York") == [date(2024, 3, 2)] * 2
    assert preview_load(format_csv("Time (GMT+5:30)", "2024-03-02 10:15:00"), "day") == [date(2024, 3, 1)]
    with pytest.raises(LoadError, match=r"CST is a zone with several meanings.*--source-timezone"):
        preview_load(format_csv("Time (CST)", "2024-03-02 02:00:00"), "day")
    zones_by_column = {
        "created_utc": "UTC", "timestampUtc": "UTC", "UTC time": "UTC", "date_pst": "PST", "outcome_time": None,
        "Time [Europe/Paris]": "Europe/Paris", "Est. time": None, "Date/Time": None, "Time (PT)": "America/Los_Angeles",
        "last_visit": None, "Time (Pacific Standard Time)": "America/Los_Angeles", "Date (Eastern)": "America/New_York",
        "time_pt": "America/Los_Angeles", "time_eastern": "America/New_York", "created_at": None,
    }  # fmt: skip
    assert {column: zones.find_header_zone(column) for column in zones_by_column} == zones_by_column


@pytest.mark.parametrize(
    ("zone", "writer_options", "expected_day"),
    [
        ("UTC", {}, 1),
        ("UTC", {"flavor": "spark"}, 1),
        (None, {"flavor": "spark", "store_schema": False}, 1),
        (None, {"flavor": "spark"}, 2),
    ],
    ids=range(4),
)
def test_zone_in_parquet_type_is_respected(preview_load, tmp_path, zone, writer_options, expected_day):
    table = pa.table({"user": ["u"], "time": pa.array([datetime(2024, 3, 2, 2)], pa.timestamp("ns", zone))})
    pq.write_table(table, tmp_path / "events.parquet", **writer_options)
    assert preview_load(tmp_path / "events.parquet", "day") == [date(2024, 3, expected_day)]


def test_column_names_do_not_collide_with_internal_names(preview_load, store):
    header = "item,tb_item,TB_STATUS,tb_row,tb_file,tb_column_tb_item,0,1,true"
    content = format_csv(header, ("a", "b", "x", "x", "x", "c", "7", "7", "false"))
    assert preview_load(content, "item", "events", "value") == [("a", 1, 0)]
    assert preview_load(content, "item", item="tb_item || tb_column_tb_item") == ["bc"]
    with pytest.raises(LoadError, match="line 2, column tb_row: 'x' is not a number"):
        preview_load(content, "item", value="tb_row")
    event = {"user_id": "u", "event_type": "view", "item": "a", "event_timestamp": "2024-03-01", "tb_item": "b"}
    store.push([event], properties=["tb_item"])
    store.refresh()
    assert fetch_counts(store)[0][2] == "a"


@pytest.mark.parametrize("file_format", ["jsonl", "arrow"])
def test_nested_lists_and_unusual_keys_are_read(preview_load, file_format):
    lines = [{"Product ID": "a", "unit.price": 2, "n": 3}, {"Product ID": "a", "unit.price": 1, "n": 1}]
    orders = [{"lines": lines}, {"lines": [{"Product ID": "b", "unit.price": 5, "n": 1}]}, {"lines": []}]
    rows = [{"id": "e1", "day": "2024-03-01", "p": {"$device_id": "d1", "cart.v2": {"orders": orders}}}] * 2
    events = pa.Table.from_pylist(rows) if file_format == "arrow" else "\n".join(map(json.dumps, rows))
    path = "p.cart.v2.orders.lines"
    options = {"user": "p.$device_id", "item": f"{path}.Product ID", "value": f'{path}."unit.price" * {path}.n'}
    counts = preview_load(events, "user_id", "item", "value", unnest=path, **options)
    assert counts == [("d1", "(none)", 0), ("d1", "a", 14), ("d1", "b", 10)]
    with pytest.raises(LoadError, match=r"no list p\.lines to unnest"):
        preview_load(events, "item", unnest="p.lines", **options)


def test_event_id_keeps_lines_with_equal_items(new_york_store, file):
    lines = [{"id": "x", "item": "a"}, {"id": "x", "item": "a"}]
    path = file((json.dumps({"id": "e1", "user": "u", "day": "2024-03-01", "lines": lines}) + "\n") * 2)
    options = {"unnest": "lines", "item": "lines.item", "dry_run": True}
    summary = new_york_store.load(path, event_id="id", **options)
    assert summary.events == summary.first_counts[0]["events"] == 2
    assert new_york_store.load(path, event_id="lines.id", **options).events == 1


def test_placeholder_ids_are_no_users(preview_load, store):
    user_ids = ["0", "0", "0.0", "Anonymous", "guest", "7"]
    content = "user,day\n" + "".join(f"{user_id},2024-03-01\n" for user_id in user_ids)
    with pytest.raises(LoadError, match=r"'0' has 3 rows.*--placeholder-ids"):
        preview_load(content, "user_id")
    assert preview_load(content, "user_id", placeholder_ids=[0, -1]) == ["7"]
    assert preview_load(content, "user_id", placeholder_ids="none") == ["0", "7"]
    assert preview_load(content + "7,2024-03-01\n", "user_id") == ["0", "7"]

    events = [{"user_id": user_id, "event_type": "view", "event_timestamp": "2024-03-01"} for user_id in user_ids]
    with pytest.raises(LoadError, match="'0' has 3 rows"):
        store.push(events)
    assert store.push(events[2:]).skipped_rows == {"no user": 2}
    with pytest.raises(LoadError, match=r"several currencies \(EUR, USD\)"):
        store.push([events[-1] | {"item": "a", "value": 1, "currency": code} for code in ("EUR", "USD")])
    store.erase("guest")  # An earlier version can have stored it.


def test_load_without_events_fails(cli, store, file):
    valid_path = file("user,day\nu1,2024-03-01\n", "valid.csv")
    message = cli.run_failing("load", valid_path, file("user,date\n,2024-03-01\nguest,2024-03-02\n"))
    assert "events.csv gives no events: 2 of 2 rows have no user" in message
    with pytest.raises(LoadError, match="1 of 1 rows are left out by --where"):
        store.load(valid_path, where="user = 'u2'")
    assert store.load([valid_path, file("user,day\nu1,2023-03-01\n")], since="2024-01-01").events == 1
    store.erase("u1")
    assert store.load(file("user,day\nu1,2024-03-02\n,2024-03-02\n")).events == 0
    assert store.load(file("user,day\n")).events == 0


def test_store_keeps_one_currency(store, file):
    dollars_path = file("user,day,amount\nu1,2024-03-01,$5\n", "dollars.csv")
    store.load(dollars_path)
    assert store.load(dollars_path).skipped_files
    euros_path = file("user,day,amount\nu1,2024-03-02,€5\n", "euros.csv")
    with pytest.raises(LoadError, match=r"several currencies \(\$, €\).* the source 'default'"):
        store.load(euros_path, source="shop")
    store.load(file("user,day,amount\nu1,2024-03-01,€4\n", "dollars.csv"), replace=True)
    assert store.load(euros_path).events == 1


def test_pushes_keep_currency_of_store(store, file):
    def push_amount(currency):
        event = {"user_id": "u1", "event_type": "buy", "item": "a", "event_timestamp": "2024-03-01"}
        return store.push([event | {"value": 1, "currency": currency}])

    euros_path = file("user,day,amount_eur\nu1,2024-03-02,5\n")
    push_amount("USD")
    with pytest.raises(LoadError, match=r"\(EUR, USD\).* the source 'push'"):
        push_amount("EUR")
    store.refresh()
    with pytest.raises(LoadError, match=r"\(EUR, USD\).* the source 'push'"):
        store.load(euros_path)
    store.unload(1)
    store.load(euros_path)
    with pytest.raises(LoadError, match=r"\(EUR, USD\).* the source 'default'"):
        push_amount("USD")
    assert push_amount("€").accepted == 1


def test_placeholder_id_is_judged_across_inputs(store, file):
    def write_day(day, user_ids):
        return file("user,day\n" + "".join(f"{user_id},2024-03-{day:02}\n" for user_id in user_ids), f"{day}.csv")

    event = {"user_id": "0", "event_type": "view", "event_timestamp": "2024-03-09"}
    store.load(write_day(1, ["0"] * 50 + ["u1"] * 20))
    store.push([event] * 49)
    with pytest.raises(LoadError, match="With the stored events, the user id '0' has 100"):
        store.push([event | {"item": "a"}])
    with pytest.raises(LoadError, match="With the stored events, the user id '0' has 100"):
        store.load(write_day(2, ["0", "u2"]))
    store.load(write_day(2, ["u1"] * 20))
    assert store.push([event | {"item": "a"}]).accepted == 1

    store.load(write_day(3, ["0", "u1"]), placeholder_ids=[0])
    with pytest.raises(LoadError, match="An earlier load listed the user id '0'"):
        store.push([event])
    store.load(write_day(4, ["0"]), placeholder_ids="none")
    assert store.push([event | {"item": "b"}] * 200).accepted == 200


PUSHED_COLUMNS = {
    "iso times": {"event_timestamp": ["2024-03-01T23:30:00.123456789Z", "2024-03-10 02:30", "2024-03-01T01:00:00+09"]},
    "zoned times": {"event_timestamp": pa.array([1709335800_123456789] * 3, pa.timestamp("ns", "Asia/Tokyo"))},
    "naive times": {"event_timestamp": pa.array([1709335800_123456789] * 3, pa.timestamp("ns"))},
    "strings": {"item": ["it's \\ [a, b]", None, "NULL"], "event_id": ["", " é\n", '"'], "currency": ["$"] * 3},
    "numbers": {"user_id": pa.array([1.1, 7, None], pa.float32()), "value": [0.1 + 0.2, float("nan"), -0.0]},
    "integers": {"user_id": [2**63 - 1, -1, None], "value": [1, None, 2**60]},
}


@pytest.mark.parametrize("case", PUSHED_COLUMNS)
def test_prepared_push_equals_planned_push(monkeypatch, case):
    columns = {"user_id": ["u1"] * 3, "event_type": ["view"] * 3, "event_timestamp": [date(2024, 3, 1)] * 3}
    table, options, _ = pushes.select_columns(pa.table(columns | PUSHED_COLUMNS[case]), {}, datetime.now(UTC))
    arguments = table, options, "America/New_York", DayLimits()
    with monkeypatch.context() as patch:
        patch.delattr(pushes, "Relation")  # Only the planned path uses it.
        prepared, _ = pushes.validate_events(*arguments)
    monkeypatch.setattr(pushes, "MAX_PREPARED_ROW_COUNT", 0)
    planned, _ = pushes.validate_events(*arguments)
    assert repr(prepared.to_pylist()) == repr(planned.to_pylist())


def test_preview_counts_repeated_event_id_once(preview_load):
    content = "user,day,amount,id\nu,2024-03-01,5,a\nu,2024-03-01,5,a\nu,2024-03-01,1,b\n"
    assert preview_load(content, "events", "value", event_id="id", item="NULL") == [(2, 6)]
