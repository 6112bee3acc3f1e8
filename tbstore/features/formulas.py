"""Computes the nine features of history windows, with the SQL formulas as the only definition.

For intensity and recency, SQL gives the value of a single active day of each age, and NumPy combines a window's days.
The other seven depend only on a window's signature: the user's tenure in days, and the active days in the window (n),
in the latest period (n1) and in the period before it (n2). Few signatures are distinct, and SQL evaluates those.

`words` always has shape (n_words, n_entries), as in `Windows.words`.
"""

import math
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from tbstore.db.queries.features.activity import (
    check_feature_parameters,
    fetch_count_features,
    fetch_single_day_features,
)
from tbstore.db.snapshot import Snapshot
from tbstore.features.names import FEATURES
from tbstore.features.windows import DAYS_PER_WORD
from tbstore.utils.days import from_day_number

SIGNATURE_FEATURES = [feature for feature in FEATURES if feature not in ("intensity", "recency")]


# Users' pickled FeatureMatrix pipelines refer to this class by its module and name.
@dataclass(frozen=True)
class Parameters:
    """The settings that the feature formulas depend on."""

    decay: float
    period_days: int
    history_days: int


def _count_trailing_zeros(word: np.ndarray) -> np.ndarray:
    """Return the index of each element's lowest set bit, which is its newest active day."""
    lowest_bit = word & -word
    return np.bitwise_count(lowest_bit - 1)


def _build_byte_weight_table(day_weights: np.ndarray) -> np.ndarray:
    """Return the total weight of each value of each byte of a word: shape (7, 256) from (DAYS_PER_WORD,)."""
    is_bit_set = (np.arange(256) >> np.arange(8)[:, None]) & 1  # (8, 256)
    bit_weights = day_weights.reshape(-1, 8, 1) * is_bit_set  # (7, 8, 256)
    # Unlike `sum`, `cumsum` has a defined order. SQL adds the smallest weight first.
    return bit_weights[:, ::-1].cumsum(axis=1)[:, -1]


class FeatureFormulas:
    """The formulas for one set of parameters, as lookup tables."""

    def __init__(self, snapshot: Snapshot, parameters: Parameters, first_day: int | None) -> None:
        """Raise if `parameters` are invalid, or if the history of the day number `first_day` has been pruned."""
        self._snapshot = snapshot
        self._parameters = parameters
        first_date = None if first_day is None else from_day_number(first_day)
        check_feature_parameters(snapshot, first_date, **asdict(parameters))

        by_age = fetch_single_day_features(snapshot, **asdict(parameters))
        padding = -len(by_age) % DAYS_PER_WORD
        # Shapes: (n_words * DAYS_PER_WORD,), indexed by age - 1.
        in_period_1, in_period_2, weights, recency = (np.pad(column, (0, padding)) for column in by_age.columns)
        in_period = np.stack([in_period_1, in_period_2]).reshape(2, -1, DAYS_PER_WORD)
        self._period_masks = in_period @ (1 << np.arange(DAYS_PER_WORD))  # (2, n_words)
        self._day_weights = weights.reshape(-1, DAYS_PER_WORD)  # (n_words, DAYS_PER_WORD)
        self._byte_weights = _build_byte_weight_table(self._day_weights[0])
        self._recency_by_bit = recency.astype(np.uint16)

        # A signature is the mixed-radix number with the digits (tenure_days, n, n1, n2).
        history_radix = parameters.history_days + 1
        period_radix = parameters.period_days + 1
        self._radices = (history_radix, history_radix, period_radix, period_radix)

    def compute_intensity(self, words: np.ndarray) -> np.ndarray:
        """Return shape (n_entries,). The additions are in SQL's order, so the result is bit-identical to SQL's."""
        recent_sum, older_sum = np.zeros((2, words.shape[1]))
        for byte_index, weight_by_value in enumerate(self._byte_weights):
            recent_sum += weight_by_value[(words[0] >> (8 * byte_index)) & 255]

        # Older words are sparse, so visit their set bits one at a time.
        for word, day_weights in zip(words[1:], self._day_weights[1:], strict=False):
            entries = np.flatnonzero(word)
            remaining_bits = word[entries]
            while len(entries):
                older_sum[entries] += day_weights[_count_trailing_zeros(remaining_bits)]
                remaining_bits &= remaining_bits - 1  # Clears the lowest set bit.
                has_more = remaining_bits != 0
                entries = entries[has_more]
                remaining_bits = remaining_bits[has_more]
        return recent_sum + older_sum

    def compute_recency(self, words: np.ndarray) -> np.ndarray:
        """Return the age of each window's newest active day, shape (n_entries,)."""
        newest_bit = np.zeros(words.shape[1], np.intp)
        for word in words[::-1]:
            newest_bit = np.where(word, _count_trailing_zeros(word), newest_bit + DAYS_PER_WORD)
        return self._recency_by_bit[newest_bit]

    def compute_signatures(self, words: np.ndarray, tenure_days: np.ndarray) -> np.ndarray:
        """Return shape (n_entries,). `tenure_days` has the days since each entry's user was first active."""
        period_1_words, period_2_words = (words & masks[: len(words), None] for masks in self._period_masks)
        signatures = np.minimum(tenure_days, self._parameters.history_days)
        for counted_words, radix in zip((words, period_1_words, period_2_words), self._radices[1:], strict=True):
            active_days = np.bitwise_count(counted_words).sum(axis=0, dtype=np.int64)
            signatures = signatures * radix + active_days
        smallest_signed_dtype = np.min_scalar_type(-math.prod(self._radices))
        return signatures.astype(smallest_signed_dtype)

    def evaluate_signatures(self, signatures: np.ndarray) -> pa.Table:
        """Return a row for each of `signatures`, with a column for each of SIGNATURE_FEATURES."""
        counts = np.unravel_index(signatures, self._radices)
        parameters = self._parameters
        return fetch_count_features(
            self._snapshot,
            SIGNATURE_FEATURES,
            counts,
            period_days=parameters.period_days,
            history_days=parameters.history_days,
        )
