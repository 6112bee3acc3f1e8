"""Reads the features of (user, as-of day) rows in compressed sparse row (CSR) form.

A column is a subject: an (event type, item) pair or an (event type, category). All features share one sparsity pattern,
whose entries are ordered by row and then by column.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd
from scipy import sparse

from tbstore.db.snapshot import Snapshot
from tbstore.features.formulas import SIGNATURE_FEATURES, FeatureFormulas, Parameters
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays, Users
from tbstore.features.windows import read_windows
from tbstore.utils.arrays import concatenate_ranges

# (kind, event_type, name), where kind is "item" or "category", and name is the item or the category.
Subject = tuple[str, str, str]


@dataclass(frozen=True)
class FeatureTable:
    """A sparsity pattern, and each feature's value at each entry."""

    subjects: pd.DataFrame  # One row per matrix column: kind, event_type, name.
    row_offsets: np.ndarray  # (n_rows + 1,) CSR row offsets.
    columns: np.ndarray  # (n_entries,)
    values: dict[str, np.ndarray]  # By feature: (n_entries,)


@dataclass(frozen=True)
class FeatureEntries:
    """A compact FeatureTable, in which the values of SIGNATURE_FEATURES are stored once per distinct signature."""

    subjects: pd.DataFrame  # One row per matrix column: kind, event_type, name.
    row_offsets: np.ndarray  # (n_rows + 1,) CSR row offsets.
    columns: np.ndarray  # (n_entries,)
    signature_indices: np.ndarray  # (n_entries,) Indices into the arrays of `values_by_signature`.
    values_by_signature: dict[str, np.ndarray]  # By feature: (n_signatures,)
    values_by_entry: dict[str, np.ndarray]  # By feature: (n_entries,)

    def get_values(self, feature: str, dtype: type = float) -> np.ndarray:
        """Return the value of `feature` at each entry, shape (n_entries,)."""
        if feature in self.values_by_entry:
            return self.values_by_entry[feature].astype(dtype, copy=False)
        return self.values_by_signature[feature].astype(dtype)[self.signature_indices]


def _build_subjects(pairs: Pairs, include_categories: bool) -> tuple[pd.DataFrame, sparse.csr_array | None]:
    """Return the subjects, pairs first, and the category membership matrix of shape (n_pairs, n_subjects).

    The matrix is None if there are no category subjects.
    """
    items = pd.DataFrame({"kind": "item", "event_type": pairs.table["event_type"], "name": pairs.table["item"]})
    if not include_categories or pairs.memberships.empty:
        return items, None
    members = pairs.memberships.merge(pairs.table.reset_index(names="pair_index"), on="item")
    groups = members.groupby(["event_type", "category"])
    categories = groups.size().index.to_frame(index=False, name=["event_type", "name"])
    subjects = pd.concat([items, categories.assign(kind="category")], ignore_index=True)

    pair_indices = members["pair_index"].to_numpy()
    category_columns = len(pairs) + groups.ngroup().to_numpy()
    is_member = np.ones(len(members), bool)
    return subjects, sparse.csr_array((is_member, (pair_indices, category_columns)), (len(pairs), len(subjects)))


def _merge_batches(
    batches: list[tuple[np.ndarray, list[np.ndarray]]], row_offsets: np.ndarray, array_count: int
) -> list[np.ndarray]:
    """Return `array_count` arrays of shape (n_entries,), in row order.

    A batch is its row indices and `array_count` per-entry arrays. `batches` is emptied, to limit peak memory.
    """
    dtypes = [array.dtype for array in batches[0][1]] if batches else [np.dtype(np.int32)] * array_count
    merged_arrays = [np.empty(row_offsets[-1], dtype) for dtype in dtypes]
    entry_counts = np.diff(row_offsets)  # (n_rows,)
    while batches:
        row_indices, arrays = batches.pop()
        entry_indices = concatenate_ranges(row_offsets[row_indices], entry_counts[row_indices])
        for merged_array, array in zip(merged_arrays, arrays, strict=True):
            merged_array[entry_indices] = array
    return merged_arrays


def read_entries(
    snapshot: Snapshot,
    users: Users,
    pairs: Pairs,
    rows: UserDays,
    features: Sequence[str],
    parameters: Parameters,
    *,
    categories: bool = True,
    known_at: datetime | None = None,
) -> FeatureEntries:
    """Read `features` for `rows`. With `categories`, add category columns. With `known_at`, ignore later loads."""
    formulas = FeatureFormulas(snapshot, parameters, rows.days.min() if len(rows) else None)
    subjects, membership = _build_subjects(pairs, categories)
    tenure_days = rows.days - users.first_days[rows.users]  # (n_rows,)
    entry_formulas = {"intensity": formulas.compute_intensity, "recency": formulas.compute_recency}
    entry_features = [feature for feature in entry_formulas if feature in features]

    entry_counts = np.zeros(len(rows), np.int64)
    batches = []
    for windows in read_windows(snapshot, users, pairs, rows, parameters.history_days, known_at):
        if membership is not None:
            windows = windows.add_category_columns(membership)
        entry_counts[windows.row_indices] = windows.entry_counts
        entry_tenure_days = tenure_days[windows.row_indices].repeat(windows.entry_counts)
        signatures = formulas.compute_signatures(windows.words, entry_tenure_days)
        values = [entry_formulas[feature](windows.words) for feature in entry_features]
        batches.append((windows.row_indices, [windows.columns, signatures, *values]))

    row_offsets = np.append(0, entry_counts.cumsum())
    columns, signatures, *values = _merge_batches(batches, row_offsets, 2 + len(entry_features))
    signature_indices, distinct_signatures = pd.factorize(signatures, size_hint=10_000)
    table = formulas.evaluate_signatures(distinct_signatures)
    values_by_signature = {feature: table[feature].to_numpy() for feature in features if feature in SIGNATURE_FEATURES}
    values_by_entry = dict(zip(entry_features, values, strict=True))
    return FeatureEntries(subjects, row_offsets, columns, signature_indices, values_by_signature, values_by_entry)


def read_features(
    snapshot: Snapshot, users: Users, pairs: Pairs, rows: UserDays, features: Sequence[str], parameters: Parameters
) -> FeatureTable:
    """Read `features` for `rows` as float32, with item and category columns."""
    entries = read_entries(snapshot, users, pairs, rows, features, parameters)
    values = {feature: entries.get_values(feature, np.float32) for feature in features}
    return FeatureTable(entries.subjects, entries.row_offsets.astype(np.int32), entries.columns, values)
