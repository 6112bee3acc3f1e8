"""Helpers that several test files share."""

import csv
import json
import math
from datetime import date, timedelta

from click.testing import CliRunner
from hypothesis import strategies as st
from reference import NINE, Event

from tbstore.cli import main

DAY = date(2024, 3, 1)


def subtract_days(days):
    return DAY - timedelta(days=days)


class Cli:
    def __init__(self, db):
        self.db = str(db)

    def invoke(self, *arguments):
        return CliRunner().invoke(main, ["--db", self.db, *map(str, arguments)], catch_exceptions=False)

    def run(self, *arguments):
        result = self.invoke(*arguments)
        assert result.exit_code == 0, result.output
        return result

    def run_json(self, *arguments):
        return json.loads(self.run(*arguments, "--format", "json").stdout)

    def run_failing(self, *arguments):
        """Return the error message."""
        result = self.invoke(*arguments)
        assert result.exit_code != 0, result.output
        assert result.stdout == ""
        return result.stderr


def load_retail(cli, data_directory):
    files = sorted((data_directory / "by-day").glob("*.csv"))
    columns = [
        "--user",
        "CustomerID",
        "--time",
        "InvoiceDate",
        "--item",
        "StockCode",
        "--value",
        "Quantity * UnitPrice",
    ]
    cli.run("load", *files, *columns, "--event-type", "purchase", "--where", "Quantity > 0")
    cli.run("load", *files, *columns, "--event-type", "return", "--where", "Quantity < 0")
    cli.run("refresh")


def write_events(path, events):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("user_id", "event_type", "item", "day", "value"), *events])
    return path


def fetch_rows(store, query, params=None):
    return store.fetch_rows(query, params).values


def fetch_counts(store):
    return sorted(fetch_rows(store, "SELECT * FROM tb.daily_counts"))


def find_tables_containing(store, text):
    relations = fetch_rows(
        store,
        "SELECT oid::regclass::text FROM pg_class WHERE relname = 'pg_stats' OR relkind IN ('r', 'm') "
        "AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'citus')",
    )
    search = "SELECT 1 FROM {} AS t WHERE strpos(t::text, %s) > 0 LIMIT 1"
    with store.open_connection() as connection:
        matching_names = [
            name for (name,) in relations if connection.execute(search.format(name), [str(text)]).rowcount
        ]
    return {name.removeprefix("tb_private.") for name in matching_names}


def fetch_sql_features(store, relation, params=None):
    rows = fetch_rows(store, f"SELECT user_id, event_type, item, {', '.join(NINE)} FROM {relation}", params)
    actual = {row[:3]: dict(zip(NINE, row[3:], strict=True)) for row in rows}
    assert len(actual) == len(rows)
    return actual


def assert_close(actual, expected):
    """Compare dictionaries of dictionaries, far faster than pytest.approx on a real log."""
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert actual[key].keys() == values.keys()
        for name, value in values.items():
            actual_value = actual[key][name]
            is_close = isinstance(value, float) and math.isclose(actual_value, value, rel_tol=1e-9, abs_tol=1e-290)
            assert is_close or actual_value == value or (name == "value" and abs(actual_value - value) < 1e-6), (
                key,
                name,
                actual_value,
                value,
            )


@st.composite
def draw_parameters(draw):
    history = draw(st.sampled_from([2, 7, 55, 56, 57, 63, 64, 65, 128, 730]) | st.integers(2, 200))
    period = draw(st.sampled_from([1, history // 2]) | st.integers(1, history // 2))
    return {"decay": draw(st.sampled_from([1.0, 1.01, 1.1, 2.0, 1e9])), "period": period, "history": history}


def build_history_strategy(period=28, history=56):
    """Return a strategy for events around DAY, many of them on or beside the edge of a window or of a byte."""
    edges = [edge + step for edge in (0, 8, 56, 64, period, 2 * period, history) for step in (-1, 0, 1)]
    event = st.builds(
        Event,
        st.sampled_from(["007", "7", "ann"]),
        st.sampled_from(["view", "buy"]),
        st.sampled_from(["a", "B"]),
        (st.sampled_from(edges) | st.integers(-70, history + 70)).map(subtract_days),
        st.sampled_from([0.0, 2.5, -1.0]),
    )
    return st.lists(event, min_size=8, max_size=80)
