"""An offline request is a frame of keys and times. It is sent inside the query, so a read creates no table."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tbstore.db.compiler.terms import quote_identifier
from tbstore.db.snapshot import format_sql_literals
from tbstore.features.views.definition import ROW_NUMBER

BATCH_SIZE = 50_000


def convert_to_list(column: pd.Series) -> list[Any]:
    """Return the values of `column` as Python objects, with None for each missing value."""
    return column.astype(object).where(column.notna(), None).tolist()


def build_request_relation(request: pd.DataFrame, sql_types: Mapping[str, str]) -> str:
    """Return `request` as the FROM item `r`, with ROW_NUMBER added. A column that is not in `sql_types` is text."""
    arrays = []
    for name in request:
        literal = format_sql_literals("{values}", values=convert_to_list(request[name]))
        arrays.append(f"{literal}::{sql_types.get(name, 'text')}[]")
    column_names = ", ".join(map(quote_identifier, request))
    return f"unnest({', '.join(arrays)}) WITH ORDINALITY AS r ({column_names}, {ROW_NUMBER})"


def read_in_batches(
    request: pd.DataFrame, schema: pa.Schema, fetch_batch: Callable[[pd.DataFrame], pa.Table]
) -> pa.Table:
    """Return a table of `schema` with one row for each row of `request`, null where there are no values.

    `fetch_batch` gets up to BATCH_SIZE distinct rows. For each that has values, it returns them and its ROW_NUMBER.
    """
    distinct_rows = request.drop_duplicates()
    result_indices = np.full(len(distinct_rows), -1)  # (n_distinct_rows,), indices into the concatenated batches
    batches: list[pa.Table] = []
    result_count = 0
    for start in range(0, len(distinct_rows), BATCH_SIZE):
        batch = fetch_batch(distinct_rows[start : start + BATCH_SIZE])
        matched_rows = start + batch[ROW_NUMBER].cast(pa.int64()).to_numpy() - 1  # (len(batch),), into distinct_rows
        result_indices[matched_rows] = result_count + np.arange(len(batch))
        result_count += len(batch)
        batches.append(batch.select(schema.names).cast(schema))
    distinct_indices = request.groupby(list(request), sort=False, dropna=False).ngroup().to_numpy()  # (n_rows,)
    indices = result_indices[distinct_indices]  # (n_rows,), -1 for a row with no values
    return pa.concat_tables(batches or [schema.empty_table()]).take(pa.array(indices, mask=indices < 0))
