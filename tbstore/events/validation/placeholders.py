"""Detects placeholders: null markers, and ids such as 0 and -1, which mean "no user" in only some logs."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from tbstore.utils.ids import NO_ITEM, normalize_item

# How database clients and data frames write a null. Letter case matters, because people search for "null" and "nan".
EXPORTED_NULLS = ("NULL", "\\N", "(null)", "<null>", "[NULL]", "<NA>", "NaN")
NO_PLACEHOLDERS = "none"  # In --placeholder-ids, it confirms that all other ids are users.
_INTEGER_LIMITS = [limit for bits in (32, 64) for limit in (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 2**bits - 1)]
_GUEST_ADDRESS_PATTERN = (
    r"(guest|anon|anonymous|unknown|nobody|none|null|na|test|dummy|customer|walk.?in|no.?(reply|e?mail))"
    r"([-_.]?(user|customer|checkout))?@.+"
)
SENTINEL_PATTERN = "|".join([r"(?i)-?0+|-1|-9+|9{4,}|(0x)?f{8,}", *map(str, _INTEGER_LIMITS), _GUEST_ADDRESS_PATTERN])
MIN_ROW_COUNT_RATIO = 3
MIN_DOMINANT_USER_RATIO = 20  # Likewise for any other id, which only gets a note.
MAJORITY_SAMPLE_SIZE = 200
# With no other user to compare with, fewer rows than this can be one user's session.
MIN_SOLE_SENTINEL_ROW_COUNT = 100


class SentinelCounts(NamedTuple):
    row_counts: dict[str, int]  # By sentinel id.
    max_other_count: int  # The most rows that any other user has.


def normalize_event_item(raw: str) -> str:
    """Treat EXPORTED_NULLS as no item. A store can hold one from an earlier version, so lookups accept them."""
    item = normalize_item(raw)
    return NO_ITEM if item in EXPORTED_NULLS else item


def is_sentinel(user_id: str) -> bool:
    return re.fullmatch(SENTINEL_PATTERN, user_id) is not None


def may_have_majority(user_numbers: np.ndarray) -> bool:
    """Return whether one user has a third of a sample of `user_numbers`, shape (n_rows,). It saves counting all."""
    sample = user_numbers[:: len(user_numbers) // MAJORITY_SAMPLE_SIZE + 1]
    return bool(3 * np.unique(sample, return_counts=True)[1].max() >= len(sample))


def find_dominant_user(row_counts: np.ndarray) -> int | None:
    """Return the index in `row_counts`, shape (n_users,), of a user with most rows and far more than the next one."""
    index = int(row_counts.argmax())
    max_other_count = np.delete(row_counts, index).max(initial=0)
    min_count = max(MIN_SOLE_SENTINEL_ROW_COUNT, MIN_DOMINANT_USER_RATIO * max_other_count, row_counts.sum() / 2)
    return index if max_other_count and row_counts[index] >= min_count else None


def count_sentinel_rows(row_counts: np.ndarray, sentinels: dict[int, str]) -> SentinelCounts:
    """`row_counts` has shape (n_users,), and `sentinels` maps indices into it to their ids."""
    counts_by_id: Counter[str] = Counter()
    for index, user_id in sentinels.items():
        counts_by_id[user_id] += int(row_counts[index])
    return SentinelCounts(
        dict(sorted(counts_by_id.items())), int(np.delete(row_counts, list(sentinels)).max(initial=0))
    )


def find_dominant_sentinel(counts: SentinelCounts) -> str | None:
    """Return the description of a sentinel id that has far more rows than any other user, or None."""
    max_other_count = counts.max_other_count
    for user_id, row_count in counts.row_counts.items():
        if row_count >= (MIN_ROW_COUNT_RATIO * max_other_count or MIN_SOLE_SENTINEL_ROW_COUNT):
            return f"The user id {user_id!r} has {row_count:,} rows, and no other user has over {max_other_count:,}."
    return None
