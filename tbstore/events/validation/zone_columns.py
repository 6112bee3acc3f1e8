"""Stops a load whose times have no zone, while another column names one that could be theirs."""

import json
import re
from datetime import date, datetime
from zoneinfo import ZoneInfo

from tbstore.events.columns import normalize_column_name
from tbstore.events.duckdb_utils import fetch_scalar, quote_identifier, quote_literal
from tbstore.events.validation.expressions import Binder, Expression
from tbstore.utils.ids import NULL_MARKERS

ZONE_COLUMN_PATTERN = re.compile(r".*timezone(name|id|code|offset)?|tz(name|id|info|offset)?|(utc|gmt)offset")
UTC_LABELS = {"utc", "etc/utc", "gmt", "etc/gmt", "z", "0", "+00"}
MAX_LABEL_COUNT = 20


def _list_zone_labels(zone: str) -> set[str]:
    """Return the names of `zone` in lower case, and its offset if it has no daylight saving time."""
    times = [datetime(date.today().year, month, 1, tzinfo=ZoneInfo(zone)) for month in (1, 7)]
    labels = {zone.lower(), *(f"{time:%Z}".lower() for time in times)}
    offset = f"{times[0]:%z}"
    if offset == f"{times[1]:%z}":
        labels |= {offset, f"{offset[:3]}:{offset[3:]}", *(UTC_LABELS if offset == "+0000" else ())}
    return labels


def _has_naive_times(binder: Binder, timestamp_sql: str, session_zone: str) -> bool:
    """Return whether the session's time zone changes the instant of any time in the sample."""
    database = binder.relation.database
    checksums = set()
    for zone in ("Etc/GMT-14", "Etc/GMT+12", session_zone):
        database.execute(f"SET timezone = {quote_literal(zone)}")
        checksums.add(fetch_scalar(database, f"SELECT sum(epoch_us(try({timestamp_sql}))) FROM sample"))
    return len(checksums) > 1


def check_zone_columns(binder: Binder, time: Expression, timestamp_sql: str, default_zone: str) -> None:
    """Raise LoadError if a column names another zone than `default_zone`, which some of the times would be read in.

    In a payment export, that is the zone of the times. In an analytics export, it is usually the visitor's.
    """
    relation = binder.relation
    names = [name for name in relation.column_names if ZONE_COLUMN_PATTERN.fullmatch(normalize_column_name(name))]
    if not names or set(names) & set(time.columns) or not _has_naive_times(binder, timestamp_sql, default_zone):
        return
    agreeing_labels = _list_zone_labels(default_zone) | NULL_MARKERS
    time_spec = quote_identifier(time.label) if time.label in relation.columns else time.label
    for name in names:
        label_sql = f"trim({relation.columns[name].sql}::VARCHAR)"
        rows = binder.query_all_rows(f"SELECT DISTINCT {label_sql} FROM all_rows ORDER BY 1 LIMIT {MAX_LABEL_COUNT}")
        if other_labels := [label for (label,) in rows if label and label.lower() not in agreeing_labels]:
            zoned_spec = f"concat_ws(' ', {time_spec}, {quote_identifier(name)})"
            raise binder.build_column_error(
                time.label,
                f"its times have no zone, and the column {name} has {other_labels[0][:40]!r}.\n"
                f"If that is the zone of the times, say --time {json.dumps(zoned_spec, ensure_ascii=False)}\n"
                "If it is the visitor's zone, name the zone of all times, as in --source-timezone UTC.",
            )
