"""Converts pandas, Polars and Arrow frames and lists of records to Arrow types that the validator can check."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from tbstore.errors import LoadError
from tbstore.events.duckdb_utils import MAX_EXACT_INTEGER_BY_TYPE

ROW_GROUP_SIZE = 122_880  # DuckDB scans row groups in parallel, and small ones slowly.


class ArrowStream(Protocol):
    """An object with the Arrow PyCapsule stream interface, such as a Polars DataFrame or an Arrow table or reader."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class LazyFrame(Protocol):
    """A query that evaluates to a frame, such as a Polars LazyFrame."""

    def collect(self) -> ArrowStream: ...


Frame: TypeAlias = pd.DataFrame | ArrowStream | LazyFrame


def _format_value(value: Any) -> str | None:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    if isinstance(value, float | np.floating):
        max_exact_integer = MAX_EXACT_INTEGER_BY_TYPE["FLOAT" if isinstance(value, np.float32) else "DOUBLE"]
        if abs(float(value)) >= max_exact_integer:  # The validator rejects an id in this notation.
            return f"{value:.16E}"
    return str(value).encode(errors="backslashreplace").decode()  # A truncated emoji leaves a lone surrogate.


def _convert_values(values: Sequence[Any]) -> pa.Array:
    """Convert Python objects. Mixed types become strings, as do times, which Arrow would all give one zone."""
    types = set(map(type, values)) - {type(None)}
    is_time = any(hasattr(value_type, "tzinfo") for value_type in types)
    is_nested = bool(types) and types <= {list, dict, np.ndarray, float}  # With NaN for no value.
    if (len(types) == 1 and not is_time) or is_nested:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values, from_pandas=True)
    return pa.array(list(map(_format_value, values)), pa.string())


def _convert_pandas_frame(frame: pd.DataFrame) -> pa.Table:
    """Convert `frame`. A named index becomes columns."""
    if any(frame.index.names):
        frame = frame.reset_index()
    arrays = [
        _convert_values(column.tolist()) if column.dtype == object else pa.array(column, from_pandas=True)
        for _, column in frame.items()
    ]
    return pa.table(arrays, names=list(map(str, frame.columns)))


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Return the equivalent of `data_type` that DuckDB reads identically from Arrow and from Parquet."""
    if pa.types.is_dictionary(data_type):
        return _normalize_type(data_type.value_type)
    if pa.types.is_string_view(data_type) or pa.types.is_null(data_type) or pa.types.is_decimal256(data_type):
        return pa.large_string()
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return pa.large_list(_normalize_type(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, _normalize_type(field.type)) for field in data_type])
    return data_type


def _cast_column(column: pa.Array, data_type: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(column.type):  # Arrow cannot decode a dictionary of string views directly.
        return _cast_column(column.dictionary, data_type).take(column.indices)
    return column.cast(data_type)


@contextmanager
def _open_arrow_stream(frame: Any) -> Iterator[pa.RecordBatchReader]:
    """Yield a reader of the ArrowStream or LazyFrame `frame`, with normalized column types."""
    stream = frame if hasattr(frame, "__arrow_c_stream__") else frame.collect()
    try:
        reader = pa.RecordBatchReader.from_stream(stream)
        schema = pa.schema([(field.name, _normalize_type(field.type)) for field in reader.schema])
        batches = (
            pa.record_batch(list(map(_cast_column, batch.columns, schema.types)), schema=schema) for batch in reader
        )
        yield pa.RecordBatchReader.from_batches(schema, batches)
    except pa.ArrowException as error:
        raise LoadError(
            f"The {type(frame).__name__} cannot be read as a table: {error}. "
            "Pass a frame whose columns are strings, numbers or times."
        ) from error


def convert_frame(frame: Frame, check_size: Callable[[int, int], None]) -> pa.Table:
    """Convert `frame`. `check_size` gets the counts of rows and bytes so far, and can raise to stop the conversion."""
    if isinstance(frame, pd.DataFrame):
        check_size(len(frame), 0)
        return _convert_pandas_frame(frame)
    batches = []
    row_count = byte_count = 0
    with _open_arrow_stream(frame) as reader:
        for batch in reader:
            batches.append(batch)
            row_count += len(batch)
            byte_count += batch.nbytes
            check_size(row_count, byte_count)
        return pa.Table.from_batches(batches, reader.schema)


def write_parquet(frame: Frame, path: Path) -> list[str]:
    """Write `frame` to `path`, and return its column names. A reader is streamed, so it can be larger than memory."""
    import pyarrow.parquet as pq

    if isinstance(frame, pd.DataFrame):
        table = _convert_pandas_frame(frame)
        pq.write_table(table, path)
        return table.column_names
    with _open_arrow_stream(frame) as reader, pq.ParquetWriter(path, reader.schema) as writer:
        pending_batches = []
        pending_row_count = 0
        for batch in reader:
            pending_batches.append(batch)
            pending_row_count += len(batch)
            if pending_row_count >= ROW_GROUP_SIZE:
                writer.write_table(pa.Table.from_batches(pending_batches))
                pending_batches.clear()
                pending_row_count = 0
        writer.write_table(pa.Table.from_batches(pending_batches, reader.schema))
        return reader.schema.names


def convert_records(records: Sequence[Mapping[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({str(name): _convert_values([record.get(name) for record in records]) for name in names})
