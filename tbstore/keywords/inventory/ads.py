"""The ads in memory: the revenue that a keyword's bid increments add, and the increments that apply to a search."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from tbstore.keywords.arrays import GroupIndex, compute_dense_ranks, pack_pairs, unpack_pairs
from tbstore.keywords.inventory.graph import KeywordGraph


class AdIndex:
    """The bids, indexed by keyword."""

    def __init__(
        self, graph: KeywordGraph, ad_names: Sequence[str], ad: np.ndarray, keyword: np.ndarray, increment: np.ndarray
    ) -> None:
        """Index the bids. The arrays have the shape (n_bids,), and `ad` holds indices into `ad_names`."""
        order = keyword.argsort(kind="stable")
        self._ad_names = ad_names
        self._ad = ad[order]
        self._increment = increment[order]
        self._bids_by_keyword = GroupIndex.from_labels(keyword, graph.keyword_count)

        # The log does not record which ad was clicked, so a context's ads share its clicks evenly.
        edge_matrix = sparse.csr_array((np.ones(len(graph.context), bool), (graph.context, graph.keyword)))
        bid_matrix = sparse.csr_array((np.ones(len(ad), bool), (keyword, ad)), (graph.keyword_count, len(ad_names)))
        ad_counts = np.diff((edge_matrix @ bid_matrix).indptr)  # (n_keywords,) The ads that match each context.
        self._click_share = 1 / np.maximum(ad_counts, 1)

        # Selection gains all of a keyword's single-keyword ads together, so they form one group.
        # Each other ad is a group by itself.
        is_positive = increment > 0
        ad = ad[is_positive]
        keyword = keyword[is_positive]
        group = np.where(np.bincount(ad)[ad] > 1, ad, len(ad_names) + keyword)
        group_bids, group_bid_indices = np.unique(pack_pairs(keyword, group), return_inverse=True)
        group_keyword, self._group = unpack_pairs(group_bids)  # (n_group_bids,)
        self._group_increment = np.bincount(group_bid_indices, increment[is_positive])
        self._group_bids_by_keyword = GroupIndex.from_labels(group_keyword, graph.keyword_count)

    def split_slots_by_ad(
        self, slot: np.ndarray, context: np.ndarray, keyword: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Expand each (slot, context, keyword) entry into one for each ad group with a positive bid on the keyword.

        Returns:
            For each new entry: the index of its original entry, its new slot, and the factor on its value.
        """
        group_bids, entries = self._group_bids_by_keyword.gather_rows(keyword)
        ad_slot = compute_dense_ranks(pack_pairs(slot[entries], self._group[group_bids]))
        return entries, ad_slot, self._group_increment[group_bids] * self._click_share[context[entries]]

    def compute_increments(self, keywords: np.ndarray) -> dict[str, float]:
        """Return, for each ad that bids on `keywords`, its largest positive plus its most negative increment."""
        bids, _ = self._bids_by_keyword.gather_rows(keywords)
        extremes_by_ad: dict[int, tuple[float, float]] = {}
        for ad, increment in zip(self._ad[bids].tolist(), self._increment[bids].tolist(), strict=True):
            maximum, minimum = extremes_by_ad.get(ad, (0.0, 0.0))
            extremes_by_ad[ad] = max(maximum, increment), min(minimum, increment)
        return {self._ad_names[ad]: maximum + minimum for ad, (maximum, minimum) in extremes_by_ad.items()}
