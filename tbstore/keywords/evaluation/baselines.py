"""Reference profiles: heuristics on the whole history, and an oracle that knows the held-out clicks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tbstore.keywords.arrays import pack_pairs
from tbstore.keywords.inventory.graph import KeywordGraph
from tbstore.keywords.selection.greedy import CandidateValues
from tbstore.keywords.statistics.events import Clicks, KeywordEvents, compute_recency_order
from tbstore.keywords.statistics.history import CLICK, SEARCH, Histories

CACHE_AS_PROFILE = "cache as profile"
HALF_LIFE_DAYS = (7, 28, 112)


class BaselineScores(NamedTuple):
    """One heuristic's scores. The arrays have the shape (n_pairs,), and are sorted by user, most recent first."""

    name: str
    user: np.ndarray
    keyword: np.ndarray
    score: np.ndarray


def iter_baseline_scores(events: KeywordEvents, day: int, history_days: int) -> Iterator[BaselineScores]:
    """Yield each heuristic's weighted counts of the searches and clicks before `day`."""
    past = events.select_days(0, day)
    last_rows = past.find_last_rows()
    order = compute_recency_order(past.user[last_rows], past.keyword[last_rows], past.timestamp[last_rows])
    user = past.user[last_rows[order]]
    keyword = past.keyword[last_rows[order]]
    age = day - past.day
    event_counts = past.counts[:, SEARCH] + past.counts[:, CLICK]
    weights_by_name = {
        CACHE_AS_PROFILE: 0,  # All scores tie, so recency decides.
        f"most frequent in {history_days} days": age <= history_days,
        "most frequent": 1,
        **{f"count with a half-life of {days} days": 0.5 ** (age / days) for days in HALF_LIFE_DAYS},
    }
    for name, weights in weights_by_name.items():
        yield BaselineScores(name, user, keyword, np.bincount(past.pair, event_counts * weights)[order])


def compute_oracle_values(histories: Histories, clicks: Clicks, graph: KeywordGraph) -> CandidateValues:
    """Value each row of `histories` by the held-out `clicks` that it matches."""
    slot, candidate = graph.find_matches(clicks.user, clicks.keyword, pack_pairs(histories.user, histories.keyword))
    return CandidateValues.from_entries(histories.user, candidate, slot, clicks.count[slot])
