"""The store's (event type, item) pairs and the catalogue. A pair index is a row of `Pairs.table`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tbstore.db.queries.features.activity import has_at_most_users
from tbstore.db.snapshot import Snapshot
from tbstore.features.users import Users

# Filtering the pairs by user is faster only if the store has over this many users per requested user.
MIN_USER_RATIO_FOR_FILTER = 20


class _ItemIndex(NamedTuple):
    """The pairs of `items[i]` are `pair_indices[offsets[i] : offsets[i + 1]]`."""

    items: pd.Index  # (n_items,)
    pair_indices: np.ndarray  # (n_pairs,)
    offsets: np.ndarray  # (n_items + 1,)


def _sort_pairs(table: pa.Table) -> pa.Table:
    """Sort by event_type and item. Two single-key sorts are several times faster than Arrow's two-key sort."""
    item_order = pc.sort_indices(table["item"]).to_numpy()
    event_types = table["event_type"].combine_chunks().dictionary_encode()
    event_type_ranks = pc.rank(event_types.dictionary).to_numpy()[event_types.indices.to_numpy()]  # (n_pairs,)
    return table.take(item_order[event_type_ranks[item_order].argsort(kind="stable")])


@dataclass(frozen=True)
class Pairs:
    """Pairs are sorted by event type and item, so that no result depends on load order."""

    table: pd.DataFrame  # Columns: pair_key, event_type, item.
    catalogue: pd.DataFrame  # Indexed by item. Columns: name, category (the deepest).
    memberships: pd.DataFrame  # Columns: item, category. One row for each ancestor category too.

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, users: Users | None = None) -> Self:
        """Read all pairs, or only those of `users` if these are a small fraction of the store's users."""
        pair_filter = item_filter = ""
        if users is not None and not has_at_most_users(snapshot, MIN_USER_RATIO_FOR_FILTER * len(users)):
            user_predicate = users.build_predicate(np.arange(len(users)))
            pair_filter = f"WHERE pair_key IN (SELECT pair_key FROM tb.stored_activity WHERE {user_predicate})"
            item_filter = f"WHERE item IN (SELECT item FROM tb.pairs {pair_filter})"
        pairs = _sort_pairs(snapshot.fetch_table(f"SELECT pair_key, event_type, item FROM tb.pairs {pair_filter}"))
        catalogue = snapshot.fetch_table(f"SELECT item, name, category FROM tb.items {item_filter}")
        memberships = snapshot.fetch_table(f"SELECT item, category FROM tb.item_categories {item_filter}")
        return cls(
            # Arrow-backed strings avoid creating a Python object per value.
            pairs.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get),
            catalogue.to_pandas().set_index("item"),
            memberships.to_pandas(),
        )

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def _index_by_key(self) -> np.ndarray:
        keys = self.table["pair_key"].to_numpy()
        indices = np.full(keys.max(initial=0) + 1, -1, np.int32)  # (max_pair_key + 1,)
        indices[keys] = np.arange(len(keys))
        return indices

    def get_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the pair index of each pair key in `keys`."""
        return self._index_by_key[keys]

    @cached_property
    def _indices_by_category(self) -> dict[str, np.ndarray]:
        members = self.memberships.merge(self.table.reset_index(names="pair_index"), on="item")
        groups = members.groupby("category")["pair_index"]
        return {str(category): np.sort(indices.to_numpy()) for category, indices in groups}

    @cached_property
    def _item_index(self) -> _ItemIndex:
        item_codes, items = pd.factorize(self.table["item"])
        offsets = np.append(0, np.bincount(item_codes).cumsum())
        return _ItemIndex(items.astype(object), np.argsort(item_codes, kind="stable"), offsets)

    @cached_property
    def _event_types(self) -> np.ndarray:
        return self.table["event_type"].to_numpy()

    def select_indices(
        self, items: Sequence[str] = (), category: str | None = None, event_type: str | None = None
    ) -> np.ndarray:
        """Return the sorted pair indices of `category`, or else of `items`, or else of all items.

        With `event_type`, only pairs of that event type are returned.
        """
        if category is not None:
            indices = self._indices_by_category.get(category, np.empty(0, int))
        elif items:
            all_items, pair_indices, offsets = self._item_index
            item_codes = all_items.get_indexer(list(items))
            groups = [pair_indices[offsets[code] : offsets[code + 1]] for code in item_codes if code >= 0]
            indices = np.sort(np.concatenate([np.empty(0, int), *groups]))
        else:
            indices = np.arange(len(self))
        return indices if event_type is None else indices[self._event_types[indices] == event_type]

    def get_item_label(self, item: str) -> str:
        """Return "name (item)" for display, or `item` if the catalogue has no name for it."""
        name = self.catalogue["name"].get(item)
        return f"{name} ({item})" if name and name != item else item
