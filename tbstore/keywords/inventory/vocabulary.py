"""The sorted list of known keywords.

A keyword's index is its position in one vocabulary. Its id is a hash of its text, and so is the same in all.
"""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbstore.db.connection import Connection
from tbstore.errors import TbstoreError
from tbstore.keywords.arrays import find_in_sorted

ID_BYTES = 5


def hash_keyword(keyword: str) -> int:
    """Return the id that represents `keyword` in a cookie."""
    digest = blake2b(keyword.encode(errors="replace"), digest_size=ID_BYTES).digest()
    return int.from_bytes(digest, "little")


def read_known_keywords(connection: Connection) -> list[str]:
    """Return tb.keywords in sorted order, or raise an error if it is empty."""
    keywords = sorted(keyword for (keyword,) in connection.execute("SELECT keyword FROM tb.keywords"))
    if not keywords:
        raise TbstoreError("No keywords are known yet. Run `tbstore keywords load-vocabulary` or `keywords events`.")
    return keywords


class Vocabulary:
    def __init__(self, keywords: Iterable[str] | pa.ChunkedArray) -> None:
        column = keywords if isinstance(keywords, pa.ChunkedArray) else pa.array(keywords, pa.string())
        self.arrow_names = column.unique().sort()
        self.names: list[str] = self.arrow_names.to_numpy(zero_copy_only=False).tolist()

    def __len__(self) -> int:
        return len(self.names)

    def encode_column(self, keywords: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return the index of each of `keywords`, or -1 for an unknown one."""
        return pc.index_in(keywords, self.arrow_names).fill_null(-1).to_numpy().astype(np.int64)

    def find_indices(self, keywords: Iterable[str]) -> list[int]:
        """Return the indices of the known `keywords`. For a few, this is much faster than `encode_column`."""
        indices = []
        for keyword in keywords:
            index = bisect_left(self.names, keyword)
            if index < len(self.names) and self.names[index] == keyword:
                indices.append(index)
        return indices

    @cached_property
    def ids(self) -> np.ndarray:
        """Each keyword's id, of shape (n_keywords,)."""
        return np.fromiter(map(hash_keyword, self.names), np.int64, len(self.names))

    @cached_property
    def _id_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted ids and their keywords' indices. A sentinel keeps index 0 valid in an empty vocabulary."""
        order = np.argsort(self.ids, kind="stable")
        return self.ids[order], np.append(order, -1)

    def resolve_ids(self, ids: np.ndarray) -> np.ndarray:
        """Return the keyword index of each of `ids`, or -1 for an unknown one."""
        sorted_ids, keyword_indices = self._id_index
        positions, is_known = find_in_sorted(sorted_ids, ids)
        return np.where(is_known, keyword_indices[positions], -1)
