"""The training data of campaigns that share a conversion type and a window."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import cached_property, partial

import numpy as np

from tbstore.db.connection import Connection
from tbstore.db.queries.targeting.campaigns import count_converting_days
from tbstore.db.queries.targeting.inputs import StatisticsRow
from tbstore.db.snapshot import Snapshot, format_sql_literals
from tbstore.features.formulas import Parameters
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays
from tbstore.learning.metrics import Estimate, estimate_auc
from tbstore.learning.parallel import map_parallel
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.batches import FeatureBatch, FeatureSet
from tbstore.targeting.datasets.cutoffs import Split, TrainingPeriod, split_rows
from tbstore.targeting.datasets.data_source import DataSource
from tbstore.targeting.datasets.event_types import select_event_types
from tbstore.targeting.datasets.examples import DAY_RADIX, Examples, build_examples
from tbstore.targeting.datasets.feature_columns import FeatureColumns, read_chunk_features
from tbstore.targeting.datasets.inputs import DAYS_PER_WEEK, InputReader, InputTable
from tbstore.targeting.datasets.moments import build_moment_examples, choose_timed_cutoffs, count_label_days
from tbstore.targeting.datasets.view_inputs import Population, fit_view_inputs
from tbstore.targeting.options import SplitMethod
from tbstore.utils.days import from_day_number
from tbstore.utils.progress import format_count, track_progress

MIN_CONVERSIONS = 10
MAX_AUXILIARY_CAMPAIGNS = 100
MIN_AUXILIARY_USERS = 8


def format_conversion_shortage(conversion_count: int) -> str:
    return (
        f"it has {format_count(conversion_count, 'conversion')} by users with an earlier event, and needs "
        f"{MIN_CONVERSIONS}. Add items, use a category, or wait for more days"
    )


def find_conversion_shortage(connection: Connection, campaign: Campaign, period: TrainingPeriod) -> int | None:
    """Return the number of converting days if it rules out MIN_CONVERSIONS, and otherwise None.

    This one query is much faster than building the examples.
    """
    cutoffs = period.choose_cutoffs(campaign.window_days)
    start = from_day_number(cutoffs[0])
    day_count = count_converting_days(connection, campaign.conversion_filter, start, period.end, MIN_CONVERSIONS)
    # A day is in at most ceil(overlap) label windows, and `count_conversions` divides by the mean overlap.
    overlap = campaign.window_days / (cutoffs[1] - cutoffs[0])
    upper_bound = math.ceil(day_count * math.ceil(overlap) / overlap)
    return day_count if upper_bound < MIN_CONVERSIONS else None


@dataclass
class Dataset:
    """A `campaign_index` refers to `examples`, and a `row_mask` is a boolean array of shape (len(rows),)."""

    campaigns: Sequence[Campaign]
    auxiliary_campaigns: Sequence[Campaign]  # Only the pooled model is trained on them.
    examples: list[Examples]  # Of `campaigns`, then of `auxiliary_campaigns`.
    user_count: int
    pairs: Pairs
    rows: UserDays
    cutoffs: np.ndarray
    split: Split
    event_types: list[str]
    seed: int
    known_at: datetime
    features: FeatureSet = field(default_factory=FeatureSet)
    statistics_rows: list[StatisticsRow] = field(default_factory=list)  # The item statistics in `features.inputs`.
    # Only if the rows are moments. See `MomentRows`.
    times: np.ndarray | None = None
    moments_per_conversion: dict[Campaign, float] = field(default_factory=dict)

    @property
    def window_overlap(self) -> float:
        """The mean number of label windows that contain a day, among the days that any contains."""
        return max(1.0, self.campaigns[0].window_days / float(self.cutoffs[1] - self.cutoffs[0]))

    @cached_property
    def duplication(self) -> float:
        """The mean number of positive examples that one conversion gives, which would weaken a regularization."""
        if self.times is None:
            return self.window_overlap
        positives = [self.rows[examples.positives.rows] for examples in self.examples[: len(self.campaigns)]]
        user_day_count = sum(len(np.unique(rows.users * DAY_RADIX + rows.days)) for rows in positives)
        return self.window_overlap * max(1.0, sum(map(len, positives)) / max(1, user_day_count))

    @property
    def inputs(self) -> InputTable:
        assert self.features.inputs is not None, "load_inputs has not been called"
        return self.features.inputs

    def list_input_ids(self) -> list[str]:
        return self.inputs.list_input_ids() + self.features.view_inputs.list_input_ids()

    def create_rng(self) -> np.random.Generator:
        """Return a newly seeded generator, so that a fit does not depend on the fits before it."""
        return np.random.default_rng(self.seed)

    def select_examples(self, campaign_index: int, row_mask: np.ndarray) -> Examples:
        return self.examples[campaign_index].filter_rows(row_mask)

    def build_batch(self, campaign_index: int, examples: Examples) -> FeatureBatch:
        return FeatureBatch(self.features, campaign_index, examples.rows)

    def estimate_auc(self, margins: np.ndarray, examples: Examples) -> Estimate | None:
        user_indices = self.rows.users.take(examples.rows)
        return estimate_auc(margins, examples.labels, examples.weights, user_indices, self.user_count)

    def count_conversions(self, campaign_index: int, row_mask: np.ndarray | None = None) -> int:
        """Return the number of positives, corrected for sampling and for overlapping windows."""
        examples = self.examples[campaign_index]
        if row_mask is not None:
            examples = examples.positives.filter_rows(row_mask)
        campaign = self.campaigns[campaign_index]
        overlap = 1 if campaign.exposure_type else self.window_overlap * self.moments_per_conversion.get(campaign, 1)
        return math.ceil(round(examples.positive_weight / overlap, 6))

    def find_problems(self) -> dict[str, str]:
        """Return the reason for each campaign that cannot be trained, by name."""
        problems = {}
        for campaign_index, campaign in enumerate(self.campaigns):
            conversion_count = self.count_conversions(campaign_index)
            if conversion_count < MIN_CONVERSIONS:
                problems[campaign.name] = format_conversion_shortage(conversion_count)
            elif self.examples[campaign_index].labels.all():
                problems[campaign.name] = "every example converts, so there is nothing to learn"
        return problems

    def exclude_campaigns(self, names: Collection[str]) -> "Dataset":
        indices = [index for index, campaign in enumerate(self.campaigns) if campaign.name not in names]
        campaigns = [self.campaigns[index] for index in indices]
        examples = [self.examples[index] for index in indices] + self.examples[len(self.campaigns) :]
        return replace(self, campaigns=campaigns, examples=examples)

    def load_inputs(self, data_source: DataSource, *, baseline_only: bool) -> None:
        """Read `features.inputs`, with item statistics as of the first cut-off of each week."""
        if baseline_only:
            event_types = self.event_types[:1]
            statistics_days = self.cutoffs[:0]
        else:
            event_types = self.event_types
            weeks = (self.cutoffs - self.cutoffs[0]) // DAYS_PER_WEEK
            statistics_days = self.cutoffs[np.diff(weeks, prepend=-1) > 0]
        campaigns = [*self.campaigns, *self.auxiliary_campaigns]
        with track_progress("Finding related items") as report_progress:
            reader = InputReader(data_source, campaigns, event_types, statistics_days, report_progress)
            self.statistics_rows = reader.list_statistics_rows()
        with track_progress("Reading histories") as report_progress:
            chunks = map_parallel(reader.read_chunk, data_source.split_into_chunks(self.rows), report_progress)
            self.features.inputs = InputTable(reader, chunks)

    def load_view_inputs(self, data_source: DataSource, view_names: Sequence[str]) -> None:
        """Read `features.view_inputs` from the declared views `view_names`."""
        campaigns = [*self.campaigns, *self.auxiliary_campaigns]
        rows_by_campaign = [examples.rows for examples in self.examples]
        population = Population(data_source.users, self.pairs, self.rows, campaigns, rows_by_campaign, self.times)
        with track_progress("Reading declared views"), data_source.exported_snapshot.open_snapshot() as snapshot:
            self.features.view_inputs = fit_view_inputs(snapshot, view_names, population, self.campaigns)

    def load_feature_columns(
        self, data_source: DataSource, features: Sequence[str], normalizations: Collection[bool], parameters: Parameters
    ) -> None:
        """Read `features.columns`, replacing any that were read before."""
        self.features.columns = None  # Free the previous columns first.
        with track_progress("Reading features") as report_progress:
            read_chunk = partial(read_chunk_features, data_source.pairs, features, parameters)
            tables = map_parallel(read_chunk, data_source.split_into_chunks(self.rows), report_progress)
            self.features.columns = FeatureColumns(tables, normalizations)


def group_campaigns(campaigns: Iterable[Campaign]) -> list[list[Campaign]]:
    """Group `campaigns` by conversion type and window. Each group can share a dataset."""
    groups = defaultdict(list)
    for campaign in campaigns:
        groups[campaign.event_type, campaign.window_days].append(campaign)
    return list(groups.values())


def _select_auxiliary_campaigns(snapshot: Snapshot, campaigns: Sequence[Campaign], before: date) -> list[Campaign]:
    """Return campaigns for other items that converted before the day `before`, at log-spaced popularity ranks."""
    event_type = campaigns[0].event_type
    query = format_sql_literals(
        "SELECT item FROM tb.activity WHERE event_type = {event_type} AND last_day - length(days) + 1 < {before} "
        'GROUP BY item HAVING count(*) >= {min_users} ORDER BY count(*) DESC, item COLLATE "C" LIMIT 3000',
        event_type=event_type,
        before=before,
        min_users=MIN_AUXILIARY_USERS,
    )
    campaign_items = {campaign.items for campaign in campaigns}
    items = [item for item in snapshot.fetch_table(query)["item"].to_pylist() if (item,) not in campaign_items]
    count = min(len(items), max(0, MAX_AUXILIARY_CAMPAIGNS - len(campaigns) // 2))
    offset = 10  # Without it, most values would round to the first few ranks.
    ranks = np.geomspace(offset, len(items) + offset, count, endpoint=False) - offset
    return [
        Campaign("", event_type, (items[rank],), window_days=campaigns[0].window_days)
        for rank in np.unique(ranks.round().astype(int))
        if rank < len(items)
    ]


def _shuffle_labels(examples: Examples, rng: np.random.Generator) -> Examples:
    order = rng.permutation(len(examples))
    return Examples(examples.rows, examples.labels[order], examples.weights[order])


def read_dataset(
    data_source: DataSource,
    campaigns: Sequence[Campaign],
    period: TrainingPeriod,
    *,
    split_method: SplitMethod,
    seed: int,
    add_auxiliary_campaigns: bool = False,
    shuffle_labels: bool = False,
    uses_moments: bool = False,
) -> Dataset:
    """Return the examples and the split of one group from `group_campaigns`, with no features loaded."""
    label_days = count_label_days(campaigns[0].window_days) if uses_moments else campaigns[0].window_days
    rng = np.random.default_rng(seed)
    users = data_source.users
    with track_progress("Building examples"), data_source.exported_snapshot.open_snapshot() as snapshot:
        cutoffs = (
            choose_timed_cutoffs(snapshot, campaigns, period) if uses_moments else period.choose_cutoffs(label_days)
        )
        auxiliary_campaigns = []
        if add_auxiliary_campaigns:
            # The test days begin after the middle cut-off, so they do not leak into the selection.
            middle_cutoff = from_day_number(cutoffs[len(cutoffs) // 2])
            auxiliary_campaigns = _select_auxiliary_campaigns(snapshot, campaigns, middle_cutoff)
        arguments = (snapshot, users, data_source.pairs, campaigns, auxiliary_campaigns, cutoffs, rng)
        if uses_moments:
            rows, times, examples, moments_per_conversion = build_moment_examples(*arguments)
        else:
            rows, examples = build_examples(*arguments)
            times, moments_per_conversion = None, {}
    if shuffle_labels:
        examples = [_shuffle_labels(campaign_examples, rng) for campaign_examples in examples]
    split = split_rows(rows, rng.random(len(users)), cutoffs, label_days, split_method)
    train_end = rows.days[split.train].max(initial=cutoffs[0]) + label_days
    return Dataset(
        campaigns=campaigns,
        auxiliary_campaigns=auxiliary_campaigns,
        examples=examples,
        user_count=len(users),
        pairs=data_source.pairs,
        rows=rows,
        cutoffs=cutoffs,
        split=split,
        event_types=select_event_types(data_source, campaigns[0].event_type, train_end),
        seed=seed,
        known_at=data_source.known_at,
        times=times,
        moments_per_conversion=moments_per_conversion,
    )
