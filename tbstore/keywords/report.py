"""The keyword sections of the HTML report."""

from collections.abc import Sequence
from typing import Any

from tbstore.db.connection import Connection, fetch_records
from tbstore.keywords.evaluation.backtest import CLIENT_ORACLE, CLIENT_SIDE, SERVER_ORACLE, SERVER_SIDE
from tbstore.keywords.evaluation.baselines import CACHE_AS_PROFILE
from tbstore.keywords.settings import require_event_types
from tbstore.reports.charts import Bar, BarChart, LineChart, Section, Series, Table

Row = dict[str, Any]
SHARE_LABEL = "Clicks matched"
CACHE_LABEL = "Keywords in the cache"


def build_keyword_sections(connection: Connection) -> list[Section]:
    """Return a section for the last evaluation and one for conversion lift, each only if it has data."""
    sections = []
    evaluation_rows = fetch_records(connection, "SELECT * FROM tb.keyword_evaluation")
    if evaluation_rows:
        sections.append(_build_evaluation_section(evaluation_rows, require_event_types(connection).click))
    lift_rows = fetch_records(connection, "SELECT * FROM tb.keyword_lift ORDER BY from_hours")
    if any(row["conversions"] for row in lift_rows):
        sections.append(_build_lift_section(lift_rows))
    return sections


def _build_cache_series(name: str, rows: Sequence[Row], column: str = "matched_share") -> Series:
    """Return `column` as a function of the cache size."""
    rows = sorted(rows, key=lambda row: row["cache_size"])
    return Series(name, [row["cache_size"] for row in rows], [row[column] or 0 for row in rows])


def _build_evaluation_section(rows: list[Row], click_event: str) -> Section:
    headline_rows = [row for row in rows if row["headline"]]
    summary = headline_rows[0]
    headline_size = summary["profile_size"]
    # Only the main learner is replayed at every size, so it has the most client-side rows.
    learners = [row["learner"] for row in rows if row["method"] == CLIENT_SIDE]
    main_learner = max(learners, key=learners.count)
    main_rows = [row for row in rows if row["learner"] in (main_learner, None)]

    def filter_rows(method: str, profile_size: int = headline_size) -> list[Row]:
        return [row for row in main_rows if (row["method"], row["profile_size"]) == (method, profile_size)]

    def build_size_chart(title: str, y_label: str, column: str) -> LineChart:
        sizes = sorted({row["profile_size"] for row in rows})
        series = [_build_cache_series(f"{size} keywords", filter_rows(CLIENT_SIDE, size), column) for size in sizes]
        return LineChart(title, CACHE_LABEL, y_label, series, y_percent=True)

    client_series = _build_cache_series(CLIENT_SIDE, filter_rows(CLIENT_SIDE))
    oracle_series = _build_cache_series(CLIENT_ORACLE, filter_rows(CLIENT_ORACLE))
    cache_range = [client_series.x[0], client_series.x[-1]]
    constant_series = [
        Series(method, cache_range, [filter_rows(method)[0]["matched_share"]] * 2, is_reference=method == SERVER_SIDE)
        for method in (SERVER_ORACLE, SERVER_SIDE, CACHE_AS_PROFILE)
    ]
    bounds_chart = LineChart(
        f"{headline_size} keywords, between their bounds",
        CACHE_LABEL,
        SHARE_LABEL,
        [client_series, oracle_series, *constant_series],
        y_percent=True,
        wide=True,
    )
    return Section(
        "Keyword profiles",
        [
            f"{summary['users']:,} users made {summary['clicks']:,} “{click_event}” events from {summary['first_day']} "
            f"to {summary['last_day']}, which count as ad clicks here. The models saw none of those days. "
            "A client-side profile is chosen from what fits in a cookie, and an oracle knows the clicks to come.",
            build_size_chart("Client side, by profile size", SHARE_LABEL, "matched_share"),
            build_size_chart("As a share of the server side", "Share kept", "of_server_side"),
            bounds_chart,
            _build_headline_table(headline_rows, main_learner),
            f"Differences are from the server side with the {main_learner} learner, with 95% intervals and t-tests "
            "that are paired by user. "
            f"The revenue gain assumes that a matched click pays {summary['increment']:.0%} more.",
        ],
    )


def _build_headline_table(rows: list[Row], main_learner: str) -> Table:
    def format_cells(row: Row) -> list[str]:
        is_reference = (row["method"], row["learner"]) == (SERVER_SIDE, main_learner)
        difference = f"{100 * row['difference']:+.2f} ± {100 * row['margin']:.2f}"
        p_value = "< 0.001" if row["p_value"] < 0.001 else f"{row['p_value']:.3f}"
        return [
            row["method"],
            row["learner"] or "",
            "" if row["cache_size"] is None else str(row["cache_size"]),
            f"{row['matched_share']:.2%}",
            "" if is_reference else difference,
            "" if is_reference else p_value,
            f"{row['revenue_gain']:.2%}",
        ]

    columns = ["Method", "Learner", "Cache", SHARE_LABEL, "Difference, points", "p", "Revenue gain"]
    return Table(columns, list(map(format_cells, rows)), f"Profiles of {rows[0]['profile_size']} keywords", 2)


def _build_lift_section(rows: list[Row]) -> Section:
    def format_age(hours: int | None) -> str:
        if hours is None:
            return "new to the user"
        return f"from {hours} hours" if hours < 48 else f"from {hours // 24} days"

    bars = [Bar(f"{format_age(row['from_hours'])} ({row['clicks']:,} clicks)", row["lift"]) for row in rows]
    return Section(
        "Conversion lift",
        [
            "How much more often an ad click converts than is usual for its keyword.",
            BarChart("By the time since the user last had the keyword", bars, "+.0%"),
        ],
    )
