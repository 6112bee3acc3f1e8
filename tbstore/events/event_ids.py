"""The prefilter that avoids a look-up in the counts for most new event ids."""

import numpy as np

from tbstore.db.connection import Connection
from tbstore.db.queries.events.counts import fetch_event_id_filters

MAX_BITMAP_INDEX_BITS = 26
USER_BATCH_SIZE = 10_000


def find_possible_duplicates(connection: Connection, user_keys: np.ndarray, event_ids: np.ndarray) -> np.ndarray:
    """Return the indices of the events whose id matches a stored id of these users in its low 32 bits.

    `user_keys` and `event_ids` have shape (n_events,). There are false positives, but no false negatives.
    """
    hashes = event_ids.astype(np.uint32)
    distinct_users = np.unique(user_keys)
    # A Bloom filter with one hash function discards most stored hashes before the exact comparison.
    index_bits = min(MAX_BITMAP_INDEX_BITS, len(hashes).bit_length() + 6)
    shift = 32 - index_bits
    is_in_input = np.zeros(2**index_bits, bool)
    is_in_input[hashes >> shift] = True
    common_hashes = [hashes[:0]]
    for start in range(0, len(distinct_users), USER_BATCH_SIZE):
        stored_hashes = fetch_event_id_filters(connection, distinct_users[start : start + USER_BATCH_SIZE])
        common_hashes.append(stored_hashes[is_in_input[stored_hashes >> shift]])
    return np.flatnonzero(np.isin(hashes, np.concatenate(common_hashes)))
