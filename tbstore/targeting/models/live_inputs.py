"""Reads one model's inputs from the store's feature views, for a few users on request.

Training computes the same inputs in bulk. Both follow the definitions in tbstore.db.compiler.model_inputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tbstore.db.compiler import model_inputs
from tbstore.db.compiler.model_inputs import EVENT_INPUT_LABELS, INPUT_LABELS, STATISTIC_LABELS, WEEKDAY_LABELS
from tbstore.features.matrix import FeatureTable, Subject
from tbstore.features.online.plan import LookupResult, ViewLookup
from tbstore.features.views.attributes import ATTRIBUTE_VIEW_NAME
from tbstore.features.views.builtin import VIEWS
from tbstore.features.views.definition import FieldType, View
from tbstore.features.views.targeting import CAMPAIGN_STATISTICS_VIEW
from tbstore.targeting.datasets.batches import FeatureBatch, FeatureSet
from tbstore.targeting.datasets.expressions import evaluate_expressions
from tbstore.targeting.datasets.feature_columns import FeatureColumns
from tbstore.targeting.datasets.input_ids import ViewInput, build_input_id
from tbstore.targeting.datasets.inputs import DAYS_PER_WEEK, InputColumns
from tbstore.targeting.datasets.view_inputs import encode_inputs, find_subject
from tbstore.targeting.models.paper import PaperModel
from tbstore.targeting.models.registry import CampaignModel, list_model_inputs

# Unlike the online view, a model reads an attribute only from the day after its valid_from.
_ATTRIBUTES_AS_OF_TODAY = """(
    SELECT h.user_id, h.user_key, h.attributes, today.day AS as_of
    FROM tb.user_attribute_history AS h, (SELECT (now() AT TIME ZONE timezone)::date AS day FROM tb.settings) AS today
    WHERE h.known_until IS NULL AND today.day BETWEEN h.first_day AND h.last_day
)"""
_ARRAY_VIEWS_BY_KIND = {"item": "user_interests", "category": "user_categories"}
_ARROW_TYPES: dict[FieldType, pa.DataType] = {
    int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string(),
    list[int]: pa.list_(pa.int64()), list[float]: pa.list_(pa.float64()), list[str]: pa.list_(pa.string()),
}  # fmt: skip
_DAILY_LOOKUP = ViewLookup(VIEWS["campaign_inputs"], list(INPUT_LABELS))
_EVENT_LOOKUP = ViewLookup(VIEWS["campaign_event_inputs"], list(EVENT_INPUT_LABELS))
_STATISTICS_LOOKUP = ViewLookup(CAMPAIGN_STATISTICS_VIEW, ["item_statistics"])


class InputRead(NamedTuple):
    """A lookup for each user. A key other than user_id has the same value for all users."""

    lookup: ViewLookup
    key_values: Mapping[str, str]

    def build_keys(self, user_ids: list[str]) -> list[list[str]]:
        keys = self.lookup.view.keys
        return [user_ids if key == "user_id" else [self.key_values[key]] * len(user_ids) for key in keys]


def _build_empty_summaries(*scopes: str) -> dict[str, float]:
    return {f"{scope}_{name}": value for scope in scopes for name, value in model_inputs.EMPTY_VALUES.items()}


def _compute_empty_inputs(*, is_exposed: bool) -> dict[str, float]:
    """Return the inputs of a user with no event before today. The weekday and the item statistics are left at 0."""
    values = dict.fromkeys(INPUT_LABELS, 0.0) | {"is_exposed": float(is_exposed)}
    values |= _build_empty_summaries(
        model_inputs.ANY_ITEM, model_inputs.CAMPAIGN_CATEGORY, model_inputs.ANY_CONVERSION, model_inputs.CONVERSION
    )
    operands = {name: np.array(value) for name, value in values.items()}
    return values | {name: float(v) for name, v in evaluate_expressions(model_inputs.EXPRESSIONS, operands).items()}


def _convert_to_day_numbers(days: Sequence[str]) -> np.ndarray:
    return np.array(days, "datetime64[D]").astype(np.int64)


def build_schema(view: View, fields: Sequence[str]) -> pa.Schema:
    return pa.schema({field: _ARROW_TYPES[view.fields[field]] for field in fields})


def convert_to_table(rows: LookupResult, schema: pa.Schema) -> pa.Table:
    """Return the leading values of each of `rows` as the columns of `schema`, with nulls for a missing row."""
    return pa.table([[row and row[index] for row in rows] for index in range(len(schema))], schema=schema)


class DenseInputs:
    """The built-in and declared inputs of a model. `views` has the declared views that it reads."""

    def __init__(self, model: CampaignModel, views: Mapping[str, View], item_category: str | None) -> None:
        campaign = model.campaign
        empty_inputs = _compute_empty_inputs(is_exposed=campaign.exposure_type is not None)
        self._empty_daily_row = [empty_inputs[name] for name in INPUT_LABELS]
        empty_summaries = _build_empty_summaries(model_inputs.ANY_ITEM, model_inputs.CAMPAIGN_ITEMS)
        self._empty_event_row = [empty_summaries[name] for name in EVENT_INPUT_LABELS]
        self._event_input_ids = [[build_input_id(name, t) for name in EVENT_INPUT_LABELS] for t in model.event_types]
        key_values = {"campaign": campaign.name}
        self.reads = [InputRead(_STATISTICS_LOOKUP, key_values), InputRead(_DAILY_LOOKUP, key_values)]
        self.reads += [InputRead(_EVENT_LOOKUP, key_values | {"event_type": t}) for t in model.event_types]

        inputs = list(filter(None, map(ViewInput.from_id, list_model_inputs(model.model))))
        self._view_inputs: list[list[ViewInput]] = []
        for name, columns in model.settings.get("declared_features", {}).items():
            view = views[name]
            if name == ATTRIBUTE_VIEW_NAME:
                view = replace(view, online=replace(view.online, relation=_ATTRIBUTES_AS_OF_TODAY))
            subject = find_subject(view, campaign, lambda item: item_category) or ""  # "" matches no key.
            self.reads.append(InputRead(ViewLookup(view, list(columns)), {"item": subject, "category": subject}))
            self._view_inputs.append([item for item in inputs if item.view == name])

    def build_batch(self, results: Sequence[LookupResult]) -> tuple[FeatureBatch, np.ndarray]:
        """Return the batch for the `results` of `reads`, and a mask of the users whose inputs are all known."""
        statistics_rows, daily_rows, *other_results = results
        daily_values = np.array(
            [row[: len(INPUT_LABELS)] if row else self._empty_daily_row for row in daily_rows], float
        )
        columns: InputColumns = dict(zip(INPUT_LABELS, daily_values.T, strict=True))
        for index, (daily_row, statistics_row) in enumerate(zip(daily_rows, statistics_rows, strict=True)):
            if daily_row is None and statistics_row:
                statistics, day = statistics_row[:2]
                for name, value in zip(STATISTIC_LABELS, statistics, strict=True):
                    columns[name][index] = value
                columns[list(WEEKDAY_LABELS)[_convert_to_day_numbers([day])[0] % DAYS_PER_WEEK]][index] = 1

        for input_ids, rows in zip(self._event_input_ids, other_results, strict=False):
            values = np.array([row[: len(input_ids)] if row else self._empty_event_row for row in rows], float)
            columns.update(zip(input_ids, values.T, strict=True))

        view_start = len(self.reads) - len(self._view_inputs)
        for read, rows, inputs in zip(self.reads[view_start:], results[view_start:], self._view_inputs, strict=True):
            columns |= _encode_view_rows(read.lookup, rows, inputs)
        return FeatureBatch.from_columns(columns), np.array([row is not None for row in statistics_rows])


def _encode_view_rows(lookup: ViewLookup, rows: LookupResult, inputs: Sequence[ViewInput]) -> InputColumns:
    # Only the age of a date needs the day. The as_of of a real-time view has a time after it.
    days = _convert_to_day_numbers([lookup.get_as_of(row)[: len("YYYY-MM-DD")] if row else "NaT" for row in rows])
    table = convert_to_table(rows, build_schema(lookup.view, lookup.fields))
    values_by_id = encode_inputs(lookup.view, table, days, inputs)
    return {input_id: np.where(np.isnan(values), 0, values) for input_id, values in values_by_id.items()}


class PaperInputs:
    """The item and category features of a model of the paper's recipe."""

    def __init__(self, model: PaperModel) -> None:
        self._is_normalized = model.is_normalized
        self._features = sorted({"frequency", *model.weights})  # A model can have no nonzero weight.
        self.reads = [
            InputRead(ViewLookup(VIEWS[view_name], ["event_type", kind, *self._features]), {})
            for kind, view_name in _ARRAY_VIEWS_BY_KIND.items()
        ]

    def build_batch(self, results: Sequence[LookupResult]) -> tuple[FeatureBatch, np.ndarray]:
        """See `DenseInputs.build_batch`."""
        subject_indices: dict[Subject, int] = {}
        entry_subjects = []
        entry_values = []
        row_offsets = [0]
        for rows in zip(*results, strict=True):
            for kind, row in zip(_ARRAY_VIEWS_BY_KIND, rows, strict=True):
                arrays = row[: 2 + len(self._features)] if row else ()
                for event_type, name, *values in sorted(zip(*arrays, strict=True)):
                    entry_subjects.append(subject_indices.setdefault((kind, event_type, name), len(subject_indices)))
                    entry_values.append(values)
            row_offsets.append(len(entry_subjects))
        values_by_feature = np.array(entry_values, np.float32).reshape(-1, len(self._features)).T
        table = FeatureTable(
            subjects=pd.DataFrame(list(subject_indices), columns=["kind", "event_type", "name"]),
            row_offsets=np.array(row_offsets, np.int32),
            columns=np.array(entry_subjects, np.int32),
            values=dict(zip(self._features, values_by_feature, strict=True)),
        )
        row_count = len(row_offsets) - 1
        features = FeatureSet(columns=FeatureColumns([table], [self._is_normalized]))
        return FeatureBatch(features, 0, np.arange(row_count)), np.ones(row_count, bool)
