"""The directed keyword graph in memory.

A context is a keyword that a user searches for. An edge from a context to a keyword means that ads on the keyword
match searches for the context. Both are vocabulary indices.
"""

from typing import NamedTuple

import numpy as np

from tbstore.keywords.arrays import (
    GroupIndex,
    compute_dense_ranks,
    compute_sort_order,
    find_in_sorted,
    pack_pairs,
    select_top_per_group,
    sort_unique,
    unpack_pairs,
)

# A broad keyword can have thousands of contexts. The most clicked few represent those that a user has not had.
MAX_LIKELY_CONTEXTS = 6


class KeywordGraph:
    """The edges, sorted by context, with a self-loop at every keyword."""

    def __init__(self, keyword_count: int, context: np.ndarray, keyword: np.ndarray) -> None:
        """Build the graph from the edges' end points, each of shape (n_edges,)."""
        all_keywords = np.arange(keyword_count)
        self_loops = pack_pairs(all_keywords, all_keywords)
        edges = sort_unique(np.concatenate([pack_pairs(context, keyword), self_loops]))
        self.keyword_count = keyword_count
        self.context, self.keyword = unpack_pairs(edges)
        self.has_only_self_loops = len(edges) == keyword_count
        self._edges_by_context = GroupIndex.from_labels(self.context, keyword_count)

    def get_matching_keywords(self, context: int) -> np.ndarray:
        offsets = self._edges_by_context.offsets
        return self.keyword[offsets[context] : offsets[context + 1]]

    def find_matches(
        self, user: np.ndarray, context: np.ndarray, user_keywords: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Join users' contexts to the same users' keywords along the edges.

        Args:
            user: (n_contexts,) The user of each context.
            context: (n_contexts,) The contexts.
            user_keywords: (n_pairs,) Packed (user, keyword) pairs.

        Returns:
            For each match, its index in `context` and its index in `user_keywords`.
        """
        edges, context_rows = self._edges_by_context.gather_rows(context)
        reachable_pairs = pack_pairs(user[context_rows], self.keyword[edges])
        order = user_keywords.argsort()
        positions, is_match = find_in_sorted(user_keywords[order], reachable_pairs)
        return context_rows[is_match], order[positions[is_match]]


class Neighborhood(NamedTuple):
    """The graph around a table of (user, keyword) rows."""

    # (n_seen,) The edges between two rows of one user, self-loops included.
    seen_context_row: np.ndarray
    seen_keyword_row: np.ndarray
    # (n_unseen,) The edges into a row from a likely context that is not among its user's keywords.
    unseen_keyword_row: np.ndarray
    unseen_context: np.ndarray  # A vocabulary index.
    unseen_click_share: np.ndarray  # The context's share of the keyword's clicks.
    unseen_pair_id: np.ndarray  # Identifies the (user, context) pair.


class NeighborIndex:
    """For each keyword: the keywords that match it as a context, and its most clicked other contexts."""

    def __init__(self, graph: KeywordGraph, click_rates: np.ndarray) -> None:
        """Index `graph`. `click_rates`, of shape (n_keywords,), is proportional to the clicks in each context."""
        non_loops = np.flatnonzero(graph.context != graph.keyword)
        edge_clicks = click_rates[graph.context[non_loops]]
        likely_edges = non_loops[select_top_per_group(graph.keyword[non_loops], edge_clicks, MAX_LIKELY_CONTEXTS)]
        keyword = graph.keyword[likely_edges]
        context = graph.context[likely_edges]
        total_clicks = click_rates + np.bincount(keyword, click_rates[context], graph.keyword_count)  # (n_keywords,)
        click_share = click_rates[context] / total_clicks[keyword]

        # Outgoing edges and likely contexts share one table, so that one sort finds which neighbors a user has.
        node = np.concatenate([graph.context, keyword])
        order = compute_sort_order(node)
        self._neighbor = np.concatenate([graph.keyword, context])[order]
        self._click_share = np.concatenate([np.zeros(len(graph.context)), click_share])[order]
        self._is_outgoing = order < len(graph.context)
        self._is_self_loop = self._neighbor == node[order]
        self._entries_by_node = GroupIndex.from_labels(node, graph.keyword_count)

    def find_neighborhood(self, user: np.ndarray, keyword: np.ndarray) -> Neighborhood:
        """Return the edges around distinct (user, keyword) rows. Both arguments have the shape (n_rows,)."""
        entries, rows = self._entries_by_node.gather_rows(keyword)  # (n_entries,)
        neighbor = self._neighbor[entries]
        is_outgoing = self._is_outgoing[entries]
        pair_id = compute_dense_ranks(pack_pairs(user[rows], neighbor))

        # Each row has exactly one self-loop, which gives the id of the row's (user, keyword) pair.
        row_by_pair_id = np.empty(len(entries), np.intp)
        row_by_pair_id.fill(-1)
        row_by_pair_id[pair_id.compress(self._is_self_loop[entries])] = np.arange(len(keyword))
        neighbor_row = row_by_pair_id[pair_id]
        user_has_neighbor = neighbor_row >= 0

        seen = (is_outgoing & user_has_neighbor).nonzero()[0]
        unseen = (~(is_outgoing | user_has_neighbor)).nonzero()[0]
        click_share = self._click_share[entries[unseen]]
        return Neighborhood(
            rows[seen], neighbor_row[seen], rows[unseen], neighbor[unseen], click_share, pair_id[unseen]
        )
