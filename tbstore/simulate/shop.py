"""Simulates a shop's events, one day at a time.

The output for a seed depends on the order and size of every random draw, so neither may change.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tbstore.errors import TbstoreError
from tbstore.simulate import searches

EVENT_TYPES = ("view", "cart", "purchase")
VIEW, CART, PURCHASE = range(3)
TRAFFIC_BY_WEEKDAY = np.array([1.15, 1.1, 1.05, 1.05, 1.0, 0.75, 0.9])  # Multipliers, from Monday.
ITEMS_PER_CATEGORY = 25

# Campaigns with a known signal. Each has an item of the same name. The value scales the number of participating users.
BURST_CAMPAIGNS = {"burst-travel": 1.0, "burst-cars": 0.6}
STEADY_CAMPAIGNS = {"steady-coffee": 1.0, "steady-soap": 0.6}
PLANTED_CAMPAIGNS = (*BURST_CAMPAIGNS, *STEADY_CAMPAIGNS)
BURST_DAYS = 14


@dataclass(frozen=True)
class Simulation:
    """The configuration of a simulated shop. Equal configurations give identical events.

    Attributes:
        users: The number of users, named `user-0`, `user-1` and so on. A third first become active after `start`.
        items: The number of items, named `item-0`, `item-1` and so on, excluding the four campaign items.
        days: The number of days. A larger value appends days, and does not change the earlier ones.
        start: The first day.
        seed: The random seed, 0 or more.
        keywords: Whether to add `search`, `impression`, `click` and `conversion` events on keywords. The shop's
            `view`, `cart` and `purchase` events do not depend on it.
    """

    users: int = 5000
    items: int = 1000
    days: int = 140
    start: date = date(2024, 1, 1)
    seed: int = 0
    keywords: bool = True

    def __post_init__(self) -> None:
        if min(self.users, self.items, self.days) < 1 or self.seed < 0:
            raise TbstoreError(
                "A simulation needs at least one user, item and day, and a seed of 0 or more; "
                f"got users={self.users}, items={self.items}, days={self.days}, seed={self.seed}."
            )


class _Events(NamedTuple):
    """Parallel arrays of indices, of shape (n_events,)."""

    users: np.ndarray
    items: np.ndarray
    event_types: np.ndarray


def _build_events(users: np.ndarray, items: np.ndarray | int, event_type: int) -> _Events:
    return _Events(users, np.broadcast_to(items, users.shape), np.full(len(users), event_type))


class _BrowsingProcess:
    """Users return to a few favourite items, drawn from two categories per user and from the best sellers."""

    def __init__(self, rng: np.random.Generator, simulation: Simulation) -> None:
        user_count = simulation.users
        item_count = simulation.items

        # Shapes in this block: (n_users,)
        engagement = rng.lognormal(0, 0.9, user_count)
        self._visit_probability = 0.75 * engagement / (engagement + 3.2)
        is_new_user = rng.random(user_count) < 1 / 3
        self.first_days = np.where(is_new_user, rng.exponential(90, user_count), 0).astype(int)
        self._cart_propensity = rng.lognormal(0, 0.5, user_count)
        self._favourite_counts = 2 + rng.poisson(5 * engagement**0.7)
        self._favourite_offsets = np.cumsum(self._favourite_counts) - self._favourite_counts

        popularity = 1 / (np.arange(item_count) + 5.0) ** 0.9  # (n_items,) A Zipf-Mandelbrot distribution.
        self._cumulative_popularity = np.cumsum(popularity / popularity.sum())
        category_count = count_categories(simulation)
        user_categories = self._sample_items(rng, 2 * user_count).reshape(user_count, 2) % category_count

        # Shapes in this block: (n_favourites,)
        users = np.repeat(np.arange(user_count), self._favourite_counts)
        categories = user_categories[users, rng.integers(2, size=len(users))]
        ranks_in_category = (ITEMS_PER_CATEGORY * rng.random(len(users)) ** 2).astype(int)
        category_items = (categories + category_count * ranks_in_category) % item_count
        is_from_category = rng.random(len(users)) < 0.7
        self._favourites = np.where(is_from_category, category_items, self._sample_items(rng, len(users)))

    def _sample_items(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Return item indices in proportion to their popularity, shape (size,)."""
        return np.searchsorted(self._cumulative_popularity[:-1], rng.random(size))

    def simulate_day(self, rng: np.random.Generator, day: int, traffic: float) -> list[_Events]:
        is_visiting = rng.random(len(self.first_days)) < traffic * self._visit_probability
        visitors = np.flatnonzero((self.first_days <= day) & is_visiting)

        # Shapes in this block: (n_item_visits,)
        users = np.repeat(visitors, 1 + rng.poisson(3, len(visitors)))
        favourite_ranks = (self._favourite_counts[users] * rng.random(len(users)) ** 2).astype(int)
        favourites = self._favourites[self._favourite_offsets[users] + favourite_ranks]
        is_favourite = rng.random(len(users)) < 0.88
        items = np.where(is_favourite, favourites, self._sample_items(rng, len(users)))
        view_counts = rng.geometric(0.52, len(users))
        is_carted = rng.random(len(users)) < np.where(is_favourite, 0.1, 0.04) * self._cart_propensity[users]
        is_purchased = is_carted & (rng.random(len(users)) < 0.45)
        return [
            _build_events(np.repeat(users, view_counts), np.repeat(items, view_counts), VIEW),
            _build_events(users[is_carted], items[is_carted], CART),
            _build_events(users[is_purchased], items[is_purchased], PURCHASE),
        ]


class _BurstProcess:
    """Buyers view the item for BURST_DAYS, then buy. Background viewers have as many views, but evenly spaced."""

    def __init__(self, rng: np.random.Generator, first_days: np.ndarray, item: int, scale: float) -> None:
        self._item = item
        self._first_days = first_days  # (n_users,), as are all arrays in this class.
        self._burst_hazard = 0.004 * scale
        self._is_background_viewer = rng.random(len(first_days)) < 0.3 * scale
        self._burst_start_days = np.full(len(first_days), -BURST_DAYS - 1)

    def simulate_day(self, rng: np.random.Generator, day: int, traffic: float) -> list[_Events]:
        start_draw, view_draw, purchase_draw = rng.random((3, len(self._first_days)))
        is_active = self._first_days <= day
        can_start_burst = is_active & (day - self._burst_start_days > BURST_DAYS)
        self._burst_start_days[can_start_burst & (start_draw < self._burst_hazard)] = day
        burst_age = day - self._burst_start_days
        view_probability = traffic * np.where(burst_age < BURST_DAYS, 0.35, 0.06 * self._is_background_viewer)
        purchase_probability = np.where(burst_age == BURST_DAYS, 0.7, 0.0002)
        return [
            _build_events(np.flatnonzero(is_active & (view_draw < view_probability)), self._item, VIEW),
            _build_events(np.flatnonzero(is_active & (purchase_draw < purchase_probability)), self._item, PURCHASE),
        ]


class _SteadyProcess:
    """Each user views and buys at a constant rate, so view frequency predicts a purchase and view timing does not."""

    def __init__(self, rng: np.random.Generator, first_days: np.ndarray, item: int, scale: float) -> None:
        self._item = item
        self._first_days = first_days  # (n_users,), as are all arrays in this class.
        is_interested = rng.random(len(first_days)) < 0.3 * scale
        view_rates = np.minimum(rng.lognormal(-2.6, 0.7, len(first_days)), 0.6)
        self._view_rates = np.where(is_interested & (first_days == 0), view_rates, 0)

    def simulate_day(self, rng: np.random.Generator, day: int, traffic: float) -> list[_Events]:
        view_draw, purchase_draw = rng.random((2, len(self._first_days)))
        is_active = self._first_days <= day
        purchase_probability = traffic * (0.0005 + 0.15 * self._view_rates)
        return [
            _build_events(np.flatnonzero(view_draw < traffic * self._view_rates), self._item, VIEW),
            _build_events(np.flatnonzero(is_active & (purchase_draw < purchase_probability)), self._item, PURCHASE),
        ]


def count_categories(simulation: Simulation) -> int:
    """Return the number of categories. Item i is in category i modulo this number."""
    return math.ceil(simulation.items / ITEMS_PER_CATEGORY)


def build_item_names(simulation: Simulation) -> list[str]:
    return [f"item-{index}" for index in range(simulation.items)] + list(PLANTED_CAMPAIGNS)


def simulate_days(simulation: Simulation) -> Iterator[tuple[date, pa.Table]]:
    """Generate the events of a simulation, one day at a time.

    Args:
        simulation: The sizes, the first day and the seed.

    Yields:
        Each day, and an Arrow table of its events in time order. The columns are `user_id`, `time`, `event_type`,
        `item` and `value`, which is the price for a purchase and 0 for other events.
    """
    rng = np.random.default_rng(simulation.seed)
    item_names = build_item_names(simulation)
    browsing = _BrowsingProcess(rng, simulation)
    processes: list[_BrowsingProcess | _BurstProcess | _SteadyProcess] = [browsing]
    for process_class, campaigns in ((_BurstProcess, BURST_CAMPAIGNS), (_SteadyProcess, STEADY_CAMPAIGNS)):
        for campaign, scale in campaigns.items():
            processes.append(process_class(rng, browsing.first_days, item_names.index(campaign), scale))
    prices = np.round(rng.lognormal(3, 0.8, len(item_names)), 2)  # (n_items,)
    # A separate generator keeps the shop's events independent of `simulation.keywords`.
    search_process = searches.SearchProcess(np.random.default_rng([simulation.seed, 1]), browsing.first_days)

    user_ids = pa.array([f"user-{index}" for index in range(simulation.users)])
    item_ids = pa.array(item_names + searches.KEYWORDS)
    event_type_names = pa.array(EVENT_TYPES + searches.EVENT_TYPES)

    for day_index in range(simulation.days):
        day = simulation.start + timedelta(days=day_index)
        traffic = TRAFFIC_BY_WEEKDAY[day.weekday()]
        batches = [events for process in processes for events in process.simulate_day(rng, day_index, traffic)]
        users, items, event_types = map(np.concatenate, zip(*batches, strict=True))  # (n_events,)

        # A user has one session a day, with 10 minutes each for views, carts and purchases, in that order.
        session_starts = (84_000 * rng.beta(3, 2, simulation.users)).astype(int)  # (n_users,)
        seconds = session_starts[users] + 600 * event_types + rng.integers(600, size=len(users))
        values = np.where(event_types == PURCHASE, prices[items], 0.0)
        if simulation.keywords:
            search_events = search_process.simulate_day(day_index, traffic)
            users = np.append(users, search_events.users)
            items = np.append(items, len(item_names) + search_events.keywords)
            event_types = np.append(event_types, len(EVENT_TYPES) + search_events.event_types)
            seconds = np.append(seconds, search_events.seconds)
            values = np.append(values, np.zeros(len(search_events.users)))

        order = np.argsort(seconds, kind="stable")
        columns = {
            "user_id": user_ids.take(users[order]),
            "time": np.datetime64(day, "s") + seconds[order].astype("timedelta64[s]"),
            "event_type": event_type_names.take(event_types[order]),
            "item": item_ids.take(items[order]),
            "value": values[order],
        }
        yield day, pa.table(columns)
