"""Vectorized 64-bit hashes. Event ids are stored as these hashes, so the functions must never change.

DuckDB's `hash` can change between versions, and its MD5 takes longer than the rest of a load.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbstore.events.staging.arrays import build_string_array, to_arrow, to_numpy
from tbstore.utils.ids import NIL_UUID, NULL_MARKERS

NO_EVENT_ID = 0
_NULL_EVENT_IDS = NULL_MARKERS | {"na", NIL_UUID}
_NORMALIZED_ID = re.compile(r"[!-~]*(?<!\.0)")  # Printable ASCII, which needs no normalization.
_HASH_SEED = 0x9E3779B97F4A7C15
_SPLITMIX_FACTORS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_WORD_MASKS = np.array([(1 << 8 * byte_count) - 1 for byte_count in range(9)], np.uint64)


def _apply_splitmix64(words: np.ndarray) -> np.ndarray:
    """Apply the finalizer of the SplitMix64 generator, a bijection, to the uint64 `words` in place."""
    words ^= words >> 30
    words *= _SPLITMIX_FACTORS[0]
    words ^= words >> 27
    words *= _SPLITMIX_FACTORS[1]
    words ^= words >> 31
    return words


def hash_columns(*columns: np.ndarray) -> np.ndarray:
    """Return an int64 hash of each row of the integer `columns`, all of shape (n_rows,)."""
    hashes = np.full(len(columns[0]), _HASH_SEED, np.uint64)
    for column in columns:
        hashes ^= column.astype(np.int64, copy=False).view(np.uint64)
        _apply_splitmix64(hashes)
    return hashes.view(np.int64)


def hash_strings(strings: pa.Array) -> np.ndarray:
    """Return an int64 hash of each string's length and UTF-8 bytes, eight bytes at a time."""
    strings = strings.cast(pa.large_string())
    _, offset_buffer, content = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[strings.offset :][: len(strings) + 1]
    padded = b"".join([content or b"", bytes(8)])
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))  # The word that starts at each byte.
    starts = offsets[:-1]
    lengths = np.diff(offsets)
    hashes = hash_columns(lengths).view(np.uint64)
    min_length, max_length = (lengths.min(), lengths.max()) if len(lengths) else (0, 0)
    for position in range(0, max_length, 8):
        rows = slice(None) if position < min_length else np.flatnonzero(lengths > position)
        if min_length == max_length:  # As for UUIDs. A strided view is faster than a gather.
            strided_words = words[starts[0] + position :: max_length][: len(lengths)]
            word = strided_words & _WORD_MASKS[min(max_length - position, 8)]
        else:
            word = words[starts[rows] + position] & _WORD_MASKS[np.minimum(lengths[rows] - position, 8)]
        word ^= hashes[rows]
        hashes[rows] = _apply_splitmix64(word)
    return hashes.view(np.int64)


def hash_event_ids(raw_ids: pa.Array) -> np.ndarray:
    """Normalize the ids as `normalize_id` does, and hash them. A null marker gives NO_EVENT_ID. No id may be null."""
    ids = pc.utf8_trim_whitespace(raw_ids)
    if pc.any(pc.ends_with(ids, ".0")).as_py():
        ids = pc.replace_substring_regex(ids, r"^(-?(?:0|[1-9][0-9]*))\.0$", r"\1")
    hashes = hash_strings(ids)
    # Comparing only the rows that can match is faster than converting every id to lower case.
    is_short = to_numpy(pc.binary_length(ids)) <= max(map(len, NULL_MARKERS))
    candidates = np.flatnonzero(is_short | (hashes == hash_strings(build_string_array([NIL_UUID]))[0]))
    candidate_ids = pc.ascii_lower(ids.take(to_arrow(candidates)))
    is_missing = pc.is_in(candidate_ids, build_string_array(list(_NULL_EVENT_IDS)).cast(ids.type))
    hashes[candidates[to_numpy(pc.indices_nonzero(is_missing))]] = NO_EVENT_ID
    return hashes


def hash_event_id(raw_id: str) -> int:
    """Return what `hash_event_ids` does for one id, without the overhead of arrays."""
    if not _NORMALIZED_ID.fullmatch(raw_id):
        return int(hash_event_ids(build_string_array([raw_id]))[0])
    if raw_id.lower() in _NULL_EVENT_IDS:
        return NO_EVENT_ID
    content = raw_id.encode()
    words = [int.from_bytes(content[start : start + 8], "little") for start in range(0, len(content), 8)]
    state = _HASH_SEED
    for word in [len(content), *words]:
        state ^= word
        state = (state ^ state >> 30) * _SPLITMIX_FACTORS[0] % 2**64
        state = (state ^ state >> 27) * _SPLITMIX_FACTORS[1] % 2**64
        state ^= state >> 31
    return state - (state >> 63 << 64)
