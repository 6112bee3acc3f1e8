"""Computes the inputs that have the same meaning for every campaign, so that one model can learn from all campaigns.

They are defined in tbstore.db.compiler.model_inputs. This evaluates them in bulk, and tb.campaign_inputs_at in SQL.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from threadpoolctl import threadpool_limits

from tbstore.db.compiler.model_inputs import (
    ANY_CONVERSION,
    ANY_ITEM,
    CAMPAIGN_CATEGORY,
    CAMPAIGN_EXPRESSIONS,
    CAMPAIGN_ITEMS,
    CONVERSION,
    INTEREST_EXPRESSIONS,
    LONG_TERM_INTEREST,
    RECENT_INTEREST,
    RELATION_EXPRESSIONS,
    RELATION_LABELS,
    STATISTIC_LABELS,
    USER_EXPRESSIONS,
    WEEKDAY_LABELS,
)
from tbstore.db.queries.targeting.inputs import StatisticsRow
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.data_source import Chunk, DataSource
from tbstore.targeting.datasets.expressions import evaluate_expressions
from tbstore.targeting.datasets.input_ids import build_summary_ids
from tbstore.targeting.datasets.item_statistics import (
    RELATION_COUNT,
    STATISTICS_LOOKBACK_DAYS,
    CampaignStatistics,
    ItemStatistics,
)
from tbstore.targeting.datasets.timelines import (
    DAYS_SINCE_LAST,
    EMPTY_SUMMARY,
    ENTRY_BATCH_SIZE,
    SUMMARY_COLUMNS,
    Summaries,
    Timelines,
    read_timelines,
)
from tbstore.utils.arrays import split_into_batches
from tbstore.utils.days import from_day_number
from tbstore.utils.progress import ProgressCallback

DAYS_PER_WEEK = 7

# The scope of a summary, and its event type or None for any.
SummaryKey = tuple[str, str | None]
# An array of shape (n_rows,) for each input id.
InputColumns = dict[str, np.ndarray]


class ChunkInputs(NamedTuple):
    rows: UserDays
    group_summaries: list[Summaries]
    interests: sparse.csr_array | None  # See `InputReader._build_interests`.


def _build_membership(groups: Sequence[np.ndarray], pair_count: int) -> sparse.csr_array:
    """Return a (n_pairs, n_groups) indicator matrix from the pair indices of each group."""
    group_indices = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    ones = np.ones(len(group_indices), np.int8)
    return sparse.csr_array((ones, (np.concatenate(groups), group_indices)), (pair_count, len(groups)))


def find_parent_category(campaign: Campaign, pairs: Pairs) -> str | None:
    """Return the parent of the campaign's category, or the most frequent category of its items."""
    if campaign.category is not None:
        return campaign.category.rpartition(" > ")[0] or None
    categories = pairs.catalogue["category"].reindex(list(campaign.items)).dropna()
    return categories.mode()[0] if len(categories) else None


class InputReader:
    """Reads the data from which `InputTable` computes the inputs of `campaigns`.

    Args:
        data_source: The snapshot to read.
        campaigns: Campaigns with the same conversion type.
        event_types: The types to summarize, starting with the conversion type.
        statistics_days: Ascending day numbers. A row uses the item statistics of the last one up to its day.
            If it is empty, only the inputs that the baseline uses are valid.
        report_progress: Called after each of `statistics_days`.
    """

    def __init__(
        self,
        data_source: DataSource,
        campaigns: Sequence[Campaign],
        event_types: Sequence[str],
        statistics_days: np.ndarray,
        report_progress: ProgressCallback = lambda share: None,
    ) -> None:
        self.campaigns = campaigns
        self.event_types = event_types
        self.statistics_days = statistics_days
        self._pairs = data_source.pairs
        self._known_at = data_source.known_at

        # A group is a set of pairs. It is summarized once, however many campaigns use it.
        self._group_indices: dict[tuple[tuple[str, ...], str | None, str | None], int] = {}
        self.user_groups: dict[SummaryKey, int] = {
            (ANY_ITEM, event_type): self._register_group((), None, event_type) for event_type in [None, *event_types]
        }
        self.campaign_groups = [self._register_campaign_groups(campaign) for campaign in campaigns]
        group_pairs = [self._pairs.select_indices(*group) for group in self._group_indices]
        self._membership = _build_membership(group_pairs, len(self._pairs))

        # By statistics day, and then by campaign.
        self.statistics = self._compute_statistics(data_source, report_progress) if len(statistics_days) else []

    def _register_group(self, items: tuple[str, ...], category: str | None, event_type: str | None) -> int:
        return self._group_indices.setdefault((items, category, event_type), len(self._group_indices))

    def _register_campaign_groups(self, campaign: Campaign) -> dict[SummaryKey, int | None]:
        groups: dict[SummaryKey, int | None] = {
            (CAMPAIGN_ITEMS, event_type): self._register_group(campaign.items, campaign.category, event_type)
            for event_type in self.event_types
        }
        category = find_parent_category(campaign, self._pairs)
        groups[CAMPAIGN_CATEGORY, None] = None if category is None else self._register_group((), category, None)
        return groups

    def _compute_statistics(
        self, data_source: DataSource, report_progress: ProgressCallback
    ) -> list[list[CampaignStatistics]]:
        pairs = self._pairs
        days = self.statistics_days
        user_indices = data_source.sample_users()
        with data_source.exported_snapshot.open_snapshot() as snapshot:
            sample = read_timelines(
                snapshot, data_source.users, pairs, user_indices, days[0], days[-1], STATISTICS_LOOKBACK_DAYS
            )
        conversion_pairs = [pairs.select_indices(c.items, c.category, c.event_type) for c in self.campaigns]
        # A campaign's items are not related to themselves. In a campaign for any item, only conversions are excluded.
        excluded_pairs = [
            pairs.select_indices(c.items, c.category, None if c.items or c.category else c.event_type)
            for c in self.campaigns
        ]
        item_statistics = ItemStatistics(sample, _build_membership(conversion_pairs, len(pairs)), excluded_pairs)
        statistics = []
        # The matrices are small, so on a busy machine the overhead of BLAS threads exceeds their gain.
        with threadpool_limits(1, "blas"):
            for day in days:
                statistics.append(item_statistics.compute_statistics(day))
                report_progress(len(statistics) / len(days))
        return statistics

    def list_statistics_rows(self) -> list[StatisticsRow]:
        """Return `statistics` in their stored form, without those of auxiliary campaigns, which have no name."""
        pair_keys = self._pairs.table["pair_key"].to_numpy(np.int32)
        return [
            StatisticsRow(
                campaign.name,
                from_day_number(day),
                self._known_at,
                statistics.values,
                pair_keys[statistics.related_pairs],
                statistics.relation_weights,
            )
            for day, by_campaign in zip(self.statistics_days, self.statistics, strict=True)
            for campaign, statistics in zip(self.campaigns, by_campaign, strict=True)
            if campaign.name
        ]

    def read_chunk(self, chunk: Chunk) -> ChunkInputs:
        rows = chunk.rows
        user_indices = np.arange(len(chunk.users))
        with chunk.exported_snapshot.open_snapshot() as snapshot:
            timelines = read_timelines(
                snapshot, chunk.users, self._pairs, user_indices, rows.days.min(), rows.days.max()
            )
            if self.statistics:
                timelines = timelines.with_amounts(snapshot, chunk, self._pairs)
        group_summaries = list(timelines.group_keys(self._membership).iter_summaries(rows))
        interests = self._build_interests(replace(timelines, amounts=None), rows) if self.statistics else None
        return ChunkInputs(rows, group_summaries, interests)

    def _build_interests(self, timelines: Timelines, rows: UserDays) -> sparse.csr_array:
        """Return the square roots of decayed active days, of shape (n_rows, n_pairs).

        The real part is the long-term interest and the imaginary part the recent one, so they share one sparse index.
        """
        values = [np.empty(0, np.complex64)]
        pair_indices = [np.empty(0, np.int32)]
        row_sizes = np.zeros(len(rows) + 1, np.int32)  # Shifted by one, so that the cumulative sum starts at 0.
        for batch in timelines.iter_summaries(rows):
            long_term = np.sqrt(batch.values[:, SUMMARY_COLUMNS[LONG_TERM_INTEREST]])
            recent = np.sqrt(batch.values[:, SUMMARY_COLUMNS[RECENT_INTEREST]])
            values.append(long_term + 1j * recent)
            pair_indices.append(batch.keys)
            row_sizes += np.bincount(batch.rows + 1, minlength=len(row_sizes)).astype(np.int32)
        indptr = np.cumsum(row_sizes, dtype=np.int32)
        shape = (len(rows), len(self._pairs))
        return sparse.csr_array((np.concatenate(values), np.concatenate(pair_indices), indptr), shape)


def _concatenate_summaries(chunks: Sequence[ChunkInputs]) -> Summaries:
    """Return the group summaries of consecutive `chunks`, with row indices that count from the first chunk."""
    rows = [np.empty(0, np.int32)]
    keys = [np.empty(0, np.int32)]
    values = [np.empty((0, len(EMPTY_SUMMARY)), np.float32)]
    row_offset = 0
    for chunk in chunks:
        for batch in chunk.group_summaries:
            rows.append(batch.rows + np.int32(row_offset))
            keys.append(batch.keys)
            values.append(batch.values)
        row_offset += len(chunk.rows)
    return Summaries(np.concatenate(rows), np.concatenate(keys), np.concatenate(values))


class InputTable:
    """The inputs of the rows of consecutive chunks. They are stored sparse, and made dense for a campaign on demand."""

    def __init__(self, reader: InputReader, chunks: Sequence[ChunkInputs]) -> None:
        self.statistics = reader.statistics
        self._campaigns = reader.campaigns
        self._campaign_groups = reader.campaign_groups
        self._conversion_type = reader.event_types[0]
        self._summaries = _concatenate_summaries(chunks)
        self._summary_indices_by_group = pd.Series(self._summaries.keys).groupby(self._summaries.keys).indices
        days = np.concatenate([chunk.rows.days for chunk in chunks])
        self._weekdays = days % DAYS_PER_WEEK

        all_rows = np.arange(len(days))
        summaries = {key: self._build_dense_summary(group, all_rows) for key, group in reader.user_groups.items()}
        self._any_event = summaries[ANY_ITEM, None]
        self._any_conversion = summaries[ANY_ITEM, self._conversion_type]
        # The inputs that do not depend on the campaign.
        self._user_columns = _split_summaries(summaries)
        operands = _split_summaries({(ANY_CONVERSION, None): self._any_conversion})
        self._user_columns |= evaluate_expressions(USER_EXPRESSIONS, self._user_columns | operands)

        if self.statistics:
            self._interests = sparse.vstack([chunk.interests for chunk in chunks], format="csr")
            self._statistics_indices = np.searchsorted(reader.statistics_days, days, "right") - 1  # (n_rows,)
            breadth = self._interests.real.sum(axis=1).astype(np.float32)
            self._user_columns["interest_breadth"] = breadth
            self._user_columns["interest_count"] = np.diff(self._interests.indptr).astype(np.float32)
            self._user_columns |= evaluate_expressions(INTEREST_EXPRESSIONS, self._user_columns)

    @property
    def days_since_last_event(self) -> np.ndarray:
        """Shape (n_rows,)."""
        return self._any_event[DAYS_SINCE_LAST]

    def list_input_ids(self) -> list[str]:
        """Return the ids in column order. They are the same for all campaigns with the same window."""
        return list(self.build_columns(0, np.arange(0)))

    def build_columns(self, campaign_index: int, rows: np.ndarray) -> InputColumns:
        """Return the inputs of one campaign for the ascending row indices `rows`."""
        rows = rows.astype(np.intp)  # Otherwise each `take` would convert them.
        campaign = self._campaigns[campaign_index]
        groups = self._campaign_groups[campaign_index]
        summaries = {key: self._build_dense_summary(group, rows) for key, group in groups.items()}
        columns = _split_summaries(summaries)
        columns |= {input_id: values.take(rows) for input_id, values in self._user_columns.items()}

        operands = _split_summaries(
            {
                (CONVERSION, None): summaries[CAMPAIGN_ITEMS, self._conversion_type],
                (ANY_CONVERSION, None): self._any_conversion.take(rows, axis=1),
            }
        )
        columns |= evaluate_expressions(CAMPAIGN_EXPRESSIONS, columns | operands)
        columns["is_exposed"] = np.full(len(rows), campaign.exposure_type is not None, np.float32)
        if campaign.window_days < DAYS_PER_WEEK:
            for weekday, input_id in enumerate(WEEKDAY_LABELS):
                columns[input_id] = (self._weekdays[rows] == weekday).astype(np.float32)
        if self.statistics:
            columns |= self._build_statistics_columns(campaign_index, rows)
        return columns

    def _build_dense_summary(self, group: int | None, rows: np.ndarray) -> np.ndarray:
        """Return the summaries of `group` for the ascending `rows`, of shape (n_summary_columns, n_rows)."""
        dense = np.repeat(EMPTY_SUMMARY[:, None], len(rows), axis=1)
        summary_indices = self._summary_indices_by_group.get(group)
        if len(rows) and summary_indices is not None:
            summary_rows = self._summaries.rows[summary_indices]
            positions = np.searchsorted(rows, summary_rows).clip(max=len(rows) - 1)
            is_requested = rows[positions] == summary_rows
            dense[:, positions[is_requested]] = self._summaries.values[summary_indices[is_requested]].T
        return dense

    def _build_statistics_columns(self, campaign_index: int, rows: np.ndarray) -> InputColumns:
        statistics = [by_campaign[campaign_index] for by_campaign in self.statistics]
        values_by_day = np.column_stack([day.values for day in statistics])  # (n_statistics, n_days)
        values_by_row = values_by_day.take(self._statistics_indices[rows], axis=1)
        columns = dict(zip(STATISTIC_LABELS, values_by_row, strict=True))

        related_interests = self._sum_related_interests(statistics, rows)
        operands = {"interest_breadth": self._user_columns["interest_breadth"][rows]}
        for relation, interest in zip(RELATION_LABELS, related_interests.T, strict=True):
            columns[f"{relation}_interest_long_term"] = interest.real
            columns[f"{relation}_interest_recent"] = interest.imag
            columns |= evaluate_expressions(RELATION_EXPRESSIONS[relation], columns | operands)
        return columns

    def _sum_related_interests(self, statistics: Sequence[CampaignStatistics], rows: np.ndarray) -> np.ndarray:
        """Return each row's interests times the relation weights of its day, of shape (n_rows, RELATION_COUNT)."""
        pair_count = self._interests.shape[1]
        # The weights of all days are stacked, after a row of zeros for unrelated pairs, so one product covers all days.
        zero_row = np.zeros((1, RELATION_COUNT), np.float32)
        weights = np.concatenate([zero_row, *(day.relation_weights for day in statistics)])
        weight_days = np.repeat(np.arange(len(statistics)), [len(day.related_pairs) for day in statistics])
        weight_pairs = np.concatenate([day.related_pairs for day in statistics])
        weight_index_table = np.zeros((len(statistics), pair_count), np.int32)
        weight_index_table[weight_days, weight_pairs] = np.arange(1, len(weights))

        table_offsets = self._statistics_indices[rows] * pair_count  # (n_rows,) into the flattened table
        sums = np.empty((len(rows), RELATION_COUNT), np.complex64)
        for batch in split_into_batches(np.diff(self._interests.indptr).take(rows), ENTRY_BATCH_SIZE):
            interests = self._interests[rows[batch]]
            entry_offsets = np.repeat(table_offsets[batch], np.diff(interests.indptr))
            weight_indices = weight_index_table.take(entry_offsets + interests.indices)
            shape = (interests.shape[0], len(weights))
            sums[batch] = sparse.csr_array((interests.data, weight_indices, interests.indptr), shape) @ weights
        return sums


def _split_summaries(summaries: dict[SummaryKey, np.ndarray]) -> InputColumns:
    """Return an input for each column of each summary, which has shape (n_summary_columns, n_rows)."""
    columns: InputColumns = {}
    for (scope, event_type), summary in summaries.items():
        columns.update(zip(build_summary_ids(scope, event_type), summary, strict=True))
    return columns
