"""The feature selection of Aly et al.: the union of each campaign's top k columns by mutual information."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tbstore.learning.parallel import map_parallel
from tbstore.targeting.datasets.examples import Examples
from tbstore.targeting.datasets.feature_columns import Column, FeatureColumns
from tbstore.utils.arrays import concatenate_ranges

QUANTILE_BIN_COUNT = 4
QUANTILE_SAMPLE_SIZE = 200_000


def _compute_x_log_x(counts: np.ndarray) -> np.ndarray:
    return counts * np.log(np.maximum(counts, 1e-300))  # Several times faster than scipy.special.xlogy.


def _compute_weighted_entropy(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Return the binary entropy of the class weights, times their sum."""
    return _compute_x_log_x(positive + negative) - _compute_x_log_x(positive) - _compute_x_log_x(negative)


def compute_mutual_information(
    positive_counts: np.ndarray, total_counts: np.ndarray, positive_weight: float, total_weight: float
) -> np.ndarray:
    """Return H(label) - H(label | bin) in nats for each column.

    Both arrays have shape (n_bins, ...), with the bins of nonzero values only. The bin of zeros has the remainder of
    `positive_weight` and `total_weight`.
    """
    negative_counts = np.maximum(total_counts - positive_counts, 0)
    nonzero_positive = positive_counts.sum(axis=0)
    nonzero_negative = negative_counts.sum(axis=0)
    zero_positive = np.maximum(positive_weight - nonzero_positive, 0)
    zero_negative = np.maximum(total_weight - positive_weight - nonzero_negative, 0)
    positive = nonzero_positive + zero_positive
    negative = nonzero_negative + zero_negative

    label_entropy = _compute_weighted_entropy(positive, negative)
    zero_bin_entropy = _compute_weighted_entropy(zero_positive, zero_negative)
    nonzero_bin_entropy = _compute_weighted_entropy(positive_counts, negative_counts).sum(axis=0)
    return (label_entropy - zero_bin_entropy - nonzero_bin_entropy) / (positive + negative)


def _assign_bins(values: np.ndarray, is_training: np.ndarray) -> np.ndarray:
    """Return 0 for each zero, and otherwise a 1-based quantile bin. All arrays have shape (n_entries,)."""
    training_values = values.compress(is_training & (values != 0))
    bins = np.ones(len(values), np.uint8)
    if len(training_values):
        sample = training_values[:: 1 + len(training_values) // QUANTILE_SAMPLE_SIZE]
        for edge in np.quantile(np.sort(sample), np.arange(1, QUANTILE_BIN_COUNT) / QUANTILE_BIN_COUNT):
            bins += values > edge
    return bins * (values != 0)


class _RankingTask(NamedTuple):
    positives: Examples
    total_weight: float  # Of the campaign's positives and negatives.
    population_index: int


class _ColumnRanker:
    """Ranks columns for each campaign from its positives and the precomputed bin counts of its population."""

    def __init__(self, columns: FeatureColumns, bins: np.ndarray, populations: Sequence[Examples], top_k: int) -> None:
        """`bins` has shape (n_features, n_entries), in the entry order of `columns`."""
        permutation = columns.build_matrix(np.arange(bins.shape[1], dtype=np.int32)).tocsr()
        self._row_starts = permutation.indptr
        self._entry_subjects = permutation.indices
        self._bins = bins.take(permutation.data, axis=1)
        self._subject_count = len(columns.subjects)
        self._top_k = top_k
        # By population: (n_bins, n_features, n_subjects), and (n_features, n_subjects) by descending frequency.
        self._total_counts = []
        self._subjects_by_frequency = []
        for examples in populations:
            entries, weights = self._find_entries(examples)
            counts = self._count_bins(entries, weights, self._entry_subjects[entries], self._subject_count)
            self._total_counts.append(counts)
            self._subjects_by_frequency.append(np.argsort(-counts.sum(axis=0), kind="stable"))

    def _find_entries(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the entries in the rows of `examples`, and the example weight of each."""
        starts = self._row_starts[examples.rows]
        sizes = self._row_starts[examples.rows + 1] - starts
        return concatenate_ranges(starts, sizes), examples.weights.repeat(sizes)

    def _count_bins(self, entries: np.ndarray, weights: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
        """Return the sum of `weights` with shape (n_bins, n_features, group_count). The arrays are parallel."""
        counts = np.empty((QUANTILE_BIN_COUNT, len(self._bins), group_count))
        for feature_index, bins in enumerate(self._bins):
            cells = bins.take(entries) * np.int64(group_count) + groups
            cell_counts = np.bincount(cells, weights, (QUANTILE_BIN_COUNT + 1) * group_count)
            counts[:, feature_index] = cell_counts.reshape(QUANTILE_BIN_COUNT + 1, group_count)[1:]
        return counts

    def _find_candidate_subjects(self, positive_subjects: np.ndarray, population_index: int) -> np.ndarray:
        """Return the ascending indices of the subjects that can be in the top k.

        A subject that no positive has is informative only by its frequency, so the k most frequent ones suffice.
        """
        is_candidate = np.zeros(self._subject_count, bool)
        is_candidate[positive_subjects] = True
        frequent = self._subjects_by_frequency[population_index][:, : self._top_k + len(positive_subjects)]
        has_no_positive = ~is_candidate.take(frequent)
        is_candidate[frequent[has_no_positive & (has_no_positive.cumsum(axis=1) <= self._top_k)]] = True
        return np.flatnonzero(is_candidate)

    def select_top_columns(self, task: _RankingTask) -> tuple[np.ndarray, np.ndarray]:
        """Return the feature indices and the subject indices of the top k columns."""
        entries, weights = self._find_entries(task.positives)
        positive_subjects = self._entry_subjects.take(entries)
        candidates = self._find_candidate_subjects(positive_subjects, task.population_index)
        entry_candidates = np.searchsorted(candidates, positive_subjects)
        positive_counts = self._count_bins(entries, weights, entry_candidates, len(candidates))
        total_counts = self._total_counts[task.population_index].take(candidates, axis=2)
        information = compute_mutual_information(
            positive_counts, total_counts, task.positives.positive_weight, task.total_weight
        ).ravel()  # (n_features * n_candidates,)

        # Filter before the stable sort, which is slow.
        threshold = np.sort(information)[-self._top_k :].min(initial=np.inf)
        top = np.flatnonzero(information >= threshold)
        top = top[np.argsort(-information[top], kind="stable")[: self._top_k]]
        feature_indices, candidate_indices = np.divmod(top, len(candidates))
        return feature_indices, candidates[candidate_indices]


def select_whitelist(
    columns: FeatureColumns,
    features: Sequence[str],
    is_normalized: bool,
    row_mask: np.ndarray,
    examples_by_campaign: Sequence[Examples],
    population_keys: Sequence[Hashable],
    top_k: int,
) -> list[Column]:
    """Return the union of each campaign's `top_k` columns on the rows in `row_mask`, in the order of `features`.

    Campaigns with equal `population_keys` must sample their examples from the same rows.
    """
    population_indices: dict[Hashable, int] = {}
    populations: list[Examples] = []
    tasks = []
    for examples, key in zip(examples_by_campaign, population_keys, strict=True):
        positives = examples.positives.filter_rows(row_mask)
        if not len(positives):
            continue
        if key not in population_indices:
            population_indices[key] = len(populations)
            populations.append(examples.filter_rows(row_mask))
        total_weight = examples.weights @ row_mask.take(examples.rows)
        tasks.append(_RankingTask(positives, total_weight, population_indices[key]))

    sorted_features = sorted(features)  # Ties are broken by feature name.
    is_training = row_mask.take(columns.entry_rows)
    bins = np.stack([_assign_bins(columns.values[name, is_normalized], is_training) for name in sorted_features])
    ranker = _ColumnRanker(columns, bins, populations, top_k)
    is_selected = np.zeros((len(features), len(columns.subjects)), bool)
    for feature_indices, subject_indices in map_parallel(ranker.select_top_columns, tasks):
        is_selected[feature_indices, subject_indices] = True
    return [
        (feature, subject_index)
        for feature in features
        for subject_index in np.flatnonzero(is_selected[sorted_features.index(feature)]).tolist()
    ]
