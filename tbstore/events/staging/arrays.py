"""Conversions between Arrow and NumPy, and grouping by integer keys.

`pa.array` and `Array.to_numpy` are avoided because they import pandas, which takes longer than reading a daily file.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tbstore.utils.arrays import mark_run_starts

Columns = dict[str, Any]  # Arrays of shape (n_rows,) by name: NumPy arrays of numbers, and Arrow arrays of strings.


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert `column`, which must be numeric and have no nulls."""
    return np.from_dlpack(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)


def to_arrow(column: np.ndarray) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(column))
    return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, buffer])


def to_table(**columns: np.ndarray | pa.Array) -> pa.Table:
    return pa.table(
        {name: to_arrow(array) if isinstance(array, np.ndarray) else array for name, array in columns.items()}
    )


def from_table(table: pa.Table) -> Columns:
    arrays = {name: table[name].combine_chunks() for name in table.column_names}
    return {name: to_numpy(array) if pa.types.is_primitive(array.type) else array for name, array in arrays.items()}


def select_rows(columns: Columns, indices: np.ndarray) -> Columns:
    return {
        name: array.take(indices if isinstance(array, np.ndarray) else to_arrow(indices))
        for name, array in columns.items()
    }


def build_binary_array(lengths: np.ndarray, content: bytes | np.ndarray) -> pa.Array:
    """Split `content` into consecutive binary values of `lengths` bytes."""
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.Array.from_buffers(pa.large_binary(), len(lengths), [None, pa.py_buffer(offsets), pa.py_buffer(content)])


def build_string_array(strings: Sequence[str]) -> pa.Array:
    encoded = list(map(str.encode, strings))
    lengths = np.fromiter(map(len, encoded), np.int64)
    return build_binary_array(lengths, b"".join(encoded)).view(pa.large_string())


def encode_dictionary(column: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index (n_rows,) into the distinct values of `column`, and those values."""
    encoded = column.dictionary_encode()
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    return to_numpy(encoded.indices), encoded.dictionary


def _pack_keys(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Combine `keys` into one mixed-radix int64 per row, preserving their lexicographic order."""
    packed = np.zeros(len(keys[0]), np.int64)
    packed_range = 1
    for key in keys:
        min_key = int(key.min())
        key_range = int(key.max()) - min_key + 1
        if packed_range * key_range >= 2**62:  # Replace the values with their dense ranks to avoid overflow.
            packed = np.unique(packed, return_inverse=True)[1]
            packed_range = len(packed)
        packed *= key_range
        packed += key
        packed -= min_key
        packed_range *= key_range
    return packed


def compute_group_indices(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group rows by `keys`. Return each row's group index (n_rows,), and one row index for each group (n_groups,)."""
    group_indices, distinct_keys = encode_dictionary(to_arrow(_pack_keys(keys)))
    representative_rows = np.empty(len(distinct_keys), np.intp)
    representative_rows[group_indices] = np.arange(len(group_indices))
    return group_indices, representative_rows


def sort_groups(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the permutation (n_rows,) that sorts by `keys`, and the offset in it of each group (n_groups,)."""
    packed = _pack_keys(keys)
    order = packed.argsort()
    return order, np.flatnonzero(mark_run_starts(packed[order]))
