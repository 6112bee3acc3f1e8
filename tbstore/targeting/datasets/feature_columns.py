"""The sparse columns of the paper's recipe, one for each feature and subject, stored for fast column selection."""

from collections.abc import Collection, Sequence

import numpy as np
from scipy import sparse

from tbstore.features.formulas import Parameters
from tbstore.features.matrix import FeatureTable, Subject, read_features
from tbstore.features.pairs import Pairs
from tbstore.targeting.datasets.data_source import Chunk

# A feature's name and a subject's index.
Column = tuple[str, int]


def read_chunk_features(pairs: Pairs, features: Sequence[str], parameters: Parameters, chunk: Chunk) -> FeatureTable:
    with chunk.exported_snapshot.open_snapshot() as snapshot:
        return read_features(snapshot, chunk.users, pairs, chunk.rows, features, parameters)


class FeatureColumns:
    """A CSC matrix of shape (n_rows, n_subjects) for each feature. All matrices share one sparsity pattern.

    Attributes:
        subjects: The subjects that occur in some row.
        subject_indices: The index of each of `subjects`.
        entry_rows: The row of each stored entry, of shape (n_entries,).
        values: An array of shape (n_entries,) for each (feature, whether it is L2-normalized).
    """

    def __init__(self, tables: Sequence[FeatureTable], normalizations: Collection[bool]) -> None:
        """Concatenate the rows of `tables`, whose values are removed to limit peak memory.

        `normalizations` contains True to store L2-normalized values, and False to store raw ones.
        """
        row_sizes = np.concatenate([np.diff(table.row_offsets) for table in tables])
        row_starts = np.append(0, row_sizes.cumsum())
        entry_subjects = np.concatenate([table.columns for table in tables])
        is_used = np.bincount(entry_subjects, minlength=len(tables[0].subjects)) > 0
        subjects = tables[0].subjects[is_used]
        entry_subjects = (np.cumsum(is_used, dtype=np.int32) - 1).take(entry_subjects)
        self.subjects: list[Subject] = list(zip(*(subjects[field].tolist() for field in subjects), strict=True))
        self.subject_indices = {subject: index for index, subject in enumerate(self.subjects)}
        self.shape = (len(row_sizes), len(subjects))

        # Converting a matrix of entry indices gives the permutation from CSR order to CSC order.
        entry_indices = np.arange(len(entry_subjects), dtype=np.int32)
        permutation = sparse.csr_array((entry_indices, entry_subjects, row_starts.astype(np.int32)), self.shape).tocsc()
        self.entry_rows = permutation.indices
        self._column_starts = permutation.indptr

        # A segment is a row's entries of one kind, item or category, and one event type.
        subject_groups = subjects.groupby(["kind", "event_type"], sort=False).ngroup().to_numpy(np.int32)
        is_segment_start = np.diff(subject_groups.take(entry_subjects), prepend=-1) != 0
        is_segment_start[row_starts[:-1][row_sizes > 0]] = True
        segment_starts = np.flatnonzero(is_segment_start)

        self.values: dict[tuple[str, bool], np.ndarray] = {}
        for feature in list(tables[0].values):
            raw_values = np.concatenate([table.values.pop(feature) for table in tables])
            for is_normalized in normalizations:
                values = _normalize_segments(raw_values, segment_starts) if is_normalized else raw_values
                self.values[feature, is_normalized] = values.take(permutation.data)

    def build_matrix(self, values: np.ndarray) -> sparse.csc_array:
        """Return a matrix of shape (n_rows, n_subjects) from `values`, of shape (n_entries,)."""
        return sparse.csc_array((values, self.entry_rows, self._column_starts), self.shape)

    def select_columns(self, columns: Sequence[Column], is_normalized: bool) -> sparse.csc_array:
        """Return a matrix of shape (n_rows, len(columns))."""
        values = [np.empty(0, np.float32)]
        rows = [self.entry_rows[:0]]  # The empty first element also makes `indptr` start at 0.
        for feature, subject_index in columns:
            entries = slice(self._column_starts[subject_index], self._column_starts[subject_index + 1])
            values.append(self.values[feature, is_normalized][entries])
            rows.append(self.entry_rows[entries])
        indptr = np.cumsum(list(map(len, rows)), dtype=np.int32)
        return sparse.csc_array((np.concatenate(values), np.concatenate(rows), indptr), (self.shape[0], len(columns)))


def _normalize_segments(values: np.ndarray, segment_starts: np.ndarray) -> np.ndarray:
    """Scale each nonzero segment of `values` to an L2 norm of 1."""
    norms = np.sqrt(np.add.reduceat(np.square(values, dtype=float), segment_starts))
    segment_sizes = np.diff(segment_starts, append=len(values))
    return (values / np.where(norms > 0, norms, 1).repeat(segment_sizes)).astype(np.float32)
