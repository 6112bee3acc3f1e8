"""The store's users as NumPy arrays. A user index is a position in those arrays; a user key is the database's."""

from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tbstore.db.queries.features.activity import fetch_users, has_at_most_users
from tbstore.db.snapshot import Snapshot, format_array_literal

# Reading all users is faster than index lookups if the store has at most this many per requested id.
MAX_SCANNED_USERS_PER_ID = 3


@dataclass(frozen=True)
class Users:
    """Parallel arrays of shape (n_users,)."""

    keys: np.ndarray
    ids: np.ndarray
    first_days: np.ndarray  # Day numbers.
    active_days: np.ndarray  # Counts, which estimate the size of each user's history.

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, before: date) -> Self:
        """Read the users first active before `before`.

        They are ordered by a hash of their ids, so any slice is a random sample that does not depend on load order.
        """
        table = fetch_users(snapshot, before=before)
        id_hashes = pd.util.hash_array(table["user_id"].to_numpy(), categorize=False)
        order = np.argsort(id_hashes, kind="stable")
        return cls(*(column.to_numpy()[order] for column in table.columns))

    @classmethod
    def find_by_ids(
        cls, snapshot: Snapshot, ids: list[str], known_at: datetime | None = None
    ) -> tuple[Self, np.ndarray]:
        """Return the users with `ids`, and the user index of each id, shape (n_ids,), with -1 for an unknown id."""
        read_all = has_at_most_users(snapshot, MAX_SCANNED_USERS_PER_ID * len(ids))
        table = fetch_users(snapshot, user_ids=None if read_all else ids, known_at=known_at)
        table_rows = pc.index_in(pa.array(ids, pa.string()), table["user_id"]).fill_null(-1).to_numpy()  # (n_ids,)
        is_known = table_rows >= 0
        user_indices = np.full(len(ids), -1)
        user_indices[is_known], distinct_rows = pd.factorize(table_rows[is_known])
        users = cls(*(column.to_numpy() for column in table.take(distinct_rows).columns))
        return users, user_indices

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def _key_index(self) -> pd.Index:
        return pd.Index(self.keys)

    def get_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the user index of each user key in `keys`, or -1 for a key that is not among these users."""
        return self._key_index.get_indexer(keys)

    def build_predicate(self, user_indices: np.ndarray) -> str:
        """Return a SQL predicate on user_key that selects the users at `user_indices`."""
        return f"user_key IN (SELECT unnest({format_array_literal(self.keys[user_indices], 'bigint')}))"


@dataclass(frozen=True)
class UserDays:
    """(user, as-of day) rows, as parallel arrays of shape (n_rows,)."""

    users: np.ndarray  # User indices.
    days: np.ndarray  # Day numbers.

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, selection: np.ndarray | slice) -> "UserDays":
        return UserDays(self.users[selection], self.days[selection])
