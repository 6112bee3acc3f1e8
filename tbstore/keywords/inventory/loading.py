"""Loads the vocabulary, the graph and the ads. Each load atomically replaces the previous one."""

import os
from datetime import date
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from tbstore.db.connection import Connection, acquire_write_lock, vacuum_tables
from tbstore.db.queries.keywords import (
    ADS_TABLE,
    EDGES_TABLE,
    VOCABULARY_TABLE,
    replace_edges,
    replace_inventory_rows,
)
from tbstore.errors import LoadError
from tbstore.events.readers.tables import read_table
from tbstore.utils.ids import MAX_ID_BYTES, normalize_id

TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def find_column(frame: pd.DataFrame, table_name: str, role: str, column_name: str | None) -> str:
    """Return the column that matches `column_name`, or `role` if that is None, ignoring case and outer spaces."""
    requested_name = column_name or role
    for name in frame.columns:
        if str(name).strip().lower() == requested_name.strip().lower():
            return name
    columns = ", ".join(map(str, frame.columns))
    raise LoadError(
        f"{table_name} has no column {requested_name!r}. Name one with --{role}. Its columns are: {columns}"
    )


def _read_columns(table: TableLike, **column_names_by_role: str | None) -> pd.DataFrame:
    """Return the distinct rows of `table`, with a column for each role, normalized as ids are."""
    if isinstance(table, pd.DataFrame) or hasattr(table, "__arrow_c_stream__"):  # Polars and Arrow have that.
        frame = table if isinstance(table, pd.DataFrame) else pa.table(table).to_pandas(integer_object_nulls=True)
        table_name = "The table"
    else:
        frame = read_table(table)
        table_name = str(table)
    values_by_role = {}
    for role, column_name in column_names_by_role.items():
        name = find_column(frame, table_name, role, column_name)
        raw_values = frame[name].astype(object).where(frame[name].notna(), "")
        values_by_role[role] = list(map(normalize_id, raw_values))
        for row_number, value in enumerate(values_by_role[role], 1):
            if not value or "\0" in value or len(value.encode()) > MAX_ID_BYTES:
                raise LoadError(
                    f"{table_name}, row {row_number}: {name} must hold text of 1 to {MAX_ID_BYTES:,} bytes, "
                    "with no NUL."
                )
    return pd.DataFrame(values_by_role, dtype=object).drop_duplicates()


def _replace_table(connection: Connection, table_name: str, rows: pd.DataFrame) -> int:
    with acquire_write_lock(connection) as transaction:
        replace_inventory_rows(transaction, table_name, pa.Table.from_pandas(rows, preserve_index=False))
    vacuum_tables(connection, table_name)
    return len(rows)


def replace_graph(
    connection: Connection, edges: pd.DataFrame, *, is_built: bool, searches_before: date | None = None
) -> int:
    """Replace the stored graph, and return its edge count.

    Args:
        connection: A connection that is in no transaction.
        edges: The columns context and keyword.
        is_built: Whether the edges are derived from the store, and so must be deleted with their keywords.
        searches_before: The exclusive end of the searches that they are derived from, if any.
    """
    rows = pa.Table.from_pandas(edges.assign(built=is_built), preserve_index=False)
    with acquire_write_lock(connection) as transaction:
        edge_count = replace_edges(transaction, rows, searches_before)
    vacuum_tables(connection, EDGES_TABLE)
    return edge_count


def load_vocabulary(connection: Connection, table: TableLike, keyword_column: str | None) -> int:
    return _replace_table(connection, VOCABULARY_TABLE, _read_columns(table, keyword=keyword_column))


def load_graph(connection: Connection, table: TableLike, context_column: str | None, keyword_column: str | None) -> int:
    edges = _read_columns(table, context=context_column, keyword=keyword_column)
    return replace_graph(connection, edges[edges["context"] != edges["keyword"]], is_built=False)


def load_ads(
    connection: Connection,
    table: TableLike,
    ad_column: str | None,
    keyword_column: str | None,
    increment_column: str | None,
) -> int:
    bids = _read_columns(table, ad=ad_column, keyword=keyword_column, increment=increment_column)
    increments = pd.to_numeric(bids["increment"], errors="coerce").astype(float)
    is_invalid = ~np.isfinite(increments)
    if is_invalid.any():
        row = is_invalid.idxmax()
        raise LoadError(
            f"Row {row + 1}: the increment {bids['increment'][row]!r} is not a number such as 0.25 or -0.1."
        )
    bids = bids.assign(increment=increments).drop_duplicates()
    is_duplicate = bids.duplicated(["ad", "keyword"])
    if is_duplicate.any():
        row = is_duplicate.idxmax()
        raise LoadError(
            f"Row {row + 1}: the ad {bids['ad'][row]!r} has a second increment for {bids['keyword'][row]!r}. Keep one."
        )
    return _replace_table(connection, ADS_TABLE, bids)
