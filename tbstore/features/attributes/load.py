"""Loads user attributes, undoes a load, and drops an attribute. Each is one transaction under the write lock."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import duckdb

from tbstore.db.connection import Connection, Transaction, acquire_write_lock, fetch_scalar
from tbstore.db.queries.features import user_attributes as queries
from tbstore.db.queries.features.user_attributes import AttributeType
from tbstore.db.queries.settings import read_settings
from tbstore.errors import LoadError, TbstoreError
from tbstore.events.duckdb_utils import DuckDBConnection, format_error, limit_threads, open_duckdb, quote_literal
from tbstore.events.load import normalize_options
from tbstore.events.scratch import create_scratch_directory
from tbstore.features.attributes.columns import build_attribute_name
from tbstore.features.attributes.history import HistoryWriter
from tbstore.features.attributes.options import ATTRIBUTE_TYPES, MAX_ATTRIBUTE_COUNT, AttributeOptions, UserLoadSummary
from tbstore.features.attributes.reading import InputTable, read_input
from tbstore.features.attributes.staging import stage_rows
from tbstore.features.attributes.values import ParsedColumn, ValueParser
from tbstore.utils.days import parse_zone
from tbstore.utils.progress import log

if TYPE_CHECKING:
    from tbstore.events.readers.files import Paths
    from tbstore.events.readers.frames import Frame

MAX_THREAD_COUNT = 2  # DuckDB's memory limit grows with its threads, and Postgres does most of the work.


def load_attributes(connection: Connection, users: Paths | Frame, options: AttributeOptions) -> UserLoadSummary:
    """Load the files or the DataFrame `users`. `Store.load_users` documents the options."""
    normalize_options(options.parsing)
    try:
        with (
            create_scratch_directory() as scratch_directory,
            open_duckdb(scratch_directory) as database,
            limit_threads(database, MAX_THREAD_COUNT),
        ):
            database.execute("SET timezone = 'UTC'")
            table = read_input(connection, database, scratch_directory, users, options)
            with acquire_write_lock(connection) as transaction:
                summary = _write_input(transaction, database, table, options)
    except duckdb.Error as error:
        raise LoadError(f"The input cannot be read: {format_error(error)}") from error
    if summary.changed_users:
        queries.analyze_attributes(connection)
    return summary


def unload_attributes(connection: Connection, load_id: int) -> int:
    """Undo a load, and drop the unused attributes that only it contained. Return the number of changed users."""
    with acquire_write_lock(connection) as transaction:
        queries.prepare_transaction(transaction)
        names_by_load = {load.load_id: load.attribute_names for load in queries.read_loads(transaction)}
        if load_id not in names_by_load:
            raise TbstoreError(f"There is no attribute load {load_id} to undo. tb.user_attribute_loads lists them.")
        queries.mark_unloaded(transaction, load_id)
        writer = HistoryWriter(transaction)
        writer.remove_load(load_id)
        orphan_names = set(names_by_load.pop(load_id)).difference(*names_by_load.values())
        unused_names = [name for name in orphan_names if not queries.list_attribute_dependents(transaction, name)]
        for name in unused_names:
            queries.delete_attribute(transaction, name)
        if unused_names:
            queries.define_attribute_view(transaction)
        writer.finish_change()
    return len(writer.changed_user_keys)


def drop_attribute(connection: Connection, name: str) -> None:
    """Delete an attribute with all its history."""
    with acquire_write_lock(connection) as transaction:
        queries.prepare_transaction(transaction)
        stored_types = queries.read_attribute_types(transaction)
        if name not in stored_types:
            raise TbstoreError(
                f"There is no attribute {name!r}. The attributes are: {', '.join(stored_types) or 'none'}"
            )
        if dependents := queries.list_attribute_dependents(transaction, name):
            raise TbstoreError(
                f"The attribute {name} is used by {', '.join(dependents)}. Change or drop that first. "
                "A model stops using attributes when it is retrained with --views that leave out user_attributes."
            )
        queries.delete_attribute(transaction, name)
        queries.define_attribute_view(transaction)


def _write_input(
    transaction: Transaction, database: DuckDBConnection, table: InputTable, options: AttributeOptions
) -> UserLoadSummary:
    queries.prepare_transaction(transaction)
    store_zone = read_settings(transaction).timezone
    database.execute(f"SET timezone = {quote_literal(store_zone)}")
    loaded_at = fetch_scalar(transaction, "SELECT clock_timestamp()").astimezone(parse_zone(store_zone))
    stored_types = queries.read_attribute_types(transaction)
    parser = ValueParser(database, table, options.parsing, store_zone)
    columns = _parse_columns(parser, table, stored_types, options.types_by_name)
    new_types = {name: column.data_type for name, column in columns.items() if name not in stored_types}
    if len(stored_types) + len(new_types) > MAX_ATTRIBUTE_COUNT:
        raise LoadError(
            f"A store can have {MAX_ATTRIBUTE_COUNT} attributes. This one has {len(stored_types)}, and the input adds "
            f"{len(new_types)}. Choose the columns with --attribute, or remove some with `tbstore users drop`."
        )
    staged = stage_rows(transaction, database, table, parser, columns, loaded_at.date())

    queries.insert_attribute_types(transaction, new_types)
    load_id = queries.insert_load(transaction, loaded_at, staged.first_day, staged.valid_at, list(columns))
    writer = HistoryWriter(transaction)
    for rows in staged.read_batches():
        writer.add_rows(load_id, rows)
    changed_count = len(writer.changed_user_keys)
    queries.record_user_counts(transaction, load_id, writer.user_count, changed_count)
    if new_types:
        queries.define_attribute_view(transaction)
    writer.finish_change()
    types: dict[str, str] = {name: column.data_type for name, column in columns.items()}
    return UserLoadSummary(load_id, writer.user_count, changed_count, types, staged.skipped_rows)


def _parse_columns(
    parser: ValueParser, table: InputTable, stored_types: Mapping[str, AttributeType], requested: Mapping[str, str]
) -> dict[str, ParsedColumn]:
    """Parse each attribute as its `requested` type, or else its stored one, or else the inferred one."""
    columns_by_name = table.mapping.columns_by_name
    explicit_types: dict[str, AttributeType] = {}
    for header, type_name in requested.items():
        name = build_attribute_name(header)
        if name not in columns_by_name:
            raise LoadError(f"--type names {header!r}, and the input's attributes are: {', '.join(columns_by_name)}")
        if stored_types.get(name, type_name) != type_name:
            raise LoadError(
                f"The attribute {name} has the type {stored_types[name]}; got --type {name}={type_name}. "
                f"To change its type, run `tbstore users drop {name}`, and load its history again."
            )
        explicit_types[name] = ATTRIBUTE_TYPES[ATTRIBUTE_TYPES.index(type_name)]

    columns = {}
    for name, column in columns_by_name.items():
        data_type = explicit_types.get(name) or stored_types.get(name) or parser.infer_type(name, column)
        if data_type is None:
            log.warning("The column %s has no value, and so no type. It is not loaded.", column)
        else:
            columns[name] = parser.parse_column(name, column, data_type, is_explicit=name in explicit_types)
    if not columns:
        raise LoadError(f"{table.name} has no attribute with a value. Nothing was loaded.")
    return columns
