"""Labelled examples at moments within a day, for models that read real-time views.

A moment is a whole Unix second. It is encoded as `user_index * TIME_RADIX + second`, so codes sort by user and time.
Whether a moment is selected never depends on later events. One moment per session, for example, would leak the
session's length, and with it the label.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from tbstore.db.snapshot import Snapshot, format_array_literal, format_sql_literals
from tbstore.errors import TrainingError
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays, Users
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.cutoffs import TrainingPeriod
from tbstore.targeting.datasets.examples import (
    Examples,
    compute_sample_limits,
    compute_sampling_rate,
    convert_codes_to_rows,
    downsample_auxiliary_examples,
    sample_classes,
)
from tbstore.utils.arrays import concatenate_ranges
from tbstore.utils.days import EPOCH, from_day_number

TIME_RADIX = 1 << 33
SECONDS_PER_DAY = 86_400
MAX_DELAY_SECONDS = 3600
MAX_EVENTS_PER_USER_DAY = 200  # Later events give no moment, so that a bot does not dominate the examples.
MAX_ACTIVE_MOMENTS = 2_000_000
# Arbitrary moments are sampled down to half the number of active ones, but not below this.
MIN_ARBITRARY_MOMENTS = 100_000

_SELECT_EVENT_TIMES = """
SELECT user_key, pair_key, floor(extract(epoch FROM event_time))::bigint AS second
FROM (SELECT user_key, pair_key, unnest(event_times) AS event_time FROM tb.count_history WHERE is_current AND {}) AS e
"""
_SELECT_LAST_UNTIMED_DAY = """
SELECT max(day) FROM tb.count_history
WHERE is_current AND event_times IS NULL AND event_type = ANY({event_types}::text[]) AND day >= {start} AND day < {end}
"""


class MomentRows(NamedTuple):
    rows: UserDays
    times: np.ndarray  # (n_rows,) datetime64[us] in UTC
    examples: list[Examples]
    moments_per_conversion: dict[Campaign, float]  # The mean number of positives of a user and day that has any.


def count_label_days(window_days: int) -> int:
    """Return the number of days that the label windows of one day's moments cover."""
    return window_days + 1


def compute_midnights(snapshot: Snapshot, days: np.ndarray) -> np.ndarray:
    """Return the Unix second at which each of the day numbers `days` starts in the store's time zone."""
    distinct_days, day_indices = np.unique(days, return_inverse=True)
    midnights = snapshot.fetch_table(
        f"SELECT extract(epoch FROM (date '{EPOCH}' + day)::timestamp AT TIME ZONE timezone)::bigint "
        f"FROM tb.settings, unnest({format_array_literal(distinct_days, 'integer')}) AS day ORDER BY day"
    )
    return midnights[0].to_numpy()[day_indices]


def choose_timed_cutoffs(snapshot: Snapshot, campaigns: Sequence[Campaign], period: TrainingPeriod) -> np.ndarray:
    """Return the days on which moments are taken. They follow the last day whose labels have no event times."""
    label_days = count_label_days(campaigns[0].window_days)
    try:
        cutoffs = period.choose_cutoffs(label_days)
    except TrainingError as error:
        raise TrainingError(f"with a real-time view a window spans {label_days} days, but {error}") from error
    event_types = sorted({event_type for campaign in campaigns for event_type in campaign.event_types})
    start = from_day_number(cutoffs[0] - 1)  # A window in hours can reach into the day before.
    query = format_sql_literals(_SELECT_LAST_UNTIMED_DAY, event_types=event_types, start=start, end=period.end)
    untimed_day = snapshot.fetch_table(query)[0][0].as_py()
    if untimed_day is None:
        return cutoffs
    min_cutoff = max(untimed_day + timedelta(days=2), from_day_number(cutoffs[0]))
    if (period.end - min_cutoff).days < 2 * label_days:
        raise TrainingError(
            f"a real-time view needs the times of the {' and '.join(event_types)} events of at least the last "
            f"{2 * label_days + 1} days, and those of {untimed_day} were loaded without them. "
            "Load the days again with --keep-events --replace"
        )
    return replace(period, min_cutoff=min_cutoff).choose_cutoffs(label_days)


class _MomentSampler:
    """Selects moments, and finds the codes of those that are positive. `cutoffs` are the days that have moments."""

    def __init__(
        self, snapshot: Snapshot, users: Users, pairs: Pairs, cutoffs: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._snapshot = snapshot
        self._users = users
        self._pairs = pairs
        self._cutoffs = cutoffs
        self._rng = rng
        self._midnights = compute_midnights(snapshot, np.arange(cutoffs[0], cutoffs[-1] + 2))

    def read_events(self, condition: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the code and the pair index of each kept event whose daily count matches `condition`."""
        user_keys, pair_keys, seconds = self._snapshot.fetch_table(_SELECT_EVENT_TIMES.format(condition)).columns
        codes = self._users.get_indices(user_keys.to_numpy()) * TIME_RADIX + seconds.to_numpy()
        return codes, self._pairs.get_indices(pair_keys.to_numpy())

    def convert_to_rows(self, codes: np.ndarray) -> UserDays:
        user_indices, seconds = np.divmod(codes, TIME_RADIX)
        return UserDays(user_indices, self._cutoffs[0] + np.searchsorted(self._midnights, seconds, "right") - 1)

    def select_moments(self) -> np.ndarray:
        """Return the ascending codes of the active and the arbitrary moments."""
        day_list = ", ".join(f"'{from_day_number(day)}'" for day in self._cutoffs)
        query = f"SELECT coalesce(sum(cardinality(event_times)), 0) FROM tb.count_history WHERE day IN ({day_list})"
        event_count = int(self._snapshot.fetch_table(f"{query} AND is_current")[0][0].as_py())
        active_rate = compute_sampling_rate(MAX_ACTIVE_MOMENTS, event_count)
        codes = [self._select_active_moments(day, active_rate) for day in self._cutoffs]

        user_day_count = np.searchsorted(np.sort(self._users.first_days), self._cutoffs).sum()
        arbitrary_rate = compute_sampling_rate(max(MIN_ARBITRARY_MOMENTS, sum(map(len, codes)) / 2), user_day_count)
        codes += [self._select_arbitrary_moments(day, arbitrary_rate) for day in self._cutoffs]
        return np.unique(np.concatenate(codes))

    def _select_active_moments(self, day: int, rate: float) -> np.ndarray:
        """Return a moment after each event of `day`, with probability `rate` and a log-uniform delay."""
        codes = np.unique(self.read_events(f"day = '{from_day_number(day)}'")[0])
        ranks = np.arange(len(codes)) - np.searchsorted(codes, codes - codes % TIME_RADIX)  # Within each user.
        codes = codes[(ranks < MAX_EVENTS_PER_USER_DAY) & (self._rng.random(len(codes)) < rate)]
        codes += (MAX_DELAY_SECONDS ** self._rng.random(len(codes))).astype(np.int64)
        return codes[self.convert_to_rows(codes).days == day]

    def _select_arbitrary_moments(self, day: int, rate: float) -> np.ndarray:
        """Return a uniform moment of `day` for each user with an event on an earlier day, with probability `rate`."""
        is_selected = (self._users.first_days < day) & (self._rng.random(len(self._users)) < rate)
        start, end = self._midnights[day - self._cutoffs[0] :][:2]
        return np.flatnonzero(is_selected) * TIME_RADIX + self._rng.integers(start, end, is_selected.sum())

    def filter_eligible(self, codes: np.ndarray) -> np.ndarray:
        """Return the `codes` whose user has an event on an earlier day, and whose label window is complete."""
        rows = self.convert_to_rows(codes)
        return codes[(self._users.first_days[rows.users] < rows.days) & (rows.days <= self._cutoffs[-1])]

    def count_user_days(self, codes: np.ndarray) -> int:
        rows = self.convert_to_rows(codes)
        return len(np.unique(rows.users * TIME_RADIX + rows.days))


def find_converting_moments(moments: np.ndarray, conversions: np.ndarray, window_seconds: int) -> np.ndarray:
    """Return those of the ascending codes `moments` that have one of the ascending `conversions` in their window."""
    stops = np.searchsorted(moments, conversions, "right")
    starts = np.searchsorted(moments, conversions - window_seconds, "right")
    starts[1:] = np.maximum(starts[1:], stops[:-1])  # Each moment is returned for its next conversion only.
    return moments[concatenate_ranges(starts, stops - starts)]


def find_attributed_moments(exposures: np.ndarray, conversions: np.ndarray, window_seconds: int) -> np.ndarray:
    """Return those of the ascending codes `exposures` that last-touch attribution credits with a conversion."""
    last_touches = np.searchsorted(exposures, conversions, "right") - 1
    has_touch = last_touches >= 0
    touches = exposures[last_touches[has_touch]]
    return np.unique(touches[conversions[has_touch] - touches < window_seconds])


def build_moment_examples(
    snapshot: Snapshot,
    users: Users,
    pairs: Pairs,
    campaigns: Sequence[Campaign],
    auxiliary_campaigns: Sequence[Campaign],
    cutoffs: np.ndarray,
    rng: np.random.Generator,
) -> MomentRows:
    """Do `build_examples` with moments as rows. A campaign with an exposure type has one at each exposure."""
    all_campaigns = [*campaigns, *auxiliary_campaigns]
    window_seconds = campaigns[0].window_days * SECONDS_PER_DAY
    conversion_pairs = [pairs.select_indices(c.items, c.category, c.event_type) for c in all_campaigns]
    exposure_pairs = {
        c: pairs.select_indices(c.exposure_items, None, c.exposure_type) for c in campaigns if c.exposure_type
    }
    label_pairs = np.unique(np.concatenate([*conversion_pairs, *exposure_pairs.values()]))
    pair_keys = format_array_literal(pairs.table["pair_key"].to_numpy()[label_pairs], "integer")
    end = from_day_number(cutoffs[-1] + count_label_days(campaigns[0].window_days))
    sampler = _MomentSampler(snapshot, users, pairs, cutoffs, rng)
    event_codes, event_pairs = sampler.read_events(
        f"day >= '{from_day_number(cutoffs[0])}' AND day < '{end}' AND pair_key IN (SELECT unnest({pair_keys}))"
    )

    def select_events(pair_indices: np.ndarray) -> np.ndarray:
        return np.unique(event_codes[np.isin(event_pairs, pair_indices, kind="table")])

    def sample_negatives(codes: np.ndarray, row_count: float) -> tuple[np.ndarray, float]:
        rate = compute_sampling_rate(row_count, len(codes))
        return codes[rng.random(len(codes)) < rate], rate

    max_positives, row_budget = compute_sample_limits(len(campaigns))
    moments = sampler.select_moments()
    shared_codes, shared_rate = sample_negatives(moments, row_budget)
    encoded_examples = []
    used_codes = [shared_codes]
    moments_per_conversion = {}
    for campaign_index, campaign in enumerate(all_campaigns):
        conversions = select_events(conversion_pairs[campaign_index])
        if campaign in exposure_pairs:
            exposures = select_events(exposure_pairs[campaign])
            positives = sampler.filter_eligible(find_attributed_moments(exposures, conversions, window_seconds))
            codes, rate = sample_negatives(sampler.filter_eligible(exposures), row_budget / len(exposure_pairs) ** 0.5)
            used_codes.append(codes)
        else:
            positives = find_converting_moments(moments, conversions, window_seconds)
            codes, rate = shared_codes, shared_rate
        examples = sample_classes(positives, max_positives, codes, rate, rng)
        if campaign_index >= len(campaigns):
            examples = downsample_auxiliary_examples(examples, rng)
        elif len(positives):
            moments_per_conversion[campaign] = len(positives) / sampler.count_user_days(positives)
        used_codes.append(examples.positives.rows)
        encoded_examples.append(examples)

    row_codes = np.unique(np.concatenate(used_codes))
    row_index = pd.Index(row_codes)
    return MomentRows(
        rows=sampler.convert_to_rows(row_codes),
        times=(row_codes % TIME_RADIX).astype("datetime64[s]").astype("datetime64[us]"),
        examples=[convert_codes_to_rows(examples, row_index) for examples in encoded_examples],
        moments_per_conversion=moments_per_conversion,
    )
