"""Extracts the history windows of (user, as-of day) rows from activity bitmaps, which are fetched once per user.

An activity bitmap belongs to one user and one (event type, item) pair. Its bit i is set if the day `last_day - i` had
an event. A window is the part of a bitmap in the `history_days` before an as-of day, indexed by age: the day before
the as-of day has age 1. An entry is a (row, column) cell whose window has a set bit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
from scipy import sparse

from tbstore.db.queries.features.activity import build_bitmap_query, has_at_most_users
from tbstore.db.snapshot import Snapshot
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays, Users
from tbstore.utils.arrays import concatenate_ranges, mark_run_starts, split_into_batches
from tbstore.utils.days import from_day_number

# One 8-byte load contains 56 consecutive bits, whichever bit of the first byte they start at.
DAYS_PER_WORD = 56
USER_BATCH_SIZE = 2000  # Users per query.
ENTRY_BATCH_SIZE = 50_000  # A batch's arrays fit in the CPU cache.
# A key range is faster to read than a key list if the store has at most this many users per requested user.
MAX_USER_RATIO_FOR_RANGE_SCAN = 1.25

_HEADER_DTYPE = np.dtype([("pair_key", ">i4"), ("last_day", ">u2"), ("length", ">u2")])  # tb.packed_activity.header
_VARBIT_PREFIX_BITS = 32  # The binary format of varbit is a 4-byte length, then the bits, padded to whole bytes.
_BIT_REVERSAL_TABLE = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little").tobytes()
_LOW_BIT_MASKS = (1 << np.arange(DAYS_PER_WORD + 1)) - 1  # Element n has the lowest n bits set.


@dataclass(frozen=True)
class Windows:
    """The entries of a batch of rows, ordered by row and then by column."""

    row_indices: np.ndarray  # (n_rows,) Indices into all the requested rows.
    entry_counts: np.ndarray  # (n_rows,)
    columns: np.ndarray  # (n_entries,)
    words: np.ndarray  # (n_words, n_entries) Bit b of word w is set if age DAYS_PER_WORD * w + b + 1 was active.

    def add_category_columns(self, membership: sparse.csr_array) -> "Windows":
        """Return these entries, plus one for each category, whose window is the bitwise OR of its members' windows.

        `membership` has shape (n_pairs, n_columns), and is true where a pair belongs to a category's column.
        """
        categories = membership[self.columns]  # (n_entries, n_columns)
        entries = np.arange(len(self.columns))
        entry_rows = np.arange(len(self.row_indices)).repeat(self.entry_counts)

        # Each entry appears once under its pair's column and once under each of its categories. Shapes: (n_copies,)
        source_entries = np.concatenate([entries, entries.repeat(np.diff(categories.indptr))])
        rows = entry_rows[source_entries]
        columns = np.append(self.columns, categories.indices)
        cell_keys = (rows << 32) | columns
        order = cell_keys.argsort()

        cell_starts = np.flatnonzero(mark_run_starts(cell_keys[order]))  # (n_new_entries,)
        sorted_words = self.words.take(source_entries[order], axis=1)  # (n_words, n_copies)
        words = np.bitwise_or.reduceat(sorted_words, cell_starts, axis=1)
        first_copies = order[cell_starts]
        entry_counts = np.bincount(rows[first_copies], minlength=len(self.row_indices))
        return Windows(self.row_indices, entry_counts, columns[first_copies], words)


class _ActivityBitmaps:
    """The bitmaps of a batch of users, ordered by user key and then by pair index."""

    def __init__(self, table: pa.Table, pairs: Pairs) -> None:
        """Parse `table`, the result of `build_bitmap_query`."""
        header_bytes, header_offsets = _get_binary_buffers(table["headers"])
        headers = np.frombuffer(header_bytes, _HEADER_DTYPE)  # (n_bitmaps,)
        bitmap_counts = np.diff(header_offsets) // _HEADER_DTYPE.itemsize  # (n_users,)
        user_keys = table["user_key"].to_numpy()  # (n_users,)
        self._user_keys, user_ranks = np.unique(user_keys, return_inverse=True)
        self._user_offsets = np.append(0, bitmap_counts[user_keys.argsort()].cumsum())  # (n_users + 1,)

        # Shapes in this block: (n_bitmaps,)
        lengths = headers["length"].astype(np.int64)
        encoded_lengths = _VARBIT_PREFIX_BITS + ((lengths + 7) & -8)
        bit_offsets = encoded_lengths.cumsum() - encoded_lengths + _VARBIT_PREFIX_BITS
        pair_indices = pairs.get_indices(headers["pair_key"])
        order = ((user_ranks.repeat(bitmap_counts) << 32) | pair_indices).argsort()
        self._pair_indices = pair_indices[order]
        self._lengths = lengths[order]
        self._last_days = headers["last_day"].astype(np.int64)[order]
        self._bit_offsets = bit_offsets[order]

        # Postgres puts the first bit highest in its byte. Once each byte is reversed, a little-endian load has the
        # newest day in its lowest bit. The padding keeps the last load inside the buffer.
        day_bytes, _ = _get_binary_buffers(table["days"])
        buffer = day_bytes.translate(_BIT_REVERSAL_TABLE) + bytes(8)
        self._int64_at_byte = np.ndarray(len(buffer) - 7, "<i8", buffer, strides=(1,))  # An overlapping view.

    def _find_user_ranges(self, user_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each user's first bitmap, and the user's bitmap count. Both have shape (n_rows,)."""
        starts = self._user_offsets[self._user_keys.searchsorted(user_keys, "left")]
        ends = self._user_offsets[self._user_keys.searchsorted(user_keys, "right")]
        return starts, ends - starts

    def iter_windows(
        self, row_indices: np.ndarray, user_keys: np.ndarray, as_of_days: np.ndarray, history_days: int
    ) -> Iterator[Windows]:
        """Yield the rows' windows in batches of about ENTRY_BATCH_SIZE. The arrays have shape (n_rows,)."""
        starts, bitmap_counts = self._find_user_ranges(user_keys)
        for batch in split_into_batches(bitmap_counts, ENTRY_BATCH_SIZE):
            counts = bitmap_counts[batch]  # (n_batch_rows,)
            bitmaps = concatenate_ranges(starts[batch], counts)  # (n_windows,)
            words = self._extract_words(bitmaps, as_of_days[batch].repeat(counts), history_days)
            non_empty = np.flatnonzero(words.any(axis=0))  # (n_entries,)
            entry_counts = np.diff(non_empty.searchsorted(counts.cumsum()), prepend=0)
            columns = self._pair_indices[bitmaps[non_empty]]
            yield Windows(row_indices[batch], entry_counts, columns, words.take(non_empty, axis=1))

    def _extract_words(self, bitmaps: np.ndarray, as_of_days: np.ndarray, history_days: int) -> np.ndarray:
        """Return the windows, shape (n_words, n_windows). `bitmaps` and `as_of_days` have shape (n_windows,).

        Trailing words that lie beyond the end of every bitmap are omitted.
        """
        lengths = self._lengths[bitmaps]
        bit_offsets = self._bit_offsets[bitmaps]
        age_one_bits = self._last_days[bitmaps] - as_of_days + 1  # May be negative, or beyond the bitmap's length.
        max_age = min(history_days, (lengths - age_one_bits).max(initial=1))
        first_ages = range(0, max_age, DAYS_PER_WORD)
        words = np.empty((len(first_ages), len(bitmaps)), np.int64)
        for word, first_age in zip(words, first_ages, strict=True):
            # The word covers the bits [start, end) of each bitmap, of which [clipped_start, clipped_end) exist.
            start = age_one_bits + first_age
            end = start + min(DAYS_PER_WORD, max_age - first_age)
            clipped_start = np.minimum(np.maximum(start, 0), lengths)
            clipped_end = np.minimum(np.maximum(end, 0), lengths)
            buffer_bit = bit_offsets + clipped_start
            bits = self._int64_at_byte[buffer_bit >> 3] >> (buffer_bit & 7)
            bits &= _LOW_BIT_MASKS[clipped_end - clipped_start]
            # The days between the bitmap's last day and the as-of day are zeros in the low bits.
            np.left_shift(bits, clipped_start - start, out=word)
        return words

    def list_active_days(
        self, row_indices: np.ndarray, user_keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row index, pair index and day number of each set bit in the bitmaps of the rows' users.

        The arguments have shape (n_rows,), and the results (n_set_bits,).
        """
        starts, bitmap_counts = self._find_user_ranges(user_keys)
        bitmaps = concatenate_ranges(starts, bitmap_counts)  # (n_bitmaps,)
        word_counts = (self._lengths[bitmaps] + DAYS_PER_WORD - 1) // DAYS_PER_WORD

        # Shapes in this block: (n_words,)
        word_rows = row_indices.repeat(bitmap_counts).repeat(word_counts)
        word_bitmaps = bitmaps.repeat(word_counts)
        first_bits = concatenate_ranges(np.zeros_like(word_counts), word_counts) * DAYS_PER_WORD
        first_bytes = (self._bit_offsets[word_bitmaps] + first_bits) >> 3  # Each word starts at a byte boundary.
        words = self._int64_at_byte[first_bytes]
        words &= _LOW_BIT_MASKS[np.minimum(self._lengths[word_bitmaps] - first_bits, DAYS_PER_WORD)]
        newest_days = self._last_days[word_bitmaps] - first_bits

        set_bits = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little").view(bool))
        word_indices = set_bits >> 6
        days = newest_days[word_indices] - (set_bits & 63)
        return word_rows[word_indices], self._pair_indices[word_bitmaps][word_indices], days


def _get_binary_buffers(column: pa.ChunkedArray) -> tuple[bytes, np.ndarray]:
    """Return the concatenated values of a binary column, and their byte offsets, shape (n_values + 1,)."""
    _, offset_buffer, data_buffer = column.cast(pa.large_binary()).combine_chunks().buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(column) + 1)
    return data_buffer[: offsets[-1]].to_pybytes(), offsets


def read_windows(
    snapshot: Snapshot, users: Users, pairs: Pairs, rows: UserDays, history_days: int, known_at: datetime | None = None
) -> Iterator[Windows]:
    """Yield the windows of `rows`, with pair indices as columns. Batches are not in row order."""
    for bitmaps, row_indices, user_keys in _read_bitmaps(snapshot, users, pairs, rows, history_days, known_at):
        yield from bitmaps.iter_windows(row_indices, user_keys, rows.days[row_indices], history_days)


def read_active_days(
    snapshot: Snapshot, users: Users, pairs: Pairs, rows: UserDays, history_days: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the set bits of the windows of `rows`, as parallel arrays of row indices, pair indices and day numbers.

    This is more compact than `read_windows` when `history_days` is large, as most words are then zero.
    """
    for bitmaps, row_indices, user_keys in _read_bitmaps(snapshot, users, pairs, rows, history_days):
        bit_rows, pair_indices, days = bitmaps.list_active_days(row_indices, user_keys)
        ages = rows.days[bit_rows] - days
        in_window = np.flatnonzero((ages >= 1) & (ages <= history_days))
        yield bit_rows[in_window], pair_indices[in_window], days[in_window]


def _read_bitmaps(
    snapshot: Snapshot, users: Users, pairs: Pairs, rows: UserDays, history_days: int, known_at: datetime | None = None
) -> Iterator[tuple[_ActivityBitmaps, np.ndarray, np.ndarray]]:
    """Yield the bitmaps of USER_BATCH_SIZE users at a time, with the indices and user keys of those users' rows."""
    if not len(rows):
        return
    user_keys = users.keys[rows.users]  # (n_rows,)
    order = user_keys.argsort()
    user_starts = np.flatnonzero(mark_run_starts(user_keys[order]))  # (n_distinct_users,)
    batches = np.split(order, user_starts[USER_BATCH_SIZE::USER_BATCH_SIZE])
    scan_key_range = has_at_most_users(snapshot, MAX_USER_RATIO_FOR_RANGE_SCAN * len(user_starts))

    def build_query(row_indices: np.ndarray) -> str:
        days = rows.days[row_indices]
        first_day = from_day_number(days.min())
        last_day = from_day_number(days.max())
        return build_bitmap_query(
            snapshot, user_keys[row_indices], first_day, last_day, history_days, known_at, scan_key_range=scan_key_range
        )

    queries = [build_query(row_indices) for row_indices in batches]
    for table, row_indices in zip(snapshot.iter_tables(queries), batches, strict=True):
        if len(table):
            yield _ActivityBitmaps(table, pairs), row_indices, user_keys[row_indices]
