"""Sorting, searching and grouping of integer arrays, tuned both for a cookie's few rows and for millions."""

from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from tbstore.utils.arrays import concatenate_ranges, mark_run_starts, rank_in_runs

# Below this row count, the overhead of each NumPy call outweighs its work.
MIN_PACKED_SORT_ROWS = 500


def compute_sort_order(*keys: np.ndarray) -> np.ndarray:
    """Return the stable argsort by `keys`, the most significant first. Each is (n_rows,), with a range of 32 bits.

    This is an LSD radix sort whose digits are 64-bit words. A word packs as many keys as fit above the row index,
    because np.sort is many times faster than np.lexsort.
    """
    row_count = len(keys[0])
    if row_count < MIN_PACKED_SORT_ROWS:
        return np.lexsort(keys[::-1])
    indices = np.arange(row_count)
    index_bits = row_count.bit_length()
    words = [np.zeros_like(indices)]
    used_bits = index_bits
    for key in reversed(keys):
        key = np.subtract(key, key.min(), dtype=np.int64)
        key_bits = int(key.max()).bit_length()
        if used_bits + key_bits > 63:
            words.append(np.zeros_like(indices))
            used_bits = index_bits
        words[-1] |= key << used_bits
        used_bits += key_bits

    index_mask = (1 << index_bits) - 1
    order = np.sort(words[0] | indices) & index_mask
    for word in words[1:]:
        order = order[np.sort(word[order] | indices) & index_mask]
    return order


def select_top_per_group(groups: np.ndarray, scores: np.ndarray, limit: int) -> np.ndarray:
    """Return the row indices of the `limit` highest `scores` in each group, highest first. Ties keep their order."""
    # The packed sort needs integer keys.
    score_key = -scores if len(scores) < MIN_PACKED_SORT_ROWS else compute_dense_ranks(-scores)
    order = compute_sort_order(groups, score_key)
    return order[rank_in_runs(groups[order]) < limit]


def find_in_sorted(sorted_values: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's index in `sorted_values`, and a mask of the queries that occur there. Both (n_queries,)."""
    if not len(sorted_values):
        return np.zeros(len(queries), np.intp), np.zeros(len(queries), bool)
    indices = sorted_values[:-1].searchsorted(queries)  # Omitting the last value keeps every index in bounds.
    return indices, sorted_values[indices] == queries


def sort_unique(values: np.ndarray) -> np.ndarray:
    """Return np.unique(values), whose hash table is many times slower on millions of integers."""
    values = np.sort(values)
    return values[mark_run_starts(values)]


def compute_dense_ranks(values: np.ndarray) -> np.ndarray:
    """Return the inverse of np.unique(values), at a third of its cost on a cookie's few rows."""
    order = values.argsort()
    ranks = np.empty(len(values), np.intp)
    ranks[order] = mark_run_starts(values[order]).cumsum() - 1
    return ranks


def pack_pairs(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Pack each pair of 32-bit values into one int64, which sorts as the pair does."""
    return high << 32 | low


def unpack_pairs(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return pairs >> 32, pairs & 0xFFFF_FFFF


class GroupIndex(NamedTuple):
    """Offsets into rows that are sorted by group, like the indptr of a CSR matrix."""

    offsets: np.ndarray  # (n_groups + 1,) Group g has the rows offsets[g]:offsets[g + 1].

    @classmethod
    def from_labels(cls, labels: np.ndarray, group_count: int) -> Self:
        """Build the index from each row's group number."""
        return cls(np.bincount(labels + 1, minlength=group_count + 1).cumsum())

    def gather_rows(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of all rows of `groups`, and for each row the index in `groups` that selected it."""
        starts = self.offsets[groups]
        sizes = self.offsets[1:][groups] - starts
        return concatenate_ranges(starts, sizes), np.arange(len(groups)).repeat(sizes)

    def split_values(self, values: np.ndarray) -> list[tuple[Any, ...]]:
        """Split `values`, of shape (n_rows,), into a tuple for each group."""
        flat_values = tuple(values.tolist())
        return [flat_values[start:end] for start, end in pairwise(self.offsets.tolist())]
