"""Simulates search advertising: searches, ad impressions, clicks and conversions, and the keyword graph.

The output for a seed depends on the order and size of every random draw, so neither may change.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa

EVENT_TYPES = ("search", "impression", "click", "conversion")
DELAY_SECONDS_BY_EVENT_TYPE = np.array([0, 0, 20, 600])  # After the search.

MODIFIERS = ("cheap", "used", "small", "large", "wooden", "folding")
LOCATIONS = ("garden", "kitchen", "office", "camping", "travel", "garage", "bathroom", "nursery", "boat", "studio")
PRODUCTS = (
    *("lamp", "chair", "table", "shelf", "heater", "fan", "mirror", "rug", "clock", "basket", "bench", "cabinet"),
    *("radio", "stool", "ladder", "bin", "blanket", "curtain", "kettle", "speaker", "hook", "tray", "mat", "crate"),
    *("desk", "bucket", "brush", "lock", "scale", "towel"),
)
TOPICS = [" ".join(words) for words in product(LOCATIONS, PRODUCTS)]
# A topic's variants are its name alone and with each modifier. Keyword index = VARIANTS_PER_TOPIC * topic + variant.
VARIANTS_PER_TOPIC = 1 + len(MODIFIERS)
KEYWORDS = [f"{modifier} {topic}".strip() for topic in TOPICS for modifier in ("", *MODIFIERS)]

SEARCHER_FRACTION = 0.2
BURST_CONVERSION_RATE = 0.3
BASE_CONVERSION_RATE = 0.08


def build_keyword_graph() -> pa.Table:
    """Return the (context, keyword) edges: from each variant to its topic, and from "cheap" to "used" variants."""
    edges = [(f"{modifier} {topic}", topic) for topic in TOPICS for modifier in MODIFIERS]
    edges += [(f"cheap {topic}", f"used {topic}") for topic in TOPICS]
    contexts, keywords = zip(*edges, strict=True)
    return pa.table({"context": contexts, "keyword": keywords})


class SearchEvents(NamedTuple):
    """Parallel arrays of shape (n_events,)."""

    users: np.ndarray
    keywords: np.ndarray  # Indices into KEYWORDS.
    event_types: np.ndarray  # Indices into EVENT_TYPES.
    seconds: np.ndarray  # Since midnight.


class SearchProcess:
    """Searches come from long-term interests, from a short burst of interest that converts more often, or at random."""

    def __init__(self, rng: np.random.Generator, first_days: np.ndarray) -> None:
        """`first_days` has shape (n_users,): the index of each user's first active day."""
        self._rng = rng
        user_count = len(first_days)

        # Shapes in this block: (n_searchers,)
        self._users = np.flatnonzero(rng.permutation(user_count) < SEARCHER_FRACTION * user_count)
        searcher_count = len(self._users)
        self._first_days = first_days[self._users]
        engagement = rng.lognormal(0, 0.7, searcher_count)
        self._visit_probability = 0.8 * engagement / (engagement + 1.2)
        self._click_propensity = rng.lognormal(0, 0.5, searcher_count)

        # Shapes in this block: (n_topics,)
        popularity = 1 / (rng.permutation(len(TOPICS)) + 20.0)
        self._topic_probability = popularity / popularity.sum()
        self._topic_click_rate = rng.beta(2, 4, len(TOPICS))

        self._interest_counts = 4 + rng.poisson(12 * engagement**0.5)  # (n_searchers,)
        self._interest_offsets = np.cumsum(self._interest_counts) - self._interest_counts
        self._interests = self._sample_keywords(self._interest_counts.sum())  # (n_interests,)
        self._burst_keywords = self._sample_keywords(searcher_count)  # (n_searchers,)
        self._burst_end_days = np.zeros(searcher_count, int)  # (n_searchers,) Exclusive.

    def _sample_keywords(self, size: int) -> np.ndarray:
        topics = self._rng.choice(len(TOPICS), size, p=self._topic_probability)
        return VARIANTS_PER_TOPIC * topics + self._sample_variants(size)

    def _sample_variants(self, size: int) -> np.ndarray:
        return (VARIANTS_PER_TOPIC * self._rng.random(size) ** 1.5).astype(int)

    def _update_interests(self, day: int) -> None:
        """Start new bursts, and replace a few long-term interests."""
        rng = self._rng
        new_bursts = np.flatnonzero((self._burst_end_days <= day) & (rng.random(len(self._users)) < 0.06))
        self._burst_keywords[new_bursts] = self._sample_keywords(len(new_bursts))
        self._burst_end_days[new_bursts] = day + rng.geometric(0.12, len(new_bursts))
        replaced = np.flatnonzero(rng.random(len(self._interests)) < 0.004)
        self._interests[replaced] = self._sample_keywords(len(replaced))

    def simulate_day(self, day: int, traffic: float) -> SearchEvents:
        """Return the events of the day with index `day`. `traffic` multiplies the visit probability."""
        rng = self._rng
        self._update_interests(day)
        is_visiting = rng.random(len(self._users)) < traffic * self._visit_probability
        visitors = np.flatnonzero((self._first_days <= day) & is_visiting)

        # Shapes in the next two blocks: (n_searches,)
        searchers = np.repeat(visitors, 1 + rng.poisson(1.6, len(visitors)))
        search_count = len(searchers)
        intent_draw, variant_draw, impression_draw, click_draw, conversion_draw = rng.random((5, search_count))
        interest_ranks = (self._interest_counts[searchers] * rng.random(search_count) ** 2).astype(int)
        interest_keywords = self._interests[self._interest_offsets[searchers] + interest_ranks]
        random_keywords = self._sample_keywords(search_count)
        is_burst = (intent_draw < 0.3) & (self._burst_end_days[searchers] > day)
        is_random = intent_draw > 0.6
        burst_keywords = self._burst_keywords[searchers]
        keywords = np.select([is_burst, is_random], [burst_keywords, random_keywords], interest_keywords)
        topics = keywords // VARIANTS_PER_TOPIC
        resampled_keywords = VARIANTS_PER_TOPIC * topics + self._sample_variants(search_count)
        keywords = np.where(variant_draw < 0.25, resampled_keywords, keywords)

        has_impression = impression_draw < 0.7
        click_multiplier = np.select([is_burst, is_random], [1.5, 0.7], 1.0) * self._click_propensity[searchers]
        has_click = has_impression & (click_draw < self._topic_click_rate[topics] * click_multiplier)
        conversion_rate = np.where(is_burst, BURST_CONVERSION_RATE, BASE_CONVERSION_RATE)
        has_conversion = has_click & (conversion_draw < conversion_rate)
        search_seconds = (84_000 * rng.beta(3, 2, search_count)).astype(int)

        has_event = [np.ones(search_count, bool), has_impression, has_click, has_conversion]  # (4, n_searches)
        event_types, search_indices = np.nonzero(has_event)
        return SearchEvents(
            users=self._users[searchers[search_indices]],
            keywords=keywords[search_indices],
            event_types=event_types,
            seconds=search_seconds[search_indices] + DELAY_SECONDS_BY_EVENT_TYPE[event_types],
        )
