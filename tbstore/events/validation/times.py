"""Builds SQL that parses a time column to TIMESTAMPTZ. The DuckDB session's time zone must be the source's."""

from datetime import date, timedelta

from tbstore.errors import LoadError
from tbstore.events import zones
from tbstore.events.duckdb_utils import quote_literal
from tbstore.events.options import LoadOptions
from tbstore.events.validation import local_dates
from tbstore.events.validation.expressions import Binder, Expression
from tbstore.events.validation.zone_columns import check_zone_columns
from tbstore.utils.days import get_today
from tbstore.utils.progress import log

ZONE_DIRECTIVES = ("%z", "%Z")
TIME_OF_DAY_DIRECTIVES = ("%H", "%I", "%-H", "%-I", "%T", "%X", "%c")
YEAR_DIRECTIVES = ("%Y", "%y", "%-y", "%G", "%x", "%c")
EXCEL_SERIAL_FORMAT = "excel"
# DuckDB parses 01/02/24 as a date in the year 1, so an earlier result counts as a parse failure.
MIN_FOUR_DIGIT_YEAR_DATE = "'1000-01-01'"
# The regexp_replace arguments that convert ISO 8601 basic format (20240131T090500) to extended format.
ISO_BASIC_REPLACEMENT = r"'^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)', '\1-\2-\3 \4:\5:\6'"
# The regexp_replace arguments that move the year of "Fri Mar 1 20:00:00 PST 2024" before the time of day.
TRAILING_YEAR_REPLACEMENT = r"'^(\pL+ \pL+ +\d+) (\d+:\d\d.*) (\d{4})$', '\1 \3 \2'"


def get_max_event_day(store_zone: str) -> date:
    """Return tomorrow in `store_zone`, because the source's time zone may be ahead of the store's."""
    return get_today(store_zone) + timedelta(days=1)


def _build_midnight_sql(day_sql: str, store_zone: str) -> str:
    """Return SQL for the start of `day_sql` in `store_zone`, so that a date without a time is never shifted."""
    return f"timezone({quote_literal(store_zone)}, try_cast({day_sql} AS DATE)::TIMESTAMP)"


def _build_formatted_time_sql(value_sql: str, time_format: str, year: int | None, store_zone: str) -> str:
    """Return SQL that parses `value_sql` with `time_format`: a strptime format, or EXCEL_SERIAL_FORMAT."""
    if time_format.lower() == EXCEL_SERIAL_FORMAT:
        timestamp_sql = f"(TIMESTAMP '1899-12-30' + to_seconds(round({value_sql}::DOUBLE * 86400)))"
        midnight_sql = _build_midnight_sql(timestamp_sql, store_zone)
        return f"CASE WHEN {value_sql}::DOUBLE % 1 = 0 THEN {midnight_sql} ELSE {timestamp_sql}::TIMESTAMPTZ END"
    if not any(directive in time_format for directive in YEAR_DIRECTIVES):
        if year is None:
            raise LoadError(f"--time-format {time_format!r} has no year. Give it with --year.")
        value_sql = f"{value_sql} || ' {year}'"
        time_format = f"{time_format} %Y"
    parsed_sql = f"try_strptime({value_sql}, {quote_literal(time_format)})"
    if "%Z" in time_format:
        offset_format = quote_literal(time_format.replace(" %Z", "").replace("%Z", "") + " %z")
        offset_value_sql = f"{zones.remove_abbreviation(value_sql)} || ' ' || {zones.build_offset_sql(value_sql)}"
        has_abbreviation = zones.build_abbreviation_predicate(value_sql)
        parsed_sql = f"if({has_abbreviation}, try_strptime({offset_value_sql}, {offset_format}), {parsed_sql})"
    has_time_of_day = any(directive in time_format for directive in TIME_OF_DAY_DIRECTIVES + ZONE_DIRECTIVES)
    return f"{parsed_sql}::TIMESTAMPTZ" if has_time_of_day else _build_midnight_sql(parsed_sql, store_zone)


def _build_iso_or_epoch_sql(time: Expression, value_sql: str, store_zone: str) -> str:
    # The magnitude identifies the format: from 1977 to 2286, Unix times in seconds, milliseconds, microseconds
    # and nanoseconds overlap neither each other nor compact dates such as 20170801.
    number = f"try_cast({value_sql} AS DOUBLE)"
    digits = f"{number}::BIGINT::VARCHAR"
    compact_date_sql = f"try_strptime({digits}, '%Y%m%d')"
    text = f"{time.sql}::VARCHAR"
    # The abbreviations that a plain cast misreads all end in T. It accepts spaces after them.
    is_plain = " AND ".join(f"NOT ends_with({text}, '{character}')" for character in "Tt ")
    return f"""CASE
        WHEN contains({text}, ':') THEN coalesce(
            CASE WHEN {is_plain} THEN try_cast({text} AS TIMESTAMPTZ) END, {zones.build_zoned_cast_sql(value_sql)}
        )
        WHEN {number} IS NULL THEN CASE
            WHEN strlen({value_sql}) <= 10 THEN {_build_midnight_sql(value_sql, store_zone)}
            WHEN {value_sql}[9] = 'T' THEN try_cast(regexp_replace({value_sql}, {ISO_BASIC_REPLACEMENT}) AS TIMESTAMPTZ)
        END
        WHEN {number} BETWEEN 1e8 AND 1e10 THEN to_timestamp({number})
        WHEN {number} BETWEEN 2.1e11 AND 1e13 THEN make_timestamptz(({number} * 1000)::BIGINT)
        WHEN {number} BETWEEN 1e14 AND 1e16 THEN make_timestamptz({number}::BIGINT)
        WHEN {number} BETWEEN 1e17 AND 9e18 THEN make_timestamptz((try_cast({value_sql} AS BIGINT) // 1000)::BIGINT)
        WHEN {number} BETWEEN 1e7 AND 1e8 THEN {_build_midnight_sql(compact_date_sql, store_zone)}
        WHEN {number} BETWEEN 1e11 AND 2.1e11 THEN try_strptime({digits} || '00', '%Y%m%d%H%M%S')::TIMESTAMPTZ
        WHEN {number} BETWEEN 1e13 AND 1e14 THEN try_strptime({digits}, '%Y%m%d%H%M%S')::TIMESTAMPTZ
    END"""


def select_source_zone(binder: Binder, time: Expression, timestamp_sql: str, options: LoadOptions) -> str | None:
    """Return the zone of the times that have none: the caller's, or else the file's, or else the default."""
    header_zones = [zone for zone in map(zones.find_header_zone, time.columns) if zone]
    if binder.relation.utc_columns.intersection(time.columns):
        header_zones = ["UTC"]
    if options.is_timezone_explicit or not options.source_timezone:
        return options.source_timezone
    if not header_zones:
        if not options.preset:
            check_zone_columns(binder, time, timestamp_sql, options.source_timezone)
        return options.source_timezone
    zone = zones.resolve_header_zone(header_zones[0], options.source_timezone)
    if zone is None:
        message = f"{header_zones[0]} is a zone with several meanings. Name it with --source-timezone."
        raise binder.build_column_error(time.label, message)
    if zone != options.source_timezone:
        log.info("The column %s is read as %s, which the file declares.", time.label, zone)
    return zone


def build_timestamp_sql(binder: Binder, time: Expression, options: LoadOptions, store_zone: str) -> str:
    """Return SQL that converts `time` to a TIMESTAMPTZ, or to NULL if it cannot be parsed."""
    if time.type == "DATE":
        return _build_midnight_sql(time.sql, store_zone)
    if time.type.startswith("TIMESTAMP"):
        return f"try({time.sql}::TIMESTAMPTZ)"
    value_sql = f"trim({time.sql}::VARCHAR)"
    if options.time_format:
        return _build_formatted_time_sql(value_sql, options.time_format, options.year, store_zone)
    standard_sql = _build_iso_or_epoch_sql(time, value_sql, store_zone)
    is_unparsed = f"try({value_sql}) <> '' AND NOT coalesce(try({standard_sql}) >= {MIN_FOUR_DIGIT_YEAR_DATE}, false)"
    if not (options.date_order or options.year or binder.has_sample_match(is_unparsed)):
        return standard_sql

    value_sql = f"try({value_sql})"
    reordered_sql = f"regexp_replace({value_sql}, {TRAILING_YEAR_REPLACEMENT})"
    if binder.has_sample_match(f"{reordered_sql} <> {value_sql}"):
        value_sql = reordered_sql
    day_sql = local_dates.build_date_sql(binder, time.label, value_sql, options, get_max_event_day(store_zone))
    time_of_day_sql = local_dates.build_time_of_day_sql(value_sql)
    iso_sql = f"({day_sql}::VARCHAR || ' ' || {time_of_day_sql})"
    # The lambda evaluates iso_sql once, although the cast refers to it several times.
    zoned_sql = f"list_transform([{iso_sql}], lambda tb_iso: {zones.build_zoned_cast_sql('tb_iso')})[1]"
    return f"""CASE
        WHEN NOT {local_dates.build_local_date_predicate(value_sql)} THEN {standard_sql}
        WHEN {time_of_day_sql} = '' THEN {_build_midnight_sql(day_sql, store_zone)}
        WHEN regexp_matches({value_sql}, '(?i):\\d\\d(\\W?[AP]M)?$') THEN try_cast({iso_sql} AS TIMESTAMPTZ)
        ELSE {zoned_sql}
    END"""


def build_day_sql(timestamp_sql: str, store_zone: str) -> str:
    """Return SQL for the date of `timestamp_sql` in `store_zone`."""
    if store_zone == "UTC":  # Avoid a time zone lookup for each row.
        return f"try(make_timestamp(epoch_us({timestamp_sql}))::DATE)"
    return f"try(timezone({quote_literal(store_zone)}, {timestamp_sql})::DATE)"
