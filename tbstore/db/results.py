"""Runs a user's SQL, and returns its result as Python rows, a stream of rows, or a DataFrame."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import psycopg
from psycopg.abc import Params
from psycopg.types.numeric import FloatLoader

from tbstore.db.connection import Connection, set_store_formats
from tbstore.db.queries.settings import read_settings

if TYPE_CHECKING:
    import pandas as pd

STREAM_BATCH_SIZE = 1000
# For each Postgres type: the dtype of a column without nulls, and of one with nulls.
DTYPES_BY_TYPE_NAME = {
    **dict.fromkeys(["int2", "int4", "int8"], ("int64", "Int64")),
    **dict.fromkeys(["float4", "float8", "numeric"], ("float64", "float64")),
    "bool": ("bool", "boolean"),
}

Row = tuple[Any, ...]


class QueryResult(NamedTuple):
    """The result of a query, as Python objects.

    Attributes:
        columns: The column names.
        values: A tuple for each row.
    """

    columns: list[str]
    values: list[Row]

    def __repr__(self) -> str:
        return f"QueryResult(columns={self.columns!r}, values={reprlib.repr(self.values)})"


def _execute_statements(connection: Connection, query: str, params: Params | None) -> psycopg.Cursor[Row]:
    """Return a cursor on the result of the last statement in `query`."""
    set_store_formats(connection, local=False)
    cursor = connection.execute(query, params)
    while cursor.nextset():
        pass
    return cursor


def fetch_result(connection: Connection, query: str, params: Params | None = None) -> QueryResult:
    cursor = _execute_statements(connection, query, params)
    if cursor.description is None:
        return QueryResult([], [])
    return QueryResult([column.name for column in cursor.description], cursor.fetchall())


def fetch_frame(connection: Connection, query: str, params: Params | None = None) -> pd.DataFrame:
    """Each column's dtype follows its Postgres type, also in an empty result."""
    import pandas as pd

    connection.adapters.register_loader("numeric", FloatLoader)
    cursor = _execute_statements(connection, query, params)
    if not cursor.description:
        return pd.DataFrame()
    values_by_column = list(zip(*cursor.fetchall(), strict=True)) or [()] * len(cursor.description)
    time_zone = read_settings(connection).timezone
    series = [
        build_series(values, get_type_name(column), time_zone).rename(column.name)
        for values, column in zip(values_by_column, cursor.description, strict=True)
    ]
    return pd.concat(series, axis="columns")


def get_type_name(column: psycopg.Column) -> str:
    """Return the column's Postgres type without modifiers: "numeric[]" for numeric(10,2)[]."""
    return re.sub(r"\(.*\)", "", column.type_display)


def build_series(values: Sequence[Any], type_name: str, time_zone: str | None) -> pd.Series:
    import pandas as pd

    if dtypes := DTYPES_BY_TYPE_NAME.get(type_name):
        return pd.Series(values, dtype=dtypes[None in values])
    if type_name == "interval":
        return pd.Series(values, dtype="timedelta64[us]")
    if type_name in ("date", "timestamp", "timestamptz"):
        zone_suffix = f", {time_zone}" if type_name == "timestamptz" else ""
        try:
            return pd.Series(values, dtype=f"datetime64[ns{zone_suffix}]")
        except pd.errors.OutOfBoundsDatetime:  # Nanoseconds end in 2262, and 9999-12-31 is a common sentinel.
            return pd.Series(values, dtype=f"datetime64[us{zone_suffix}]")
    return pd.Series(values, dtype=object)


def _describe_columns(connection: Connection, query: str) -> list[str]:
    """Return the column names of a single statement that yields rows, without running it. Otherwise return []."""
    with connection.transaction(force_rollback=True):  # A pooler keeps a prepared statement within a transaction.
        if connection.pgconn.prepare(b"", query.encode()).status != psycopg.pq.ExecStatus.COMMAND_OK:
            return []
        description = connection.pgconn.describe_prepared(b"")
    return [(description.fname(index) or b"").decode() for index in range(description.nfields)]


@contextmanager
def stream_rows(connection: Connection, query: str) -> Iterator[tuple[list[str], Iterator[Row]]]:
    """Yield the column names and the rows. The rows of a single statement are fetched as they are consumed."""
    columns = _describe_columns(connection, query)
    if not columns:
        result = fetch_result(connection, query)
        yield result.columns, iter(result.values)
        return
    set_store_formats(connection, local=False)
    batch_size = STREAM_BATCH_SIZE if psycopg.capabilities.has_stream_chunked() else 1
    rows = cast("Generator[Row]", connection.cursor().stream(query, size=batch_size))
    with connection.transaction() if connection.needs_transaction else nullcontext(), closing(rows):
        yield columns, rows
