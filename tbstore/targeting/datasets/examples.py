"""Labelled examples. A large store is sampled, and each example's weight is its inverse sampling probability.

A (user index, day number) is encoded as `user_index * DAY_RADIX + day`, so codes sort by user and then by day.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tbstore.db.snapshot import Snapshot, format_sql_literals
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays, Users
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.utils.days import EPOCH, from_day_number

DAY_RADIX = 1 << 20

MAX_POSITIVES_PER_CAMPAIGN = 6000
MAX_TOTAL_POSITIVES = 120_000
# The number of shared negative rows is TOTAL_ROW_BUDGET divided by the number of campaigns, clipped to this range.
SHARED_ROW_COUNT_RANGE = (25_000, 120_000)
TOTAL_ROW_BUDGET = 5_000_000


@dataclass(frozen=True)
class Examples:
    """The examples of one campaign. Each array has shape (n_examples,)."""

    rows: np.ndarray  # Ascending indices into the dataset's rows.
    labels: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selector: np.ndarray) -> "Examples":
        """Select by a boolean mask or by indices."""
        indices = np.flatnonzero(selector) if selector.dtype == bool else selector
        return Examples(self.rows.take(indices), self.labels.take(indices), self.weights.take(indices))

    def filter_rows(self, row_mask: np.ndarray) -> "Examples":
        """Return the examples whose row is set in `row_mask`, of shape (n_rows,)."""
        return self[row_mask.take(self.rows)]

    @property
    def positives(self) -> "Examples":
        return self[self.labels]

    @property
    def positive_weight(self) -> float:
        """The estimated number of positives before sampling."""
        return float(self.weights[self.labels].sum())

    @property
    def has_both_classes(self) -> bool:
        return bool(self.labels.any() and not self.labels.all())

    @property
    def sampling_offset(self) -> float:
        """The amount by which sampling has raised the log-odds of a positive."""
        if self.has_both_classes:
            return float(np.log(self.weights[~self.labels][0] / self.weights[self.labels][0]))
        if not len(self):
            return 0.0
        log_weight = float(np.log(self.weights[0]))
        return -log_weight if self.labels[0] else log_weight


def downsample_examples(
    examples: Examples,
    rng: np.random.Generator,
    *,
    max_positives: int,
    negatives_per_positive: int,
    extra_negatives: int,
) -> Examples:
    """Return a reweighted Bernoulli sample of each class. The limits apply to the expected counts."""
    positive_count = int(examples.labels.sum())
    max_negatives = negatives_per_positive * min(positive_count, max_positives) + extra_negatives
    positive_rate = compute_sampling_rate(max_positives, positive_count)
    negative_rate = compute_sampling_rate(max_negatives, len(examples) - positive_count)
    rates = np.where(examples.labels, positive_rate, negative_rate)
    reweighted = Examples(examples.rows, examples.labels, examples.weights / rates)
    return reweighted[rng.random(len(examples)) < rates]


def compute_sampling_rate(target_count: float, available_count: float) -> float:
    return min(1.0, target_count / max(available_count, 1))


def _remove_sorted(codes: np.ndarray, excluded_codes: np.ndarray) -> np.ndarray:
    """Return the ascending `codes` without `excluded_codes`. np.setdiff1d would sort both again."""
    indices = np.searchsorted(codes, excluded_codes)
    is_present = np.append(codes, -1)[indices] == excluded_codes
    return np.delete(codes, indices[is_present])


def compute_sample_limits(campaign_count: int) -> tuple[float, float]:
    """Return the maximum numbers of one campaign's positives, and of the shared negative rows."""
    max_positives = min(MAX_POSITIVES_PER_CAMPAIGN, MAX_TOTAL_POSITIVES / campaign_count)
    return max_positives, np.clip(TOTAL_ROW_BUDGET / campaign_count, *SHARED_ROW_COUNT_RANGE)


def sample_classes(
    positives: np.ndarray,
    max_positives: float,
    sampled_codes: np.ndarray,
    negative_rate: float,
    rng: np.random.Generator,
) -> Examples:
    """Return a sample of the codes `positives`, followed by those of `sampled_codes` that are negative."""
    negatives = _remove_sorted(sampled_codes, positives)
    positive_rate = compute_sampling_rate(max_positives, len(positives))
    positives = positives[rng.random(len(positives)) < positive_rate]
    labels = np.arange(len(positives) + len(negatives)) < len(positives)
    weights = 1 / np.where(labels, positive_rate, negative_rate)
    return Examples(np.concatenate([positives, negatives]), labels, weights)


def downsample_auxiliary_examples(examples: Examples, rng: np.random.Generator) -> Examples:
    return downsample_examples(examples, rng, max_positives=400, negatives_per_positive=10, extra_negatives=400)


class EventDays:
    """The days in [start, end) on which users had events of some pairs, with the time of each day's last event."""

    def __init__(
        self, snapshot: Snapshot, users: Users, pairs: Pairs, pair_indices: np.ndarray, start: int, end: int
    ) -> None:
        counts = snapshot.fetch_table(
            format_sql_literals(
                "SELECT user_key, pair_key, day - {epoch} AS day, last_event_at FROM tb.loaded_counts "
                "WHERE day >= {start} AND day < {end} AND pair_key IN (SELECT unnest({keys}::integer[]))",
                epoch=EPOCH,
                start=from_day_number(start),
                end=from_day_number(end),
                keys=pairs.table["pair_key"].to_numpy()[np.unique(pair_indices)].tolist(),
            )
        )
        self._pair_indices = pairs.get_indices(counts["pair_key"].to_numpy())
        self._codes = users.get_indices(counts["user_key"].to_numpy()) * DAY_RADIX + counts["day"].to_numpy()
        self._times = counts["last_event_at"].to_numpy()

    def find_last_event_times(self, pair_indices: np.ndarray) -> pd.Series:
        """Return the time of the last event of any of `pair_indices`, indexed by ascending (user, day) code."""
        is_selected = np.isin(self._pair_indices, pair_indices, kind="table")
        return pd.Series(self._times[is_selected]).groupby(self._codes[is_selected]).max()


def find_converting_cutoffs(conversions: pd.Series, cutoffs: np.ndarray, window_days: int) -> np.ndarray:
    """Return the ascending (user, cut-off) codes whose label window contains one of `conversions`."""
    user_indices, days = np.divmod(conversions.index.to_numpy(np.int64), DAY_RADIX)
    # A conversion is in the windows of cutoffs[start:stop].
    starts = np.searchsorted(cutoffs, days - window_days, "right")
    stops = np.searchsorted(cutoffs, days, "right")
    codes = [np.empty(0, np.int64)]
    for offset in range((stops - starts).max(initial=0)):
        cutoff_indices = starts + offset
        is_in_window = cutoff_indices < stops
        codes.append(user_indices[is_in_window] * DAY_RADIX + cutoffs[cutoff_indices[is_in_window]])
    return np.unique(np.concatenate(codes))


def find_attributed_exposures(conversions: pd.Series, exposures: pd.Series, window_days: int) -> np.ndarray:
    """Return the ascending (user, day) codes of the exposures that last-touch attribution credits with a conversion."""
    if exposures.empty or conversions.empty:
        return np.empty(0, np.int64)
    conversion_codes = conversions.index.to_numpy(np.int64)
    exposure_codes = exposures.index.to_numpy(np.int64)
    last_touch = np.searchsorted(exposure_codes, conversion_codes, "right") - 1  # (n_conversions,)
    is_same_day = exposure_codes[last_touch] == conversion_codes
    is_after_conversion = is_same_day & (exposures.to_numpy()[last_touch] > conversions.to_numpy())
    last_touch -= is_after_conversion
    # The codes of different users differ by more than any window.
    is_attributed = (last_touch >= 0) & (conversion_codes - exposure_codes[last_touch] < window_days)
    return np.unique(exposure_codes[last_touch[is_attributed]])


class _ExampleSampler:
    """Samples the examples of `campaigns`, with (user, day) codes as their rows.

    Campaigns without an exposure type share one sample of negative rows, so that its features are read once.
    """

    def __init__(
        self, users: Users, campaigns: Sequence[Campaign], cutoffs: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._first_days = users.first_days
        self._cutoffs = cutoffs
        self._rng = rng
        self._window_days = campaigns[0].window_days
        self._exposure_campaign_count = sum(bool(campaign.exposure_type) for campaign in campaigns)
        self._max_positives, self._row_budget = compute_sample_limits(len(campaigns))

        eligible_row_count = np.searchsorted(np.sort(self._first_days), cutoffs).sum()
        self._shared_rate = compute_sampling_rate(self._row_budget, eligible_row_count)
        codes_by_cutoff = []
        for cutoff in cutoffs:
            known_users = np.flatnonzero(self._first_days < cutoff)
            codes_by_cutoff.append(self._sample_values(known_users, self._shared_rate) * DAY_RADIX + cutoff)
        self.shared_codes = np.concatenate(codes_by_cutoff)
        self.shared_codes.sort()

    def sample_at_cutoffs(self, conversions: pd.Series) -> Examples:
        positives = self._filter_eligible(find_converting_cutoffs(conversions, self._cutoffs, self._window_days))
        return sample_classes(positives, self._max_positives, self.shared_codes, self._shared_rate, self._rng)

    def sample_at_exposures(self, conversions: pd.Series, exposures: pd.Series) -> Examples:
        positives = self._filter_eligible(find_attributed_exposures(conversions, exposures, self._window_days))
        exposure_codes = self._filter_eligible(exposures.index.to_numpy(np.int64))
        rate = compute_sampling_rate(self._row_budget / self._exposure_campaign_count**0.5, len(exposure_codes))
        return sample_classes(
            positives, self._max_positives, self._sample_values(exposure_codes, rate), rate, self._rng
        )

    def _filter_eligible(self, codes: np.ndarray) -> np.ndarray:
        """Return the `codes` whose user has an earlier event, and whose label window is complete."""
        user_indices, days = np.divmod(codes, DAY_RADIX)
        return codes[(self._first_days[user_indices] < days) & (days <= self._cutoffs[-1])]

    def _sample_values(self, values: np.ndarray, rate: float) -> np.ndarray:
        return values[self._rng.random(len(values)) < rate]


def build_examples(
    snapshot: Snapshot,
    users: Users,
    pairs: Pairs,
    campaigns: Sequence[Campaign],
    auxiliary_campaigns: Sequence[Campaign],
    cutoffs: np.ndarray,
    rng: np.random.Generator,
) -> tuple[UserDays, list[Examples]]:
    """Return the distinct rows, and the examples of `campaigns` followed by those of `auxiliary_campaigns`."""
    all_campaigns = [*campaigns, *auxiliary_campaigns]
    conversion_pairs = [pairs.select_indices(c.items, c.category, c.event_type) for c in all_campaigns]
    exposure_pairs = {
        c: pairs.select_indices(c.exposure_items, None, c.exposure_type) for c in campaigns if c.exposure_type
    }
    label_pairs = np.concatenate([*conversion_pairs, *exposure_pairs.values()])
    event_days = EventDays(snapshot, users, pairs, label_pairs, cutoffs[0], cutoffs[-1] + campaigns[0].window_days)

    sampler = _ExampleSampler(users, campaigns, cutoffs, rng)
    encoded_examples = []
    used_codes = [sampler.shared_codes]
    for campaign_index, campaign in enumerate(all_campaigns):
        conversions = event_days.find_last_event_times(conversion_pairs[campaign_index])
        if campaign in exposure_pairs:
            exposures = event_days.find_last_event_times(exposure_pairs[campaign])
            examples = sampler.sample_at_exposures(conversions, exposures)
            used_codes.append(examples.rows)
        else:
            examples = sampler.sample_at_cutoffs(conversions)
            if campaign_index >= len(campaigns):
                examples = downsample_auxiliary_examples(examples, rng)
            used_codes.append(examples.positives.rows)
        encoded_examples.append(examples)

    row_codes = np.unique(np.concatenate(used_codes))
    row_index = pd.Index(row_codes)
    rows = UserDays(*np.divmod(row_codes, DAY_RADIX))
    return rows, [convert_codes_to_rows(examples, row_index) for examples in encoded_examples]


def convert_codes_to_rows(examples: Examples, row_index: pd.Index) -> Examples:
    rows = row_index.get_indexer(examples.rows).astype(np.int32)
    return Examples(rows, examples.labels, examples.weights)[np.argsort(rows, kind="stable")]
