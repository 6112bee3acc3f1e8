"""Bulk writes and reads within the caller's transaction."""

import struct
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from psycopg.abc import Params

from tbstore.db.connection import Connection

_HEADER = b"PGCOPY\n\xff\r\n\0" + struct.pack(">ii", 0, 0)
_TRAILER = struct.pack(">h", -1)
_FLOAT8_OID = 701
_ELEMENT_OIDS = {"int32": 23, "float32": 700}
_SEND_FUNCTIONS = {"i4": "int4send", "i8": "int8send", "f8": "float8send", "M8[us]": "timestamptz_send"}


def encode_binary_rows(columns: list[np.ndarray]) -> np.ndarray:
    """Return (n_rows,) records for binary COPY: a field count, then each field's length and big-endian bytes.

    A column of shape (n_rows,) must have the width of its Postgres type. One of (n_rows, n) becomes float8 arrays.
    """
    columns = [_encode_float_arrays(column) if column.ndim == 2 else column for column in columns]
    layout: list[tuple[str, np.dtype]] = [("fields", np.dtype(">i2"))]
    for index, column in enumerate(columns):
        layout += [(f"length{index}", np.dtype(">i4")), (f"value{index}", column.dtype.newbyteorder(">"))]
    rows = np.empty(len(columns[0]), layout)
    rows["fields"] = len(columns)
    for index, column in enumerate(columns):
        rows[f"length{index}"] = column.itemsize
        rows[f"value{index}"] = column
    return rows


def _encode_float_arrays(matrix: np.ndarray) -> np.ndarray:
    """Return (n_rows,) records in the binary format of float8[], for a `matrix` of shape (n_rows, width)."""
    width = matrix.shape[1]
    arrays = np.empty(len(matrix), [("head", ">i4", 5), ("elements", [("length", ">i4"), ("value", ">f8")], width)])
    arrays["head"] = (1, 0, _FLOAT8_OID, width, 1)  # Dimensions, nulls, type, length, first subscript.
    arrays["elements"]["length"] = 8
    arrays["elements"]["value"] = matrix
    return arrays


def encode_binary_array(values: np.ndarray) -> bytes:
    """Return int32 or float32 `values`, of shape (n,), in the binary format of integer[] or real[]."""
    elements = np.empty(len(values), [("length", ">i4"), ("value", values.dtype.newbyteorder(">"))])
    elements["length"] = values.itemsize
    elements["value"] = values
    return struct.pack(">5i", 1, 0, _ELEMENT_OIDS[values.dtype.name], len(values), 1) + elements.tobytes()


def _copy_blocks(connection: Connection, table: str, blocks: Iterable[bytes | memoryview], freeze: bool) -> None:
    with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT binary, FREEZE {freeze})") as copy:
        for block in chain([_HEADER], blocks, [_TRAILER]):
            copy.write(block)


def copy_binary(connection: Connection, table: str, rows: memoryview | np.ndarray, *, freeze: bool = False) -> None:
    """Copy `rows` from `encode_binary_rows` into `table`, which may end with a list of columns."""
    block = rows.view(np.uint8).data if isinstance(rows, np.ndarray) else rows
    _copy_blocks(connection, table, [block], freeze)


def copy_binary_file(connection: Connection, table: str, path: Path) -> None:
    """Copy a file of rows that `encode_binary_rows` encoded."""
    with path.open("rb") as file:
        _copy_blocks(connection, table, iter(lambda: file.read(1 << 20), b""), freeze=False)


def fetch_columns(
    connection: Connection, query: str, dtypes: dict[str, str], params: Params | None = None
) -> dict[str, np.ndarray]:
    """Return the columns of `query` that `dtypes` names, none of which may be null, as arrays of those dtypes.

    Each column is sent as one byte string, which is several times faster than decoding rows. Timestamps count
    from Postgres's epoch.
    """
    columns = ", ".join(f"string_agg({_SEND_FUNCTIONS[dtype]}({name}), '')" for name, dtype in dtypes.items())
    [packed_columns] = connection.execute(f"SELECT {columns} FROM ({query}) AS q", params, binary=True).fetchall()
    return {
        name: np.frombuffer(packed or b"", ">" + dtype).astype(dtype)
        for (name, dtype), packed in zip(dtypes.items(), packed_columns, strict=True)
    }


def copy_arrow(connection: Connection, table: str, data: pa.Table | Iterable[pa.RecordBatch]) -> None:
    """Copy columns of any scalar type, text included. `table` may end with a list of columns."""
    with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)") as copy:
        for batch in data.to_batches(100_000) if isinstance(data, pa.Table) else data:
            rows = pa.BufferOutputStream()
            pyarrow.csv.write_csv(batch, rows, pyarrow.csv.WriteOptions(include_header=False))
            copy.write(memoryview(rows.getvalue()))
