"""The cookie's contents and its binary format.

A cookie is `[out.]VERSION.TOKEN`. The token encrypts these fields, all little-endian:

    header    The Unix time of the write, the day of the bins, and the numbers of keywords and of removed keywords
    totals    A uint16 for each kind and bin
    records   For each keyword: its id, its age in days, and 64 bits with 3 for each kind and bin and 1 for "pinned"
    removed   The id of each removed keyword
    flags     A bit for each keyword: whether it is in the profile
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tbstore.keywords.cookie.encryption import TAG_BYTES, KeyRing
from tbstore.keywords.inventory.vocabulary import ID_BYTES
from tbstore.keywords.statistics.history import (
    BIN_COUNT,
    KINDS,
    MAX_AGE_DAYS,
    MAX_KEYWORD_EVENTS,
    MAX_USER_EVENTS,
    advance_bins,
)
from tbstore.utils.arrays import rank_in_runs

FORMAT_VERSION = "2"
# Not encrypted, so that neither a lost key nor expiry can revert an opt-out.
OPT_OUT_PREFIX = "out."
LIFETIME_SECONDS = 365 * 86_400
# Some browsers count the name and the attributes against their limit of 4,096 bytes.
MAX_COOKIE_LENGTH = 4000
MAX_REMOVED_KEYWORDS = 400

_HEADER = struct.Struct("<IiHH")
_TOTALS_BYTES = 2 * len(KINDS) * BIN_COUNT
_MAX_CIPHERTEXT_BYTES = (MAX_COOKIE_LENGTH - len(FORMAT_VERSION) - 1) * 3 // 4
_MAX_KEYWORD_BYTES = _MAX_CIPHERTEXT_BYTES - TAG_BYTES - _HEADER.size - _TOTALS_BYTES
_BITS_OFFSET = ID_BYTES + 1
# NumPy has no 5-byte integer, so `unmasked_id` overlaps the fields after it.
_RECORD = np.dtype(
    {"names": ["unmasked_id", "age", "bits"], "formats": ["<i8", "u1", "<i8"], "offsets": [0, ID_BYTES, _BITS_OFFSET]}
)
_RECORD_BYTES = _RECORD.itemsize
_ID_MASK = (1 << 8 * ID_BYTES) - 1
_COUNT_SHIFTS = MAX_KEYWORD_EVENTS.bit_length() * np.arange(len(KINDS) * BIN_COUNT)  # (n_kinds * n_bins,)
_NEWEST_BIN_SHIFTS = _COUNT_SHIFTS[::BIN_COUNT].tolist()  # By kind.
_PINNED_SHIFT = 63  # The sign bit.


def compute_capacity(removed_count: int = 0) -> int:
    """Return how many keywords fit in a cookie beside `removed_count` removed keywords."""
    available_bits = 8 * (_MAX_KEYWORD_BYTES - ID_BYTES * removed_count)
    return available_bits // (8 * _RECORD_BYTES + 1)


MAX_COOKIE_KEYWORDS = compute_capacity()


def mark_retained_rows(user: np.ndarray, in_profile: np.ndarray, capacities: np.ndarray) -> np.ndarray:
    """Return the (n_rows,) mask of rows that survive LRU eviction: the profile, and the most recent others that fit.

    Args:
        user: (n_rows,) Sorted, with each user's most recent row first.
        in_profile: (n_rows,)
        capacities: (n_users,) The maximum number of keywords in each user's cookie.
    """
    cache_sizes = capacities - np.bincount(user[in_profile], minlength=len(capacities))
    cache_rows = (~in_profile).nonzero()[0]
    cache_user = user[cache_rows]
    is_retained = in_profile.copy()
    is_retained[cache_rows] = rank_in_runs(cache_user) < cache_sizes[cache_user]
    return is_retained


@dataclass(slots=True)
class CookieState:
    """One user's decoded cookie. A row is a keyword, and the most recently used comes first.

    The records stay packed, because an event changes one of them and only reads the rest.
    """

    day: int
    totals: np.ndarray = field(default_factory=lambda: np.zeros((len(KINDS), BIN_COUNT), "<u2"))
    removed_ids: set[int] = field(default_factory=set)
    records: bytes = b""
    in_profile: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # (n_rows,)
    opted_out: bool = False

    @property
    def ids(self) -> np.ndarray:
        """(n_rows,)"""
        return np.frombuffer(self.records, _RECORD)["unmasked_id"] & _ID_MASK

    @property
    def age(self) -> np.ndarray:
        """(n_rows,) Days since the keyword's last event."""
        return np.frombuffer(self.records, _RECORD)["age"]

    @property
    def is_pinned(self) -> np.ndarray:
        """(n_rows,)"""
        return np.frombuffer(self.records, _RECORD)["bits"] < 0

    @property
    def counts(self) -> np.ndarray:
        """(n_rows, n_kinds, n_bins)"""
        bits = np.frombuffer(self.records, _RECORD)["bits"]
        counts = (bits[:, None] >> _COUNT_SHIFTS).astype(np.uint8) & MAX_KEYWORD_EVENTS
        return counts.reshape(-1, len(KINDS), BIN_COUNT)

    def retain_rows(self, rows: np.ndarray) -> None:
        self.records = np.frombuffer(self.records, f"V{_RECORD_BYTES}").take(rows).tobytes()
        self.in_profile = self.in_profile[rows]

    def advance_to_day(self, day: int) -> None:
        """Move the counts to the bins of the later `day`, and drop each unpinned keyword that has no count left."""
        counts = advance_bins(self.counts, self.day, day, MAX_KEYWORD_EVENTS)
        count_bits = counts.reshape(-1, len(_COUNT_SHIFTS)) @ (1 << _COUNT_SHIFTS)
        pinned_bit = self.is_pinned.astype(np.int64) << _PINNED_SHIFT
        buffer = bytearray(self.records)
        records = np.frombuffer(buffer, _RECORD)
        records["bits"] = count_bits | pinned_bit
        records["age"] = np.minimum(records["age"] + np.int64(day - self.day), MAX_AGE_DAYS)
        self.totals = advance_bins(self.totals, self.day, day, MAX_USER_EVENTS)
        self.day = day
        self.records = bytes(buffer)
        self.retain_rows(records["bits"].nonzero()[0])

    def record_events(self, keyword_ids: list[int], kinds: Sequence[int] = (), *, pin: bool = False) -> None:
        """Move `keyword_ids` to the front, and count an event of each of `kinds` for each. This clears the profile."""
        new_records = []
        other_records = self.records
        for keyword_id in keyword_ids:
            id_bytes = keyword_id.to_bytes(ID_BYTES, "little")
            start = other_records.find(id_bytes)
            while start > 0 and start % _RECORD_BYTES:  # The same bytes can also occur inside a record.
                start = other_records.find(id_bytes, start + 1)
            bits = 0
            if start >= 0:
                end = start + _RECORD_BYTES
                bits = int.from_bytes(other_records[start + _BITS_OFFSET : end], "little")
                other_records = other_records[:start] + other_records[end:]
            for kind in kinds:
                shift = _NEWEST_BIN_SHIFTS[kind]
                if (bits >> shift) & MAX_KEYWORD_EVENTS < MAX_KEYWORD_EVENTS:
                    bits += 1 << shift
            if pin:
                bits |= 1 << _PINNED_SHIFT
            new_records.append(id_bytes + b"\0" + bits.to_bytes(8, "little"))  # The age is 0.
        for kind in kinds:
            self.totals[kind, 0] = min(self.totals.item(kind, 0) + len(keyword_ids), MAX_USER_EVENTS)
        self.records = b"".join([*new_records, other_records])
        self.in_profile = np.zeros(len(self.records) // _RECORD_BYTES, bool)


def encode_cookie(state: CookieState, keys: KeyRing, timestamp: int) -> str:
    """Return the cookie for `state`. It expires LIFETIME_SECONDS after `timestamp`, a Unix time."""
    fields = [
        _HEADER.pack(timestamp, state.day, len(state.in_profile), len(state.removed_ids)),
        state.totals.tobytes(),
        state.records,
        *(keyword_id.to_bytes(ID_BYTES, "little") for keyword_id in sorted(state.removed_ids)),
        np.packbits(state.in_profile).tobytes(),
    ]
    prefix = OPT_OUT_PREFIX if state.opted_out else ""
    return f"{prefix}{FORMAT_VERSION}.{keys.encrypt_payload(b''.join(fields), FORMAT_VERSION)}"


def decode_cookie(cookie: str | None, keys: KeyRing, timestamp: int, day: int) -> CookieState:
    """Decode `cookie`. One that is missing, invalid, or expired at `timestamp` gives an empty state as of `day`."""
    cookie = cookie or ""
    opted_out = cookie.startswith(OPT_OUT_PREFIX)
    version, _, token = cookie.removeprefix(OPT_OUT_PREFIX).partition(".")
    is_supported = version == FORMAT_VERSION and len(cookie) <= MAX_COOKIE_LENGTH
    payload = keys.decrypt_payload(token, FORMAT_VERSION) if is_supported else None
    if payload is None:
        return CookieState(day, opted_out=opted_out)
    written_at, cookie_day, keyword_count, removed_count = _HEADER.unpack_from(payload)
    if timestamp - written_at > LIFETIME_SECONDS:
        return CookieState(day, opted_out=opted_out)

    records_offset = _HEADER.size + _TOTALS_BYTES
    removed_offset = records_offset + _RECORD_BYTES * keyword_count
    flags_offset = removed_offset + ID_BYTES * removed_count
    totals = np.ndarray((len(KINDS), BIN_COUNT), "<u2", bytearray(payload[_HEADER.size : records_offset]))
    removed_ids = {
        int.from_bytes(payload[offset : offset + ID_BYTES], "little")
        for offset in range(removed_offset, flags_offset, ID_BYTES)
    }
    in_profile = np.unpackbits(np.frombuffer(payload[flags_offset:], np.uint8), count=keyword_count).view(bool)
    return CookieState(cookie_day, totals, removed_ids, payload[records_offset:removed_offset], in_profile, opted_out)
