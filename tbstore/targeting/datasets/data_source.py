"""One snapshot of the store, which parallel tasks read in bounded chunks of users on separate connections."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from datetime import date, datetime

import numpy as np

from tbstore.db.connection import Connection
from tbstore.db.database import Database
from tbstore.db.snapshot import ExportedSnapshot, Snapshot
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays, Users
from tbstore.utils.arrays import split_into_batches

MAX_COUNTS_PER_CHUNK = 500_000
MAX_USERS_PER_CHUNK = 12_500
MAX_COUNTS_PER_SAMPLE = 2_000_000
SIZE_ESTIMATE_USER_COUNT = 2000


@dataclass(frozen=True)
class Chunk:
    """Consecutive (user, day) rows. Their user indices refer to `users`, which has only the chunk's users."""

    exported_snapshot: ExportedSnapshot
    users: Users
    rows: UserDays
    is_key_range: bool  # Whether `users` has every user between its first key and its last.

    def build_user_condition(self, user_indices: np.ndarray) -> str:
        """Return a SQL condition that matches at least `user_indices`. A range is several times faster than a list."""
        if self.is_key_range:
            return f"user_key BETWEEN '{self.users.keys[0]}' AND '{self.users.keys[-1]}'"
        return self.users.build_predicate(user_indices)


@dataclass(frozen=True)
class DataSource:
    exported_snapshot: ExportedSnapshot
    users: Users
    pairs: Pairs
    user_sizes: np.ndarray  # (n_users,) the estimated number of daily counts
    known_at: datetime  # When the snapshot's counts last changed.
    is_sorted_by_key: bool = False

    def sample_users(self) -> np.ndarray:
        """Return the indices of the first users whose daily counts fit in memory. `users` is in pseudo-random order."""
        return np.arange(next(split_into_batches(self.user_sizes, MAX_COUNTS_PER_SAMPLE)).stop)

    def split_into_chunks(self, rows: UserDays) -> list[Chunk]:
        """Split `rows`, which must be sorted by user, without splitting a user."""
        user_indices, row_users = np.unique(rows.users, return_inverse=True)
        sizes = np.maximum(self.user_sizes[user_indices], MAX_COUNTS_PER_CHUNK / MAX_USERS_PER_CHUNK)
        is_key_range = self.is_sorted_by_key and len(user_indices) == len(self.users)
        chunks = []
        for user_slice in split_into_batches(sizes, MAX_COUNTS_PER_CHUNK):
            row_slice = slice(*np.searchsorted(row_users, [user_slice.start, user_slice.stop]))
            chunk_users = self._select_users(user_indices[user_slice])
            chunk_rows = UserDays(row_users[row_slice] - user_slice.start, rows.days[row_slice])
            chunks.append(Chunk(self.exported_snapshot, chunk_users, chunk_rows, is_key_range))
        return chunks

    def sort_by_key(self) -> "DataSource":
        """Return a copy whose chunks are contiguous in every index, and so faster to read and write.

        Do not sample from it: user keys are salted, so its order differs between stores with the same events.
        """
        order = self.users.keys.argsort()
        return replace(self, users=self._select_users(order), user_sizes=self.user_sizes[order], is_sorted_by_key=True)

    def _select_users(self, user_indices: np.ndarray) -> Users:
        return Users(*(getattr(self.users, field.name)[user_indices] for field in fields(Users)))


def _estimate_user_sizes(snapshot: Snapshot, users: Users) -> np.ndarray:
    """Return each user's active days times the mean number of daily counts per active day in a sample."""
    sample = np.arange(min(len(users), SIZE_ESTIMATE_USER_COUNT))
    query = f"SELECT coalesce(sum(bit_count(days)), 0)::float8 FROM tb.activity WHERE {users.build_predicate(sample)}"
    sample_size = snapshot.fetch_table(query)[0][0].as_py()
    return users.active_days * sample_size / max(1, users.active_days[sample].sum())


@contextmanager
def open_data_source(origin: Database | Connection, before: date) -> Iterator[DataSource]:
    """Open a snapshot with the users who have an event before the day `before`."""
    with origin.open_snapshot() as exporting_snapshot:
        exported_snapshot = exporting_snapshot.export_snapshot()
        with exported_snapshot.open_snapshot() as snapshot:
            users = Users.from_snapshot(snapshot, before)
            known_at = snapshot.fetch_table("SELECT last_change_at FROM tb.settings")[0][0].as_py()
            pairs = Pairs.from_snapshot(snapshot)
            user_sizes = _estimate_user_sizes(snapshot, users)
        yield DataSource(exported_snapshot, users, pairs, user_sizes, known_at)
