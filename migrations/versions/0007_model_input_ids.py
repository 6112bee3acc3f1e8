"""Stored campaign and pooled models reference their inputs by id instead of by display label.

The labels below are those of model format 1, and must not follow later changes to tbstore.
"""

import json
from typing import Any
from urllib.parse import quote

from alembic import op
from sqlalchemy import text

revision = "0007"
down_revision = "0006"

Json = dict[str, Any]

MODEL_BATCH_SIZE = 100
SELECT_MODELS = """
SELECT model_id, kind, figures, parameters FROM tb_private.models
WHERE kind IN ('campaign', 'pooled') AND model_id > :last_id ORDER BY model_id LIMIT :batch_size
"""
UPDATE_MODEL = """
UPDATE tb_private.models SET figures = CAST(:metrics AS jsonb), parameters = CAST(:parameters AS json)
WHERE model_id = :model_id
"""

HALF_LIFE_DAYS = (3, 10, 35, 120)
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
SUMMARY_IDS = {
    **{f"active days, half-life {days} days": f"active_days_half_life_{days}d" for days in HALF_LIFE_DAYS},
    "active days in all": "active_days",
    "days since the last": "days_since_last",
    "days since the first": "days_since_first",
    "events in the last 56 days": "events_56d",
    "value in the last 56 days": "value_56d",
}
IDS_BY_LABEL = {
    "daily rate of conversions on any item": "any_item_conversion_rate",
    "time since the last conversion on any item, over the usual gap": "any_item_gap_ratio",
    "breadth of interests": "interest_breadth",
    "number of distinct interests": "interest_count",
    "interests for each active day": "interests_per_active_day",
    "the campaign's items as a share of converting days, long-run": "conversion_share_long_term",
    "the campaign's items as a share of converting days, lately": "conversion_share_recent",
    "the campaign's items as a share of value": "value_share",
    "expected daily rate of conversions on the campaign's items": "expected_conversion_rate",
    "time since the last conversion, over the usual gap": "conversion_gap_ratio",
    "exposed": "is_exposed",
    "the campaign's items: trend in popularity": "popularity_trend",
    "the campaign's items: rate of repeat conversions": "repeat_conversion_rate",
    "the campaign's items: number of items": "item_count",
    "interest in loosely related items, long-run": "loosely_related_interest_long_term",
    "interest in loosely related items, lately": "loosely_related_interest_recent",
    "interest in loosely related items, as a share of all interests": "loosely_related_interest_share",
    "interest in closely related items, long-run": "closely_related_interest_long_term",
    "interest in closely related items, lately": "closely_related_interest_recent",
    "interest in closely related items, as a share of all interests": "closely_related_interest_share",
    "interest in predictive items, long-run": "predictive_interest_long_term",
    "interest in predictive items, lately": "predictive_interest_recent",
    "interest in predictive items, as a share of all interests": "predictive_interest_share",
    **{
        f"the campaign's items: share of all activity, half-life {days} days": f"popularity_half_life_{days}d"
        for days in HALF_LIFE_DAYS
    },
    **{f"it is {weekday}": f"is_{weekday.lower()}" for weekday in WEEKDAYS},
    **{f"any event on any item: {label}": f"any_item_{name}" for label, name in SUMMARY_IDS.items()},
    **{f"any event in their category: {label}": f"campaign_category_{name}" for label, name in SUMMARY_IDS.items()},
}
# These labels start with an event type, which can be any text. No suffix ends another suffix or a label above.
NAMES_BY_LABEL_SUFFIX = {
    **{f" of any item: {label}": f"any_item_{name}" for label, name in SUMMARY_IDS.items()},
    **{f" of the campaign's items: {label}": f"campaign_items_{name}" for label, name in SUMMARY_IDS.items()},
}


def build_input_id(name: str, *arguments: str) -> str:
    return ":".join([name, *(quote(argument, safe="") for argument in arguments)])


def convert_label(label: str) -> str:
    """Return the id of an input of a logistic or pooled model. An unknown label is returned unchanged."""
    if label in IDS_BY_LABEL:
        return IDS_BY_LABEL[label]
    for suffix, name in NAMES_BY_LABEL_SUFFIX.items():
        if label.endswith(suffix):
            return build_input_id(name, label.removesuffix(suffix))
    return label


def convert_svm_label(label: str, subjects_by_feature: dict[str, list[list[str]]]) -> str:
    """Return the id of the SVM column with `label`, which may contain an item's catalogue name at training time."""
    description, _, feature = label.rpartition(": ")
    named_item_id = None
    for kind, event_type, subject in subjects_by_feature.get(feature, []):
        prefix = f"{event_type} of " if kind == "item" else f"{event_type} in "
        if description == prefix + subject:
            return build_input_id(f"{kind}_{feature}", event_type, subject)
        if kind == "item" and description.startswith(prefix) and description.endswith(f" ({subject})"):
            named_item_id = build_input_id(f"item_{feature}", event_type, subject)
    return named_item_id or label


def convert_input_list(model: Json) -> None:
    model["names"] = [convert_label(label) for label in model["names"]]


def convert_campaign_model(metrics: Json, parameters: Json) -> None:
    form = parameters["form"]
    model = parameters["model"]
    parameters["format"] = 2
    if form == "logistic":
        convert_input_list(model)
    elif form == "blend":
        convert_input_list(model["own"])
    metrics["strongest"] = [
        [convert_svm_label(label, model["subjects"]) if form == "svm" else convert_label(label), importance]
        for label, importance in metrics["strongest"]
    ]


def upgrade() -> None:
    connection = op.get_bind()
    last_id = 0
    while rows := connection.execute(text(SELECT_MODELS), {"last_id": last_id, "batch_size": MODEL_BATCH_SIZE}).all():
        for model_id, kind, metrics, parameters in rows:
            if kind == "pooled":
                convert_input_list(parameters)
            else:
                convert_campaign_model(metrics, parameters)
            values = {"model_id": model_id, "metrics": json.dumps(metrics), "parameters": json.dumps(parameters)}
            connection.execute(text(UPDATE_MODEL), values)
        last_id = rows[-1].model_id
