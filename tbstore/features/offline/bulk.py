"""Point-in-time reads of many rows of one view, in SQL."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from tbstore.db.compiler.terms import quote_literal
from tbstore.db.snapshot import Snapshot, format_array_literal
from tbstore.db.sql_files import CallFormatter
from tbstore.features.views.definition import ROW_NUMBER, View
from tbstore.utils.days import EPOCH

BATCH_SIZE = 10_000
DAY_SQL = f"date '{EPOCH}' + {{}}::integer"
TIME_SQL = "timestamptz 'epoch' + {} * interval '1 microsecond'"


@dataclass(frozen=True)
class ViewRequest:
    """The rows to read. All columns have the shape (n_rows,)."""

    key_columns: Sequence[Sequence[str]]  # The normalized values of each of the view's keys.
    times: np.ndarray  # datetime64[D], or for a real-time view datetime64[us] in UTC.
    known_at: np.ndarray | None = None  # datetime64[us] in UTC.


def build_view_query(
    format_call: CallFormatter, view: View, fields: Sequence[str], request: ViewRequest, rows: slice = slice(None)
) -> str:
    """Return a query for `fields` and the 1-based ROW_NUMBER of each of the `rows` of `request` that has values."""
    if view.is_realtime and request.times.dtype == "datetime64[D]":
        raise ValueError(f"times must be UTC timestamps for the real-time view {view.name}; got days.")
    # JSON is much faster to encode than an array of text.
    documents = [json.dumps(list(column[rows])) for column in request.key_columns]
    functions = [f"json_array_elements_text({quote_literal(document)})" for document in documents]
    time_columns = {"time" if view.is_realtime else "day": request.times, "known_at": request.known_at}
    conversions = {}
    for name, times in time_columns.items():
        if times is not None:
            numbers = times[rows].astype("datetime64[D]" if name == "day" else "datetime64[us]").astype(np.int64)
            functions.append(f"unnest({format_array_literal(numbers, 'bigint')})")
            conversions[name] = (DAY_SQL if name == "day" else TIME_SQL).format(f"r.{name}")
    joins = view.build_offline_joins(format_call, uses_known_at=request.known_at is not None)
    return f"""
        SELECT {view.build_select_list(fields)}, r.{ROW_NUMBER} + {rows.start or 0} AS {ROW_NUMBER} FROM (
            SELECT {view.key_list}, {ROW_NUMBER}, {", ".join(f"{sql} AS {name}" for name, sql in conversions.items())}
            FROM ROWS FROM ({", ".join(functions)})
                WITH ORDINALITY AS r ({view.key_list}, {", ".join(conversions)}, {ROW_NUMBER})
        ) AS r {joins}
    """


def fetch_view_rows(snapshot: Snapshot, view: View, fields: Sequence[str], request: ViewRequest) -> pa.Table:
    """Return `fields` with one row for each row of `request`, which is null where the view has none."""
    row_count = len(request.times)
    batches = [slice(start, start + BATCH_SIZE) for start in range(0, max(row_count, 1), BATCH_SIZE)]
    queries = [build_view_query(snapshot.format_call, view, fields, request, batch) for batch in batches]
    rows = pa.concat_tables(snapshot.iter_tables(queries))
    row_indices = np.full(row_count, -1)  # (n_rows,), indices into `rows`
    row_indices[rows[ROW_NUMBER].to_numpy() - 1] = np.arange(len(rows))
    return rows.select(list(fields)).take(pa.array(row_indices, mask=row_indices < 0))


def read_view_rows(
    snapshot: Snapshot,
    view: View,
    fields: Sequence[str],
    key_columns: Sequence[Sequence[str]],
    times: np.ndarray,
    known_at: datetime | None = None,
) -> pa.Table:
    """Do `fetch_view_rows` with one `known_at` for all rows."""
    known_times = None
    if known_at:
        known_times = np.full(len(times), known_at.astimezone(UTC).replace(tzinfo=None), "datetime64[us]")
    return fetch_view_rows(snapshot, view, fields, ViewRequest(key_columns, times, known_times))
