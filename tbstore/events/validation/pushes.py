"""Runs a push's columns through the validator of loads."""

import os
import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from difflib import get_close_matches
from functools import cache, lru_cache
from itertools import islice
from typing import Any, TypeAlias

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from tbstore.errors import LoadError
from tbstore.events.columns import COLUMN_NAMES_BY_ROLE, find_amount_columns, normalize_column_name
from tbstore.events.duckdb_utils import DuckDBConnection, format_error, quote_literal
from tbstore.events.options import PUSH_COLUMNS, LoadOptions
from tbstore.events.readers.frames import Frame, convert_frame, convert_records
from tbstore.events.readers.inputs import is_frame
from tbstore.events.validation.currencies import find_currency_column
from tbstore.events.validation.expressions import Binder
from tbstore.events.validation.prepared import PreparedValidator, format_arguments
from tbstore.events.validation.relation import Relation
from tbstore.events.validation.rows import DayLimits, RowValidator, build_row_validator
from tbstore.utils.days import get_today

Events: TypeAlias = Frame | Iterable[Mapping[str, Any]]

INPUT_NAME = "The push"
COLUMNS_BY_ROLE = {
    "user": "user_id",
    "event": "event_type",
    "item": "item",
    "value": "value",
    "time": "event_timestamp",
}
REQUIRED_COLUMNS = ("user_id", "event_type")
MAX_PUSH_EVENTS = 1_000_000
MAX_PUSH_BYTES = 256 * 2**20  # Of its columns in Arrow's format.
ISO_TIME_PATTERN = r"^\d{4}-\d\d-\d\d([T ][\d:.]+(Z|[+-][\d:]+)?)?$"
ISO_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d:.]+(Z|[+-][\d:]+)?")
TIMESTAMP_FIELD = pa.field("event_timestamp", pa.timestamp("us", "UTC"))
MAX_PREPARED_ROW_COUNT = 300  # For more rows, parsing their literals takes about as long as planning a query.
MAX_CACHED_VALIDATORS = 100
EXTRA_SYNONYMS = {"event_id": "messageid insertid uuid", "value": "price total"}

# Building a validator takes longer than running it on a small push.
_validator_cache: dict[tuple[object, ...], RowValidator] = {}


def _check_size(event_count: int, byte_count: int) -> None:
    if event_count > MAX_PUSH_EVENTS or byte_count > MAX_PUSH_BYTES:
        raise LoadError(
            f"The push is over the limit of {MAX_PUSH_EVENTS:,} events and {MAX_PUSH_BYTES // 2**20} MiB. "
            "Nothing was pushed. Split it, or load it with `Store.load`."
        )


def convert_events(events: Events) -> pa.Table:
    """Raise LoadError if `events` are over the limits on a push, without reading them to their end."""
    table = convert_frame(events, _check_size) if is_frame(events) else _convert_iterable(events)  # type: ignore[arg-type]
    _check_size(len(table), table.nbytes)
    return table


def _convert_iterable(events: Iterable[Mapping[str, Any]]) -> pa.Table:
    records = list(islice(events, MAX_PUSH_EVENTS + 1))
    _check_size(len(records), 0)
    if not all(isinstance(record, Mapping) for record in records):
        raise LoadError(
            "events must be a pandas, Polars or Arrow DataFrame, or a list with a dictionary for each event; "
            f"got {type(events).__name__}."
        )
    return convert_records(records)


def _find_intended_column(name: str, known_columns: list[str]) -> str | None:
    """Return the known column that `name` is a misspelling or a synonym of."""
    synonyms = {column: " ".join(COLUMN_NAMES_BY_ROLE[role]) for role, column in COLUMNS_BY_ROLE.items()}
    normalized_columns = {normalize_column_name(column): column for column in known_columns}
    normalized = normalize_column_name(name)
    if find_amount_columns([name]):
        return "value"
    for column in known_columns:
        if normalized in f"{synonyms.get(column, '')} {EXTRA_SYNONYMS.get(column, '')}".split():
            return column
    return next(map(normalized_columns.get, get_close_matches(normalized, normalized_columns, 1, 0.85)), None)


def _check_columns(table: pa.Table, known_columns: list[str]) -> list[str]:
    """Return the columns to ignore. Raise LoadError where ignoring one would lose a field of an event."""
    names = table.column_names
    repeated_names = [name for name in names if names.count(name) > 1]
    if repeated_names:
        raise LoadError(f"The push has two columns named {repeated_names[0]!r}.")
    unknown_columns = [name for name in names if name not in known_columns]
    for name in unknown_columns:
        if normalize_column_name(name) in COLUMN_NAMES_BY_ROLE["count"][0].split():
            raise LoadError(
                f"The push has the column {name!r}, but each row is one event. Repeat rows, or leave it out."
            )
        intended = _find_intended_column(name, known_columns)
        if intended and (intended not in names or table.filter(table[intended].is_null())[name].drop_null()):
            raise LoadError(f"The push has the column {name!r}, but no {intended!r}. Rename it, or leave it out.")
    missing_columns = [name for name in REQUIRED_COLUMNS if name not in names]
    if unknown_columns:  # One of them can be an optional column under another name.
        missing_columns += [name for name in ("event_timestamp", "item") if name not in names]
    if missing_columns:
        raise LoadError(
            f"The push has no column {missing_columns[0]!r}. It has: {', '.join(names)}. "
            f"A push takes {', '.join(PUSH_COLUMNS)}, and the declared properties and measures."
        )
    return unknown_columns


def select_columns(
    table: pa.Table, attribute_kinds: dict[str, str], default_time: datetime
) -> tuple[pa.Table, LoadOptions, list[str]]:
    """Return the columns to validate, the options to read them with, and the names of the ignored columns.

    If `table` has no event_timestamp, all its events get `default_time`.
    """
    names = table.column_names
    ignored_columns = _check_columns(table, [*PUSH_COLUMNS, *attribute_kinds])
    if ignored_columns:
        currency_column = find_currency_column([], names)
        table = table.drop_columns([name for name in ignored_columns if name != currency_column])
    if "event_timestamp" not in names:
        table = table.append_column(
            TIMESTAMP_FIELD, pa.repeat(pa.scalar(default_time, TIMESTAMP_FIELD.type), len(table))
        )
    for index, field in enumerate(table.schema):
        if pa.types.is_null(field.type):  # DuckDB would read it as integers.
            table = table.set_column(index, field.name, table[index].cast(pa.string()))
    kinds = {name: kind for name, kind in attribute_kinds.items() if name in names}
    options = LoadOptions(
        **{role: column for role, column in COLUMNS_BY_ROLE.items() if column in names or role == "time"},  # type: ignore[arg-type]
        event_id="event_id" if "event_id" in names else None,
        properties=tuple((name, name) for name, kind in kinds.items() if kind == "property"),
        measures=tuple((name, name) for name, kind in kinds.items() if kind == "measure"),
    )
    return table, options, ignored_columns


@cache
def _open_database(process_id: int) -> DuckDBConnection:
    """Opening a database takes longer than a small push. A forked process cannot use its parent's."""
    return duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})


def _open_cursor(store_zone: str) -> DuckDBConnection:
    cursor = _open_database(os.getpid()).cursor()
    cursor.execute(f"SET timezone = {quote_literal(store_zone)}; SET calendar = 'gregorian'")
    return cursor


def _is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _has_numeric_values(table: pa.Table, options: LoadOptions) -> bool:
    types = [table[name].type for name in [*filter(None, [options.value]), *dict(options.measures)]]
    return all(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) for data_type in types)


@lru_cache(MAX_CACHED_VALIDATORS)
def _prepare_validator(
    schema: pa.Schema,
    options: LoadOptions,
    store_zone: str,
    limits: DayLimits,
    is_single_row: bool,
    _today: date,
    _process_id: int,
) -> PreparedValidator:
    return PreparedValidator(_open_cursor(store_zone), schema, options, store_zone, limits, is_single_row=is_single_row)


def _prepare_small_push(
    table: pa.Table, options: LoadOptions, store_zone: str, limits: DayLimits
) -> tuple[PreparedValidator, str] | None:
    """Return a prepared statement and its arguments, or None if none can run on `table`."""
    if len(table) > MAX_PREPARED_ROW_COUNT or not _has_numeric_values(table, options):
        return None
    times = table["event_timestamp"]
    if _is_text(times) and all(ISO_TIMESTAMP_PATTERN.fullmatch(time or "") for time in times.to_pylist()):
        # The full parser begins with this cast too, but compiles its patterns for every execution.
        schema = table.schema.set(table.column_names.index("event_timestamp"), TIMESTAMP_FIELD)
    elif pa.types.is_temporal(times.type):
        schema = table.schema
    else:
        return None
    arguments = format_arguments(table)
    if arguments is None:
        return None
    prepared = _prepare_validator(
        schema.remove_metadata(), options, store_zone, limits, len(table) == 1, get_today(store_zone), os.getpid()
    )
    return prepared, arguments


def validate_small_push(
    table: pa.Table, options: LoadOptions, store_zone: str, limits: DayLimits
) -> list[dict[str, Any]] | None:
    """Return the rows of `validate_events` without invalid_value, or None if `table` needs that function."""
    try:
        statement = _prepare_small_push(table, options, store_zone, limits)
        return statement[0].validate_records(statement[1]) if statement else None
    except duckdb.Error:
        return None


def _is_validator_cacheable(table: pa.Table, options: LoadOptions) -> bool:
    """Return whether the validator depends only on the schema, because no string needs locale-specific parsing."""
    if not _has_numeric_values(table, options):
        return False
    times = table["event_timestamp"]
    if _is_text(times):
        return bool(pc.all(pc.match_substring_regex(times, ISO_TIME_PATTERN)).as_py())
    return pa.types.is_temporal(times.type)


def validate_events(
    table: pa.Table, options: LoadOptions, store_zone: str, limits: DayLimits
) -> tuple[pa.Table, RowValidator]:
    """Return the rows of `table` in order, as `RowValidator.build_select_list` gives them.

    If any row is invalid, the result also has the column invalid_value.
    """
    try:
        if statement := _prepare_small_push(table, options, store_zone, limits):
            prepared, arguments = statement
            validated = prepared.validate_rows(arguments)
            if pc.max(validated["status"]).as_py() < 0:
                return validated, prepared.validator
        with _open_cursor(store_zone) as database:
            database.register("pushed", table)
            relation = Relation(database, "pushed", table.column_names)
            key = (table.schema, options, store_zone, limits, get_today(store_zone))
            is_cacheable = _is_validator_cacheable(table, options)
            validator = _validator_cache.get(key) if is_cacheable else None
            if validator is None:
                binder = Binder(relation, options, INPUT_NAME, is_sampled=False)
                validator = build_row_validator(binder, options, store_zone, limits)
            if is_cacheable:
                if len(_validator_cache) >= MAX_CACHED_VALIDATORS:
                    _validator_cache.clear()
                _validator_cache[key] = validator
            rows = validator.build_query(relation.build_scan(), check_ids=True)
            validated = database.sql(f"SELECT {validator.build_select_list()} FROM {rows}").to_arrow_table()
            if pc.max(validated["status"]).as_py() >= 0:
                values = database.sql(f"SELECT {validator.build_invalid_value_sql()} FROM {rows}").to_arrow_table()
                validated = validated.append_column("invalid_value", values[0])
            return validated, validator
    except duckdb.Error as error:
        raise LoadError(f"The push cannot be read: {format_error(error)}") from error
