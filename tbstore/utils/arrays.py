"""NumPy operations on runs of equal keys, ranges and batches."""

from collections.abc import Iterator

import numpy as np


def mark_run_starts(key: np.ndarray, *more_keys: np.ndarray) -> np.ndarray:
    """Return an (n,) mask that is true where any of the (n,) keys differs from the previous row."""
    starts = np.empty(len(key), bool)
    starts[:1] = True
    np.not_equal(key[1:], key[:-1], out=starts[1:])
    return starts | mark_run_starts(*more_keys) if more_keys else starts


def rank_in_runs(key: np.ndarray, *more_keys: np.ndarray) -> np.ndarray:
    """Return each row's index within its run of equal keys, as an (n,) array."""
    indices = np.arange(len(key))
    return indices - np.maximum.accumulate(indices * mark_run_starts(key, *more_keys))


def split_into_batches(sizes: np.ndarray, limit: float) -> Iterator[slice]:
    """Split (n,) `sizes` into consecutive slices whose sums are about `limit`."""
    batch_indices = (np.cumsum(sizes) - sizes) // limit  # (n,)
    boundaries = [*np.flatnonzero(np.diff(batch_indices, prepend=-1)), len(sizes)]
    return map(slice, boundaries[:-1], boundaries[1:])


def concatenate_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + size)` for (n,) `starts` and `sizes`. The result has shape (sizes.sum(),)."""
    output_offsets = sizes.cumsum() - sizes  # (n,)
    shifts = (starts - output_offsets).repeat(sizes)  # (sizes.sum(),)
    return np.arange(len(shifts)) + shifts
