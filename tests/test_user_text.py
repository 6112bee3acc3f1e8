"""Ids with special characters are never interpreted, from the load through SQL, Feast and exports."""

import csv
import io
import json

import pytest
from feast_support import apply_repo, assert_views_match, make_offline_reader, make_online_reader
from reference import Event
from support import DAY, fetch_rows, subtract_days, write_events

from tbstore.errors import TbstoreError

TEXTS = [
    "o'neil\"; drop table tb_private.users; --",
    "100% %s %(x)s :name $1 {0} \\",
    "<script>alert(1)</script>",
    "=cmd()",
    "@sum(a1),{a,b}\nnext",
]
EVENTS = [Event(text, text, text, subtract_days(1)) for text in TEXTS]


@pytest.fixture
def loaded_store(store, tmp_path):
    store.load(write_events(tmp_path / "events.csv", EVENTS), source=TEXTS[1])
    store.refresh()
    return store


def test_ids_round_trip_through_sql_and_feast(loaded_store, cli):
    assert sorted(row["item"] for row in cli.run_json("sql", "SELECT item FROM tb.features")) == sorted(TEXTS)
    feast = apply_repo(loaded_store)
    for read in (make_online_reader(feast), make_offline_reader(feast, DAY)):
        assert_views_match(read, EVENTS, DAY)
        assert read("user_stats", [{"user_id": "=cmd()\0"}])["events"] == [None]
    assert loaded_store.verify().differences == []


def test_special_character_ids_survive_push_export_and_erasure(loaded_store, cli):
    loaded_store.push(
        [{"user_id": t, "event_type": t, "item": t, "event_timestamp": str(subtract_days(2))} for t in TEXTS]
    )
    loaded_store.refresh()
    for index, text in enumerate(reversed(TEXTS)):
        assert [row["item"] for row in json.loads(cli.run("export-user", text).stdout)["counts"]] == [text] * 2
        cli.run("erase", text)
        assert fetch_rows(loaded_store, "SELECT count(*) FROM tb.users") == [(len(TEXTS) - index - 1,)]


def test_csv_output_escapes_formulas(loaded_store, cli):
    for text in TEXTS[:4]:
        loaded_store.add_campaign(text, event_type=text, items=[text])
    assert sorted(name for (name,) in fetch_rows(loaded_store, "SELECT campaign FROM tb.campaigns")) == sorted(
        TEXTS[:4]
    )
    for query in ("SELECT * FROM tb.features", "SELECT * FROM tb.campaigns"):
        cells = {
            cell for row in csv.reader(io.StringIO(cli.run("sql", query, "--format", "csv").stdout)) for cell in row
        }
        assert "'=cmd()" in cells
        assert [cell for cell in cells if cell.startswith(("=", "@"))] == []


def test_nul_character_is_rejected(store, file):
    for operation in (
        lambda: store.load(file("user,day\na\0b,2024-01-01\n")),
        lambda: store.load(file("user,day\na,2024-01-01\n"), event_type="a\0b"),
        lambda: store.push([{"user_id": "a\0b", "event_type": "view", "event_timestamp": "2024-01-01"}]),
        lambda: store.add_campaign("a\0b", event_type="view"),
        lambda: store.erase("a\0b"),
    ):
        with pytest.raises(TbstoreError, match=r"NUL|x00|name"):
            operation()
