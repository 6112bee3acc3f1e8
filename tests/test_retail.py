"""SQL and Feast features against the reference implementation, on Online Retail."""

import csv
import re
from datetime import date

import pytest
import reference
from feast_support import apply_repo, assert_views_match, make_offline_reader, make_online_reader
from support import Cli, assert_close, fetch_sql_features

from tbstore.errors import QueryError

PUBLISHED_DAY = date(2011, 12, 10)
pytestmark = pytest.mark.xdist_group("retail")


def parse_event(row):
    quantity = int(row["Quantity"])
    user_id = row["CustomerID"].removesuffix(".0")
    event_type = "purchase" if quantity > 0 else "return"
    day = date.fromisoformat(row["InvoiceDate"][:10])
    return reference.Event(user_id, event_type, row["StockCode"].strip(), day, quantity * float(row["UnitPrice"]))


@pytest.fixture(scope="module")
def events(data_set):
    parsed_events = []
    for path in (data_set("online_retail") / "by-day").glob("*.csv"):
        with path.open(encoding="utf-8") as file:
            parsed_events += [parse_event(row) for row in csv.DictReader(file) if row["CustomerID"]]
    return parsed_events


def test_status_matches_source_files(retail, events):
    [status] = Cli(retail.url).run_json("status")
    assert (status["published_day"], status["users"], status["events"]) == ("2011-12-10", 4372, len(events))


def test_sql_matches_reference(retail, events):
    assert_close(fetch_sql_features(retail, "tb.features"), reference.compute_features(events, PUBLISHED_DAY))
    assert_close(
        fetch_sql_features(
            retail, "tb.features_at('2011-06-15', decay => 1.02, period_days => 45, history_days => 150)"
        ),
        reference.compute_features(events, date(2011, 6, 15), decay=1.02, period=45, history=150),
    )


def test_feast_matches_reference(retail, events):
    feast = apply_repo(retail)
    sample = [event for event in events if event.user.endswith(("1", "7"))]
    assert_views_match(make_online_reader(feast), sample, PUBLISHED_DAY)
    assert_views_match(make_offline_reader(feast, date(2011, 6, 15)), sample, date(2011, 6, 15))
    assert_views_match(make_offline_reader(feast, date(2020, 1, 1)), sample, PUBLISHED_DAY)


@pytest.mark.parametrize(
    "condition", ["user_id = '17850'", "item = '21034'", "item = '21034' AND event_type = 'return'"]
)
@pytest.mark.parametrize(
    "relation",
    [
        "tb.features",
        "tb.features_at('2011-06-15', decay => 1.2, history_days => 100)",
        "tb.daily_counts",
        "tb.counts_between('2011-01-01', '2011-06-30')",
    ],
)
def test_user_or_item_filter_uses_index(retail, server, relation, condition):
    if server.is_citus and relation.endswith(")"):
        pytest.skip("on Citus, predicates are not pushed down into functions")
    plan = "\n".join(
        line for (line,) in retail.fetch_rows(f"EXPLAIN SELECT * FROM {relation} WHERE {condition}").values
    )
    assert "Index" in plan
    assert not re.search("Function Scan on (?!read_intermediate_result)|Seq Scan on (activity|counts)", plan)


@pytest.mark.parametrize(
    ("argument", "column", "value"), [("only_user", "user_id", "17850"), ("only_item", "item", "21034")]
)
def test_filter_argument_matches_where_clause(retail, argument, column, value):
    expected = retail.fetch_rows(f"SELECT * FROM tb.features_at('2011-01-15') WHERE {column} = %s", [value]).values
    actual = retail.fetch_rows(f"SELECT * FROM tb.features_at('2011-01-15', {argument} => %s)", [value]).values
    assert sorted(actual) == sorted(expected) != []


def test_unquoted_id_error_has_hint(retail):
    with pytest.raises(QueryError, match="Ids are text"):
        retail.fetch_rows("SELECT * FROM tb.features WHERE user_id = 17850")
