"""Attributes one user's score to the model's inputs."""

from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd

from tbstore.db.connection import Connection, fetch_scalar
from tbstore.db.results import QueryResult, Row
from tbstore.errors import TbstoreError
from tbstore.features.refresh import require_published_day
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.data_source import open_data_source
from tbstore.targeting.datasets.input_ids import format_feature_reference, format_input_label, is_days_since_last
from tbstore.targeting.datasets.timelines import DAYS_SINCE_LAST, EMPTY_SUMMARY
from tbstore.targeting.formatting import format_repr
from tbstore.targeting.models.registry import load_models
from tbstore.targeting.models.scoring import Scorer, build_day_chunks
from tbstore.utils.ids import normalize_id
from tbstore.utils.progress import log


@dataclass(frozen=True, repr=False)
class Explanation:
    """The contribution of each model input to one user's score.

    Attributes:
        campaign: The campaign's name.
        user_id: The user.
        score: The probability of a conversion.
        as_of: The published day, for which the score is computed.
        rows: The `columns` and `values` of a table: the top inputs by absolute effect, the sum of all other inputs,
            and the intercept. `input` is a display label, which may change between releases. `value` is the input's
            value, or None for a null and for the days since an event that never occurred. `effect` is in log-odds,
            and the effects sum to the log-odds of `score`.
        features: For each row, the feature in SQL and Feast as VIEW:COLUMN, followed in brackets by any keys other
            than the user and the campaign. It is None for the last two rows.
    """

    campaign: str
    user_id: str
    score: float
    as_of: date
    rows: QueryResult
    features: list[str | None]

    def __repr__(self) -> str:
        return format_repr(self, "campaign", "user_id", "score", "as_of")

    def to_table(self) -> QueryResult:
        """Return `rows` with `features` as a further column, `feature`."""
        values = [(*row, feature) for row, feature in zip(self.rows.values, self.features, strict=True)]
        return QueryResult([*self.rows.columns, "feature"], values)

    def to_frame(self) -> pd.DataFrame:
        """Return `to_table` as a DataFrame, in which `value` and `effect` are float64."""
        columns, values = self.to_table()
        return pd.DataFrame(values, columns=columns).astype({"value": float, "effect": float})


def build_explanation(connection: Connection, campaign: Campaign, user_id: str, top: int) -> Explanation:
    """Explain the score of `user_id` as of the published day, with a row for each of the `top` inputs."""
    if top < 0:
        raise TbstoreError(f"top must be 0 or more; got {top}.")
    user_id = normalize_id(user_id)
    [model] = load_models(connection, [campaign.name])
    day = require_published_day(connection)
    if fetch_scalar(connection, "SELECT refresh_due FROM tb.settings"):
        log.warning("The data has changed since the last refresh, so this can differ from tb.scores.")
    with open_data_source(connection, day) as data_source:
        user_indices = np.flatnonzero(data_source.users.ids == user_id)
        if not len(user_indices):
            raise TbstoreError(f"The user {user_id!r} has no event before {day}, and so no score.")
        [chunk] = build_day_chunks(data_source, user_indices, day)
        [(_, batch)] = Scorer(data_source, [model], day).iter_batches(chunk)

    attribution = model.model.compute_attribution(batch)
    slope, intercept = model.calibration
    effects = slope * attribution.contributions[0].astype(float)  # (n_inputs,)
    order = [index for index in np.argsort(-np.abs(effects), kind="stable") if effects[index]]
    view_values = batch.features.view_inputs.build_columns(batch.campaign_index, batch.rows, null_value=np.nan)
    rows: list[Row] = []
    for index in order[:top]:
        input_id = attribution.input_ids[index]
        label = format_input_label(input_id, data_source.pairs.get_item_label)
        value = view_values[input_id][0] if input_id in view_values else attribution.values[0, index]
        rows.append((label, _round_value(input_id, float(value)), float(effects[index])))
    rows.append(("all other inputs", None, float(effects[order[top:]].sum())))
    rows.append(("the model's starting point", None, slope * attribution.base_margin + intercept))
    score = float(model.predict_probabilities(batch)[0])
    features = [format_feature_reference(attribution.input_ids[index]) for index in order[:top]]
    table = QueryResult(["input", "value", "effect"], rows)
    return Explanation(campaign.name, user_id, score, day, table, [*features, None, None])


def _round_value(input_id: str, value: float) -> float | None:
    """Return `value` at float32 precision, or None if it is null or the sentinel for an event that never occurred."""
    if np.isnan(value) or (is_days_since_last(input_id) and value == EMPTY_SUMMARY[DAYS_SINCE_LAST]):
        return None
    return float(f"{value:.6g}")
