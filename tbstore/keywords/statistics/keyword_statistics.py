"""The data that all users share on one day: each keyword's statistics, the graph and the ads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tbstore.keywords.inventory.ads import AdIndex
from tbstore.keywords.inventory.graph import KeywordGraph, NeighborIndex

STATISTIC_COLUMNS = ("users", "search_chance", "click_chance", "repeat_chance", "trend")  # Of tb.keyword_stats.


def compute_log_statistics(keyword_count: int, keyword: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the logarithms of the statistics for the whole vocabulary, of shape (n_keywords, n_statistics).

    A keyword with no row gets the medians of the keywords with the fewest users, with half their users and searches.

    Args:
        keyword_count: The size of the vocabulary.
        keyword: (n_rows,) The vocabulary index of each row of tb.keyword_stats.
        values: (n_rows, n_statistics) Those rows' STATISTIC_COLUMNS.
    """
    log_statistics = np.zeros((keyword_count, len(STATISTIC_COLUMNS)), np.float32)
    if len(keyword):
        log_values = np.log(values)
        is_rarest = log_values[:, 0] == log_values[:, 0].min()
        log_statistics[:] = np.median(log_values[is_rarest], axis=0)
        log_statistics[:, :2] -= np.log(2)
        log_statistics[keyword] = log_values
    return log_statistics


@dataclass(frozen=True)
class KeywordStatistics:
    log_statistics: np.ndarray  # (n_keywords, n_statistics)
    graph: KeywordGraph
    ads: AdIndex | None = None  # None means one ad in each context, with an increment of 1 on every matching keyword.

    @cached_property
    def neighbors(self) -> NeighborIndex:
        columns = [STATISTIC_COLUMNS.index("search_chance"), STATISTIC_COLUMNS.index("click_chance")]
        click_rates = np.exp(self.log_statistics[:, columns].sum(axis=1, dtype=float))
        return NeighborIndex(self.graph, click_rates)
