"""Scores users with the stored models, one chunk at a time, and publishes the scores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date

import numpy as np
import pandas as pd

from tbstore.db.connection import Connection, Transaction
from tbstore.db.queries.targeting import scores as score_queries
from tbstore.db.queries.targeting.inputs import CampaignScope, replace_scopes, replace_statistics
from tbstore.features.encoding import Fingerprints
from tbstore.features.formulas import Parameters
from tbstore.features.refresh import require_published_day
from tbstore.features.users import UserDays
from tbstore.learning.parallel import get_worker_count, map_parallel
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.batches import FeatureBatch, FeatureSet
from tbstore.targeting.datasets.data_source import Chunk, DataSource, open_data_source
from tbstore.targeting.datasets.feature_columns import FeatureColumns, read_chunk_features
from tbstore.targeting.datasets.inputs import InputReader, InputTable, find_parent_category
from tbstore.targeting.datasets.view_inputs import Population, ViewInputTable, read_view_inputs
from tbstore.targeting.models.paper import PaperModel
from tbstore.targeting.models.registry import CampaignModel, list_model_inputs, load_models
from tbstore.utils.days import to_day_number
from tbstore.utils.progress import ProgressCallback, format_count, track_progress


class Scorer:
    """Applies `models` to chunks of users as of `day`. Models that need the same features share one read of them."""

    def __init__(self, data_source: DataSource, models: Sequence[CampaignModel], day: date) -> None:
        self._models = models
        self._pairs = data_source.pairs
        self._day = day
        # Both group indices into `models`.
        self._paper_groups: dict[Parameters, dict[int, PaperModel]] = defaultdict(dict)
        input_groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for model_index, model in enumerate(models):
            if isinstance(model.model, PaperModel):
                self._paper_groups[model.feature_parameters][model_index] = model.model
            else:
                input_groups[model.event_types].append(model_index)

        self._input_readers: list[tuple[InputReader, list[int]]] = []
        if len(data_source.users):  # Item statistics need a sample of users.
            for event_types, model_indices in input_groups.items():
                campaigns = [models[model_index].campaign for model_index in model_indices]
                reader = InputReader(data_source, campaigns, event_types, np.array([to_day_number(day)]))
                self._input_readers.append((reader, model_indices))

    def publish_inputs(self, transaction: Transaction) -> None:
        """Store what tb.campaign_inputs needs to give the inputs of these models."""
        scopes = [
            CampaignScope(
                campaign=model.campaign.name,
                conversion_type=model.campaign.event_type,
                items=list(model.campaign.items),
                category=model.campaign.category,
                parent_category=find_parent_category(model.campaign, self._pairs),
                is_exposed=model.campaign.exposure_type is not None,
                event_types=list(model.event_types),
            )
            for model in self._models
        ]
        replace_scopes(transaction, scopes)
        statistics_rows = [row for reader, _ in self._input_readers for row in reader.list_statistics_rows()]
        replace_statistics(transaction, statistics_rows, self._day, self._day)

    def _read_view_inputs(self, chunk: Chunk, models: Sequence[CampaignModel]) -> ViewInputTable:
        fingerprints: Fingerprints = defaultdict(dict)
        for model in models:
            for view_name, columns in model.settings.get("declared_features", {}).items():
                fingerprints[view_name] |= columns
        if not fingerprints:
            return ViewInputTable()
        input_ids = {input_id for model in models for input_id in list_model_inputs(model.model)}
        campaigns = [model.campaign for model in models]
        rows_by_campaign = [np.arange(len(chunk.rows))] * len(models)
        population = Population(chunk.users, self._pairs, chunk.rows, campaigns, rows_by_campaign)
        with chunk.exported_snapshot.open_snapshot() as snapshot:
            return read_view_inputs(snapshot, fingerprints, input_ids, population)

    def _iter_feature_sets(self, chunk: Chunk) -> Iterator[tuple[FeatureSet, list[int]]]:
        """Yield each feature set of `chunk`, with the indices of the models that use it."""
        for reader, model_indices in self._input_readers:
            inputs = InputTable(reader, [reader.read_chunk(chunk)])
            view_inputs = self._read_view_inputs(chunk, [self._models[index] for index in model_indices])
            yield FeatureSet(inputs=inputs, view_inputs=view_inputs), model_indices
        for parameters, paper_models in self._paper_groups.items():
            # "frequency" keeps the list nonempty if no model has a nonzero weight.
            features = sorted({"frequency"}.union(*(model.weights for model in paper_models.values())))
            table = read_chunk_features(self._pairs, features, parameters, chunk)
            normalizations = {model.is_normalized for model in paper_models.values()}
            yield FeatureSet(columns=FeatureColumns([table], normalizations)), list(paper_models)

    def iter_batches(self, chunk: Chunk) -> Iterator[tuple[int, FeatureBatch]]:
        """Yield each model's index, and its features for all rows of `chunk`."""
        for features, model_indices in self._iter_feature_sets(chunk):
            for campaign_index, model_index in enumerate(model_indices):
                yield model_index, FeatureBatch(features, campaign_index, np.arange(len(chunk.rows)))

    def score_chunk(self, chunk: Chunk) -> np.ndarray:
        """Return probabilities of shape (n_rows, n_models)."""
        scores = np.empty((len(chunk.rows), len(self._models)), order="F")
        for model_index, batch in self.iter_batches(chunk):
            scores[:, model_index] = self._models[model_index].predict_probabilities(batch)
        return scores


def build_day_chunks(data_source: DataSource, user_indices: np.ndarray, day: date) -> list[Chunk]:
    return data_source.split_into_chunks(UserDays(user_indices, np.full(len(user_indices), to_day_number(day))))


def _score_all_users(
    data_source: DataSource,
    scorer: Scorer,
    day: date,
    report_progress: ProgressCallback = lambda share: None,
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Yield each chunk with its scores. Only one chunk for each worker is scored at a time, which bounds memory."""
    chunks = build_day_chunks(data_source.sort_by_key(), np.arange(len(data_source.users)), day)
    worker_count = get_worker_count()
    for start in range(0, len(chunks), worker_count):
        chunk_batch = chunks[start : start + worker_count]
        yield from zip(chunk_batch, map_parallel(scorer.score_chunk, chunk_batch), strict=True)
        report_progress((start + len(chunk_batch)) / len(chunks))


def predict_probabilities(connection: Connection, campaigns: Sequence[Campaign], as_of: date | None) -> pd.DataFrame:
    """Return scores by user and campaign as of `as_of`, which defaults to the published day. Nothing is stored."""
    names = [campaign.name for campaign in campaigns]
    models = load_models(connection, names)
    day = as_of or require_published_day(connection)
    with open_data_source(connection, day) as data_source:
        user_ids = [data_source.users.ids[:0]]
        scores = [np.empty((0, len(models)))]
        for chunk, chunk_scores in _score_all_users(data_source, Scorer(data_source, models, day), day):
            user_ids.append(chunk.users.ids)
            scores.append(chunk_scores)
    index = pd.Index(np.concatenate(user_ids), name="user_id")
    return pd.DataFrame(np.concatenate(scores), index, names).sort_index()


def publish_scores(transaction: Transaction, is_fresh_by_campaign: dict[str, bool]) -> int:
    """Write the scores of at least the stale campaigns, and return how many campaigns were scored.

    `transaction` must hold the write lock, and `is_fresh_by_campaign` must have every trained campaign.
    """
    as_of, is_outdated = score_queries.read_publication(transaction)
    if as_of is None:
        score_queries.delete_scores_and_slots(transaction)
        return 0
    # Append to the stored arrays, unless the set of users may have changed or most slots are stale.
    slot_count = score_queries.count_slots(transaction)
    append = not is_outdated and 0 < slot_count <= 2 * sum(is_fresh_by_campaign.values())
    names = [name for name, is_fresh in is_fresh_by_campaign.items() if not (append and is_fresh)]
    models = load_models(transaction, names)

    with (
        track_progress(f"Scoring {format_count(len(models), 'campaign')}") as report_progress,
        open_data_source(transaction, as_of) as data_source,
    ):
        scorer = Scorer(data_source, models, as_of)
        scored_chunks = _score_all_users(data_source, scorer, as_of, report_progress)
        batches = ((chunk.users.keys, scores) for chunk, scores in scored_chunks)
        score_queries.write_scores(transaction, batches, append=append)
    scorer.publish_inputs(transaction)
    first_slot = slot_count + 1 if append else 1
    slots = [
        score_queries.ScoreSlot(model.campaign.name, slot, model.model_id)
        for slot, model in enumerate(models, start=first_slot)
    ]
    score_queries.upsert_slots(transaction, slots)
    return len(models)
