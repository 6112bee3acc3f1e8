"""Users' active days in memory, and their point-in-time summaries at several half-lives."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import sparse

from tbstore.db.compiler.model_inputs import AMOUNT_WINDOW_DAYS, EMPTY_VALUES, LOOKBACK_DAYS, SUMMARY_FEATURES
from tbstore.db.compiler.windows import parse_duration
from tbstore.db.snapshot import Snapshot, format_sql_literals
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays, Users
from tbstore.features.windows import read_active_days
from tbstore.targeting.datasets.data_source import Chunk
from tbstore.utils.arrays import concatenate_ranges, mark_run_starts, split_into_batches
from tbstore.utils.days import EPOCH, from_day_number

ENTRY_BATCH_SIZE = 250_000
MAX_AMOUNT = 1e15  # It keeps float32 arithmetic on amounts finite.

# The columns of a summary are SUMMARY_FEATURES. The first four are exponentially decayed counts of active days.
SUMMARY_COLUMNS = {name: column for column, name in enumerate(SUMMARY_FEATURES)}
HALF_LIFE_10D = SUMMARY_COLUMNS["active_days_half_life_10d"]
HALF_LIFE_120D = SUMMARY_COLUMNS["active_days_half_life_120d"]
ACTIVE_DAYS = SUMMARY_COLUMNS["active_days"]
DAYS_SINCE_LAST = SUMMARY_COLUMNS["days_since_last"]
# The summary of a key with no activity.
EMPTY_SUMMARY = np.array(list(EMPTY_VALUES.values()), np.float32)

_AMOUNTS_QUERY = """
SELECT user_key, pair_key, day - {epoch} AS day, events, value FROM tb.loaded_counts
WHERE day >= {start} AND day < {end} AND
"""
_DAY_BITS = 16
_AMOUNT_ROWS = {"count": 0, "sum": 1}  # Of `Timelines.amounts`, by function.


@cache
def _compute_decay_weights(half_life: str) -> np.ndarray:
    """Return the weight of each age in days, of shape (LOOKBACK_DAYS + 1,)."""
    half_life_days = parse_duration(half_life, is_realtime=False).days
    return (0.5 ** (np.arange(LOOKBACK_DAYS + 1) / half_life_days)).astype(np.float32)


@dataclass(frozen=True)
class Summaries:
    """A summary for each (row, key) with any activity, sorted by row and then by key."""

    rows: np.ndarray  # (n_summaries,)
    keys: np.ndarray  # (n_summaries,)
    values: np.ndarray  # (n_summaries, n_summary_columns)


def _encode_entries(users: np.ndarray, keys: np.ndarray, days: np.ndarray, key_count: int) -> np.ndarray:
    """Pack each (user, key, day) into an int64 that sorts in that order."""
    return ((users.astype(np.int64) << key_count.bit_length()) | keys) << _DAY_BITS | days


@dataclass(frozen=True)
class Timelines:
    """An entry for each (user, key, active day), sorted in that order. A key is the index of a pair or a pair group."""

    users: np.ndarray  # (n_entries,)
    keys: np.ndarray  # (n_entries,)
    days: np.ndarray  # (n_entries,)
    key_count: int
    lookback_days: int  # Summaries ignore older days.
    amounts: np.ndarray | None = None  # (2, n_entries) event counts and values

    @classmethod
    def from_codes(cls, codes: np.ndarray, key_count: int, lookback_days: int) -> "Timelines":
        """Decode the distinct `codes`, which are sorted in place."""
        codes.sort()
        codes = codes[mark_run_starts(codes)]
        key_bits = key_count.bit_length()
        users = (codes >> (_DAY_BITS + key_bits)).astype(np.int32)
        keys = ((codes >> _DAY_BITS) & (2**key_bits - 1)).astype(np.int32)
        days = (codes & (2**_DAY_BITS - 1)).astype(np.int32)
        return cls(users, keys, days, key_count, lookback_days)

    def with_amounts(self, snapshot: Snapshot, chunk: Chunk, pairs: Pairs) -> "Timelines":
        """Return these timelines of `chunk` with the amounts that the summaries of its rows need."""
        start = chunk.rows.days.min() - AMOUNT_WINDOW_DAYS
        end = chunk.rows.days.max()
        recent_users = self.users[self.days >= start]
        user_condition = chunk.build_user_condition(recent_users[mark_run_starts(recent_users)])
        query = format_sql_literals(_AMOUNTS_QUERY, epoch=EPOCH, start=from_day_number(start), end=from_day_number(end))
        counts = snapshot.fetch_table(query + user_condition)
        user_keys, pair_keys, days, *amounts = (column.to_numpy() for column in counts.columns)
        codes = _encode_entries(chunk.users.get_indices(user_keys), pairs.get_indices(pair_keys), days, self.key_count)
        return self._sum_amounts(codes, amounts)

    def _sum_amounts(self, codes: np.ndarray, amounts: Iterable[np.ndarray]) -> "Timelines":
        """Return a copy with each of `amounts`, of shape (n_codes,), summed by entry. Unknown codes are ignored."""
        entry_codes = _encode_entries(self.users, self.keys, self.days, self.key_count)
        entry_count = len(entry_codes)
        entries = entry_codes.searchsorted(codes)
        is_unknown = np.append(entry_codes, -1).take(entries) != codes
        entries[is_unknown] = entry_count
        sums = np.array([np.bincount(entries, amount, entry_count + 1)[:-1] for amount in amounts])
        return replace(self, amounts=sums.clip(-MAX_AMOUNT, MAX_AMOUNT).astype(np.float32))

    def group_keys(self, membership: sparse.csr_array) -> "Timelines":
        """Return timelines by group, in which keys that are active on the same day count as one active day.

        `membership` has shape (n_keys, n_groups).
        """
        group_count = membership.shape[1]
        entry_groups = membership[self.keys]  # (n_entries, n_groups)
        entries = np.repeat(np.arange(len(self.keys)), np.diff(entry_groups.indptr))
        codes = _encode_entries(self.users.take(entries), entry_groups.indices, self.days.take(entries), group_count)
        if self.amounts is None:
            return self.from_codes(codes, group_count, self.lookback_days)
        nonzero = np.flatnonzero(self.amounts.any(axis=0).take(entries))
        grouped = self.from_codes(codes.copy(), group_count, self.lookback_days)
        return grouped._sum_amounts(codes[nonzero], self.amounts.take(entries[nonzero], axis=1))

    def iter_summaries(self, rows: UserDays) -> Iterator[Summaries]:
        """Yield the summaries of `rows` in batches of whole rows. A row's summary has only the days before its day."""
        starts = np.searchsorted(self.users, rows.users)
        entry_counts = np.searchsorted(self.users, rows.users, "right") - starts
        for batch in split_into_batches(entry_counts, ENTRY_BATCH_SIZE):
            # Join each row with the entries of its user.
            row_indices = np.repeat(np.arange(batch.start, batch.stop, dtype=np.int32), entry_counts[batch])
            entries = concatenate_ranges(starts[batch], entry_counts[batch])
            ages = rows.days[row_indices] - self.days[entries]
            in_window = np.flatnonzero((ages >= 1) & (ages <= self.lookback_days))
            if len(in_window):
                yield self._summarize_entries(row_indices[in_window], entries[in_window], ages[in_window])

    def _summarize_entries(self, row_indices: np.ndarray, entries: np.ndarray, ages: np.ndarray) -> Summaries:
        """Aggregate by (row, key). The arguments have equal shapes, and are sorted by row, key and day."""
        keys = self.keys[entries]
        is_group_start = mark_run_starts(row_indices, keys)
        groups = np.cumsum(is_group_start) - 1
        starts = np.flatnonzero(is_group_start)  # (n_summaries,)
        stops = np.append(starts[1:], len(entries))

        values = np.zeros((len(starts), len(EMPTY_SUMMARY)), np.float32, order="F")
        recent = np.flatnonzero(ages <= AMOUNT_WINDOW_DAYS) if self.amounts is not None else starts[:0]
        for column, feature in enumerate(SUMMARY_FEATURES.values()):
            match feature.function:
                case "active_days" if feature.half_life:
                    values[:, column] = np.bincount(groups, _compute_decay_weights(feature.half_life)[ages])
                case "active_days":
                    values[:, column] = stops - starts
                case "days_since_last":
                    values[:, column] = ages[stops - 1]
                case "days_since_first":
                    values[:, column] = ages[starts]
                case str(function) if self.amounts is not None:
                    amounts = self.amounts[_AMOUNT_ROWS[function]].take(entries.take(recent))
                    values[:, column] = np.bincount(groups.take(recent), amounts, len(starts))
        return Summaries(row_indices[starts], keys[starts], values)


def read_timelines(
    snapshot: Snapshot,
    users: Users,
    pairs: Pairs,
    user_indices: np.ndarray,
    first_day: int,
    last_day: int,
    lookback_days: int = LOOKBACK_DAYS,
) -> Timelines:
    """Return the timelines by pair of `user_indices`, for summaries as of any day from `first_day` to `last_day`."""
    rows = UserDays(user_indices, np.full(len(user_indices), last_day))
    history_days = int(last_day - first_day) + lookback_days
    codes = [np.empty(0, np.int64)]
    for row_indices, pair_indices, days in read_active_days(snapshot, users, pairs, rows, history_days):
        codes.append(_encode_entries(user_indices[row_indices], pair_indices, days, len(pairs)))
    return Timelines.from_codes(np.concatenate(codes), len(pairs), lookback_days)
