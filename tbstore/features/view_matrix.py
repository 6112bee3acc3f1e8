"""The columns of a `FeatureMatrix` that come from one declared view. Pickled pipelines refer to `FittedView`."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from tbstore.db.snapshot import Snapshot
from tbstore.errors import TbstoreError
from tbstore.features.encoding import encode_indicators, encode_numbers, format_column_name, is_numeric
from tbstore.features.offline.bulk import read_view_rows
from tbstore.features.offline.requests import convert_to_list
from tbstore.features.views.definition import View


def read_frame_rows(
    snapshot: Snapshot,
    view: View,
    columns: list[str],
    frame: pd.DataFrame,
    times: np.ndarray,
    known_at: datetime | None,
) -> pa.Table:
    """Return `columns` for each row of `frame`, which must have the view's keys. See `read_view_rows` for `times`."""
    missing_keys = [key for key in view.keys if key not in frame]
    if missing_keys:
        raise TbstoreError(
            f"The view {view.name} has the keys {', '.join(view.keys)}, so X needs the columns user_id, day and "
            f"{', '.join(missing_keys)}."
        )
    key_columns = view.normalize_keys([convert_to_list(frame[key]) for key in view.keys])
    return read_view_rows(snapshot, view, columns, key_columns, times, known_at)


@dataclass(frozen=True)
class FittedView:
    name: str
    fingerprints: dict[str, str]  # By column, in matrix order.
    values_by_column: dict[str, list[str]]  # For each text or list column, the values that have an indicator.

    @classmethod
    def from_table(cls, view: View, table: pa.Table, min_rows: int) -> Self:
        values_by_column = {}
        for column in view.fingerprints:
            if not is_numeric(view, column):
                indicators = encode_indicators(table[column])
                row_counts = np.bincount(indicators.value_indices)  # (n_values,)
                frequent_indices = np.flatnonzero(row_counts >= min_rows)
                values_by_column[column] = sorted(indicators.values[index] for index in frequent_indices)
        return cls(view.name, dict(view.fingerprints), values_by_column)

    def list_column_names(self) -> list[str]:
        return [
            format_column_name(self.name, column, value)
            for column in self.fingerprints
            for value in self.values_by_column.get(column, [None])
        ]

    def build_blocks(self, view: View, table: pa.Table, days: np.ndarray) -> list[sparse.csr_matrix]:
        """Return a matrix with len(table) rows for each of the view's columns. `days` is datetime64[D]."""
        return [
            _build_indicator_block(table[column], self.values_by_column[column])
            if column in self.values_by_column
            else _build_number_block(encode_numbers(view, column, table, days.astype(np.int64)))
            for column in self.fingerprints
        ]


def _build_number_block(values: np.ndarray) -> sparse.csr_matrix:
    """Store zeros too, because XGBoost reads an absent entry as missing."""
    row_count = len(values)
    return sparse.csr_matrix((values, np.zeros(row_count, np.int32), np.arange(row_count + 1)), (row_count, 1))


def _build_indicator_block(values: pa.ChunkedArray, fitted_values: list[str]) -> sparse.csr_matrix:
    indicators = encode_indicators(values)
    columns = pd.Index(fitted_values, object).get_indexer(pd.Index(indicators.values, object))[indicators.value_indices]
    is_fitted = columns >= 0
    coordinates = (indicators.rows[is_fitted], columns[is_fitted])
    return sparse.csr_matrix((np.ones(is_fitted.sum()), coordinates), (len(values), len(fitted_values)))
