"""Builds SQL that parses locale-formatted dates, such as 31/01/2024, 1/31/24 9:05 PM or 31 Jan 2024.

The order of day, month and year is inferred from all values of the column.
"""

from datetime import date

from tbstore.errors import LoadError
from tbstore.events.duckdb_utils import quote_literal
from tbstore.events.options import LoadOptions
from tbstore.events.validation.expressions import Binder

_COMPONENT = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
# Groups 1 to 3 are the date components, of which the third is optional. The time of day is group 4, or group 5
# if a colon precedes it, as in web server logs.
DATE_PATTERN = quote_literal(
    rf"(?i)^{_WEEKDAY}{_COMPONENT}[-/. 年]+{_COMPONENT}(?:[-/., 月]+(\d{{1,4}})[.日]?)?"
    r"(?:(?:,? +(?:at )?|T)(\d{1,2}:\d\d.*)|:(\d\d:\d\d:\d\d.*))?$"
)
DATE_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_NUMERIC_FORMATS = {
    "dmy": ["%d %m %y", "%d %m %Y"],
    "mdy": ["%m %d %y", "%m %d %Y"],
    "ymd": ["%y %m %d"],
}
_MONTH_NAME_FORMATS = [
    f"{day_and_month} {year}" for day_and_month in ("%d %b", "%d %B", "%b %d", "%B %d") for year in ("%y", "%Y")
] + ["%Y %b %d"]  # fmt: skip


def build_local_date_predicate(value_sql: str) -> str:
    """Return SQL that is true if `value_sql` matches DATE_PATTERN, excluding numbers such as 2024.5, which also do."""
    return f"(regexp_matches({value_sql}, {DATE_PATTERN}) AND try_cast({value_sql} AS DOUBLE) IS NULL)"


def _build_components_sql(value_sql: str) -> str:
    """Return SQL for the space-separated date components. The result ends in a space if the third is missing."""
    return rf"regexp_replace({value_sql}, {DATE_PATTERN}, '\1 \2 \3')"


def _build_strptime_sql(components_sql: str, order: str) -> str:
    formats = ", ".join(map(quote_literal, [*_NUMERIC_FORMATS[order], *_MONTH_NAME_FORMATS, "%Y %m %d"]))
    return f"try_strptime({components_sql}, [{formats}])::DATE"


def build_time_of_day_sql(value_sql: str) -> str:
    """Return SQL for the time of day and UTC offset of `value_sql` in ISO format, or '' if it has no time."""
    time_sql = rf"upper(regexp_replace({value_sql}, {DATE_PATTERN}, '\4\5'))"
    # Replace a decimal comma and a narrow no-break space (U+202F), and remove the spaces before the offset.
    time_sql = rf"regexp_replace(replace(replace({time_sql}, ',', '.'), chr(8239), ' '), ' +([-+]\d)', '\1')"
    twelve_hour_pattern = r"'^(\d+):([\d:.]+) ?([AP])\.?M\.?(.*)$'"
    hour, minutes_and_seconds, meridiem, zone = (
        f"regexp_extract({time_sql}, {twelve_hour_pattern}, {group})" for group in range(1, 5)
    )
    return f"""CASE
        WHEN regexp_matches({value_sql}, '(?i)\\d\\W?[AP]\\.?M\\b')
        THEN ({hour}::INTEGER % 12 + if({meridiem} = 'P', 12, 0))::VARCHAR || ':' || {minutes_and_seconds} || {zone}
        ELSE {time_sql}
    END"""


def build_date_sql(binder: Binder, label: str, value_sql: str, options: LoadOptions, max_day: date) -> str:
    """Return SQL for the DATE of `value_sql`, in `options.date_order` or else in the inferred order.

    For the inference, a value is valid in an order if it parses to a date from 1970-01-01 to `max_day`.
    """
    components_sql = _build_components_sql(value_sql)
    if options.year:
        components_sql = f"regexp_replace({components_sql}, ' $', ' {options.year}')"
    candidate_dates = [_build_strptime_sql("parts", order) for order in DATE_ORDERS]
    candidate_columns = ", ".join(
        f"CASE WHEN {candidate} BETWEEN '1970-01-01' AND '{max_day}' THEN {candidate} END"
        for candidate in candidate_dates
    )
    distinct_dates = binder.query_all_rows(
        f"SELECT parts, example, {candidate_columns} FROM "
        f"(SELECT {components_sql} AS parts, min({value_sql}) AS example FROM all_rows "
        f"WHERE {build_local_date_predicate(value_sql)} GROUP BY ALL) "
        "ORDER BY example"
    )
    examples_without_year = [example for components, example, *_ in distinct_dates if components.endswith(" ")]
    if 2 * len(examples_without_year) > len(distinct_dates):
        raise binder.build_column_error(label, f"{examples_without_year[0]!r} has no year. Give it with --year.")
    order = options.date_order or _infer_date_order(binder, label, [row[1:] for row in distinct_dates])
    return _build_strptime_sql(components_sql, order)


def _infer_date_order(binder: Binder, label: str, candidates: list[tuple[str, ...]]) -> str:
    """Return the order in which every parseable date is valid. Raise LoadError if none is, or if several disagree.

    Each row of `candidates` is an example value, followed by its date or None for each of DATE_ORDERS.
    """
    parsed_dates = [(example, dict(zip(DATE_ORDERS, days, strict=True))) for example, *days in candidates if any(days)]
    valid_orders = [order for order in DATE_ORDERS if all(days[order] for _, days in parsed_dates)]
    for example, days in parsed_dates:
        if len({days[order] for order in valid_orders}) > 1:
            choices = " or ".join(f"{days[order]} ({DATE_ORDERS[order]})" for order in valid_orders)
            flags = " or ".join(f"--date-order {order}" for order in valid_orders)
            raise binder.build_column_error(label, f"{example!r} could be {choices}. Say {flags}.")
    if not valid_orders:
        raise binder.build_column_error(
            label, f"the dates are not all in one order. Say --date-order {' or '.join(DATE_ORDERS)}."
        )
    return valid_orders[0]


def validate_date_order(order: str | None) -> None:
    if order not in (None, *DATE_ORDERS):
        raise LoadError(f"--date-order is one of {', '.join(DATE_ORDERS)}, not {order!r}.")
