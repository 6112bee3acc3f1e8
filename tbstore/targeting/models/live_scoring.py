"""Scores users on request with a campaign's published model: at the moment of the request, or at earlier times."""

from collections.abc import Sequence
from datetime import date, datetime
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from tbstore.db.connection import Connection, connect_to_url, resolve_url
from tbstore.db.database import Database
from tbstore.db.errors import translate_database_errors
from tbstore.db.snapshot import Snapshot
from tbstore.errors import ServerError, TbstoreError, TrainingError
from tbstore.features.formulas import Parameters
from tbstore.features.offline.reader import OfflineRead
from tbstore.features.online.plan import KeyColumns, LookupRequest, LookupResult, Row, Statement, ViewLookup
from tbstore.features.online.reader import OnlineReader
from tbstore.features.times import convert_to_days, parse_times
from tbstore.features.views.catalogue import read_declared_views
from tbstore.features.views.targeting import LIVE_SCORE_VIEW, USER_PRESENCE_VIEW
from tbstore.targeting.models.live_inputs import DenseInputs, InputRead, PaperInputs, build_schema
from tbstore.targeting.models.paper import PaperModel
from tbstore.targeting.models.registry import load_model_version

MAX_READ_ATTEMPTS = 5
MAX_CACHED_MODELS = 256
MAX_CACHED_STORES = 4
OFFLINE_BATCH_SIZE = 5000

_SELECT_MODEL_STATE = """
SELECT
    m.model_version, m.trained_at, m.is_outdated,
    (SELECT i.category FROM tb.campaigns AS c JOIN tb.items AS i ON i.item = c.items[1] WHERE c.campaign = m.campaign),
    s.decay, s.period_days, s.history_days
FROM tb.published_models AS m CROSS JOIN tb.settings AS s WHERE m.campaign = {}
"""
_PRESENCE_READ = InputRead(ViewLookup(USER_PRESENCE_VIEW, []), {})


class LiveScore(NamedTuple):
    """A row of the view live_score."""

    score: float
    model_version: int
    as_of: str  # ISO 8601, in UTC.


class ModelState(NamedTuple):
    """Everything in the store that determines how a campaign is scored. It is the key of the cached models."""

    version: int
    trained_at: datetime  # A removed campaign's versions start again from 1.
    is_outdated: bool
    item_category: str | None  # Of the campaign's first item.
    decay: float
    period_days: int
    history_days: int


class NoModelError(TrainingError):
    """The campaign has no published model that can score."""


class _ModelStateLookup:
    """A lookup with one campaign as its key, whose row is a ModelState."""

    is_sharded_by_user = False

    def build_statement(self, keys: KeyColumns, user_keys: list[int] | None) -> Statement:
        return _SELECT_MODEL_STATE.format("$1::text").encode(), keys[0]

    def get_published_day(self, row: Row) -> None:
        return None


def _require_model_state(campaign: str, row: Row | None) -> ModelState:
    if row is None:
        raise NoModelError(
            f"The campaign {campaign!r} has no published model. Run `tbstore train`, or `tbstore refresh` if it has "
            "been trained."
        )
    state = ModelState(*row)
    if state.is_outdated:
        raise NoModelError(
            f"The model of {campaign!r} reads features that were changed or dropped. Run `tbstore train`."
        )
    return state


class LiveModel:
    """A loaded model, with the reads that it needs. The first of `reads` tells whether a user is known."""

    def __init__(self, connection: Connection, campaign: str, state: ModelState) -> None:
        model = load_model_version(connection, campaign, state.version)
        self.model = model
        self.state = state
        self.inputs: PaperInputs | DenseInputs
        if isinstance(model.model, PaperModel):
            if model.feature_parameters != Parameters(state.decay, state.period_days, state.history_days):
                raise TrainingError(
                    f"The model of {campaign!r} reads the published features, whose decay, period_days or "
                    "history_days have changed since its training. Run `tbstore train`."
                )
            self.inputs = PaperInputs(model.model)
        else:
            self.inputs = DenseInputs(model, read_declared_views(connection), state.item_category)
        self.reads = [_PRESENCE_READ, *self.inputs.reads]

    @cached_property
    def first_day(self) -> date:
        """The first day that is later than all of the model's labels."""
        return date.fromisoformat(self.model.settings["trained_before"])

    def compute_scores(self, results: Sequence[LookupResult]) -> list[LiveScore | None]:
        """Return each user's score from the `results` of `reads`, or None for an unknown user."""
        presence_rows, *input_results = results
        batch, is_complete = self.inputs.build_batch(input_results)
        probabilities = self.model.predict_probabilities(batch).tolist()
        return [
            LiveScore(probability, self.state.version, row[0]) if row and has_inputs else None
            for probability, row, has_inputs in zip(probabilities, presence_rows, is_complete, strict=True)
        ]


class LiveScorer:
    """Scores normalized user ids in the store `db`, a URL or a directory. It is thread-safe."""

    def __init__(self, db: str) -> None:
        self._db = db
        self._reader = OnlineReader(db)
        self._load_cached_model = lru_cache(MAX_CACHED_MODELS)(self._load_model)

    def _load_model(self, campaign: str, state: ModelState) -> LiveModel:
        with connect_to_url(resolve_url(self._db)) as connection:
            return LiveModel(connection, campaign, state)

    def score_now(self, campaign: str, user_ids: list[str]) -> list[LiveScore | None]:
        """Return the score of each of `user_ids` from one snapshot, with every event whose push has returned."""
        state_request: LookupRequest = (_ModelStateLookup(), [[campaign]])
        with translate_database_errors():
            [[state_row]] = self._reader.read_rows([state_request])
            for _ in range(MAX_READ_ATTEMPTS):
                model = self._load_cached_model(campaign, _require_model_state(campaign, state_row))
                if not user_ids:
                    return []
                requests = [(read.lookup, read.build_keys(user_ids)) for read in model.reads]
                # The inputs are valid only for the model that is published in their snapshot.
                [state_row], *results = self._reader.read_rows([state_request, *requests])
                if state_row == model.state:
                    return model.compute_scores(results)
        raise ServerError(f"The model of {campaign!r} changed during each of {MAX_READ_ATTEMPTS} reads. Try again.")


def load_current_model(url: str, campaign: str) -> LiveModel:
    """Return the published model, uncached: an offline read depends on the current version of each view."""
    with translate_database_errors(), connect_to_url(url) as connection:
        row = connection.execute(_SELECT_MODEL_STATE.format("%s"), [campaign]).fetchone()
        return LiveModel(connection, campaign, _require_model_state(campaign, row))


@lru_cache(MAX_CACHED_STORES)
def get_live_scorer(db: str) -> LiveScorer:
    """Return the process's scorer for `db`, which keeps its connections and models between requests."""
    return LiveScorer(db)


def _read_store_zone(snapshot: Snapshot) -> str:
    return snapshot.fetch_table("SELECT timezone FROM tb.settings")[0][0].as_py()


def read_past_inputs(
    snapshot: Snapshot, read: InputRead, user_ids: list[str], times: pd.Series, *, uses_known_at: bool = False
) -> LookupResult:
    """Return the rows that `read` would have got online at the UTC `times`."""
    fields = [*read.lookup.fields, "as_of"]
    offline_read = OfflineRead(read.lookup.view, fields, uses_known_at)
    key_columns = [pd.Series(column, dtype=object) for column in read.build_keys(user_ids)]
    request = offline_read.build_request(snapshot, key_columns, times)
    table = offline_read.fetch_rows(snapshot, request, build_schema(offline_read.view, fields))
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return [None if row[-1] is None else row for row in rows]


def score_past_times(
    snapshot: Snapshot, model: LiveModel, user_ids: list[str], times: pd.Series, *, uses_known_at: bool = False
) -> list[LiveScore | None]:
    """Return the score of each of `user_ids` at its UTC time, or None if the model has labels from after that time.

    With `uses_known_at`, the model and the events must have been in the store by then.
    """
    is_valid = convert_to_days(times, _read_store_zone(snapshot)) >= np.datetime64(model.first_day)
    if uses_known_at:
        is_valid &= (times >= model.state.trained_at).to_numpy()
    valid_indices = np.flatnonzero(is_valid)
    scores: list[LiveScore | None] = [None] * len(user_ids)
    for start in range(0, len(valid_indices), OFFLINE_BATCH_SIZE):
        indices = valid_indices[start : start + OFFLINE_BATCH_SIZE]
        batch_ids = [user_ids[index] for index in indices]
        results = [
            read_past_inputs(snapshot, read, batch_ids, times.iloc[indices], uses_known_at=uses_known_at)
            for read in model.reads
        ]
        for index, score in zip(indices, model.compute_scores(results), strict=True):
            scores[index] = score
    return scores


def score_users(
    database: Database, name: str, user_ids: Sequence[object], at: datetime | str | None
) -> dict[str, float]:
    """Return the score of each known one of `user_ids`, now or at the time `at`."""
    normalized_ids, [campaign] = LIVE_SCORE_VIEW.normalize_keys([user_ids, [name]])
    if at is None:
        scores = get_live_scorer(database.location).score_now(campaign, normalized_ids)
    else:
        model = load_current_model(database.url, campaign)
        with database.open_snapshot() as snapshot:
            store_zone = _read_store_zone(snapshot)
            time = parse_times(pd.Series([at], name="at"), store_zone)
            if not convert_to_days(time, store_zone)[0] >= np.datetime64(model.first_day):
                raise TbstoreError(
                    f"at must be on {model.first_day} or later, because the model of {campaign!r} was trained on "
                    f"the days before; got {at!r}."
                )
            scores = score_past_times(snapshot, model, normalized_ids, time.repeat(len(normalized_ids)))
    return {user_id: score.score for user_id, score in zip(normalized_ids, scores, strict=True) if score}
