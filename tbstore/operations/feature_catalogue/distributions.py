"""Computes the distributions of a view's columns, from the published rows of a sample of its entities."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tbstore.db.compiler.objects import format_view_name
from tbstore.db.compiler.terms import NUMBER_TYPES
from tbstore.db.connection import Connection
from tbstore.db.queries.features import usage
from tbstore.operations.feature_catalogue.definitions import BUILTIN_VIEWS
from tbstore.operations.feature_catalogue.entries import NUMBER_FIELDS, FeatureSummary

MAX_SAMPLE_SIZE = 10_000
MAX_MULTI_KEY_SAMPLE_SIZE = 2_000  # Each user of such a view has many rows.
MAX_TOP_VALUE_COUNT = 5
MIN_USERS_PER_VALUE = 5
# In a view of items, five rows can share a value of one user, such as an order id. These columns have none.
IMPERSONAL_COLUMNS = ("category", "event_type")


def add_distributions(connection: Connection, features: Sequence[FeatureSummary]) -> list[FeatureSummary]:
    """Return `features`, which belong to one view, with their distributions."""
    first = features[0]
    key = first.entities[0]
    max_size = MAX_SAMPLE_SIZE if len(first.entities) == 1 else MAX_MULTI_KEY_SAMPLE_SIZE
    ids, sample_share = usage.sample_ids(connection, "attributes" if first.kind == "attribute" else key, max_size)
    rows = usage.read_sample_rows(connection, _get_relation(first), [key, *(f.column for f in features)], ids)
    if not rows:
        return [replace(feature, sample_share=sample_share) for feature in features]
    row_ids, *columns = zip(*rows, strict=True)
    return [
        replace(feature, sample_share=sample_share, **_summarize_column(feature, values, row_ids))
        for feature, values in zip(features, columns, strict=True)
    ]


def _get_relation(feature: FeatureSummary) -> str:
    if feature.kind == "built-in":
        return f"tb.{BUILTIN_VIEWS[feature.view].relation}"
    return "tb.user_attributes" if feature.kind == "attribute" else format_view_name(feature.view)


def _summarize_column(feature: FeatureSummary, values: Sequence[Any], row_ids: Sequence[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {"count": len(values), "null_share": values.count(None) / len(values)}
    present_values = [value for value in values if value is not None]
    if feature.data_type == "bigint[]":  # Counts in growing windows.
        return fields | _summarize_numbers([counts[-1] for counts in present_values if counts])
    if feature.data_type in NUMBER_TYPES:
        return fields | _summarize_numbers(present_values)
    is_impersonal = feature.data_type == "boolean" or feature.definition.get("column") in IMPERSONAL_COLUMNS
    if "user_id" in feature.entities or is_impersonal:
        fields["top_values"] = _find_top_values(values, row_ids)
    return fields


def _summarize_numbers(values: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    numbers = np.array(values, float)
    quantiles = np.quantile(numbers, [0, 0.25, 0.5, 0.75, 1]).tolist()
    return dict(zip(NUMBER_FIELDS, [*quantiles, float(numbers.mean())], strict=True))


def _find_top_values(values: Sequence[Any], row_ids: Sequence[str]) -> dict[str, float]:
    """Return the share of rows with each of the most frequent values, or elements of lists."""
    row_counts: Counter[str] = Counter()
    ids_by_value = defaultdict(set)
    for row_id, value in zip(row_ids, values, strict=True):
        for element in value if isinstance(value, list) else [] if value is None else [value]:
            text = str(element).lower() if isinstance(element, bool) else str(element)
            row_counts[text] += 1
            ids_by_value[text].add(row_id)
    shared_values = [text for text, ids in ids_by_value.items() if len(ids) >= MIN_USERS_PER_VALUE]
    shared_values.sort(key=lambda text: (-row_counts[text], text))
    return {text: row_counts[text] / len(values) for text in shared_values[:MAX_TOP_VALUE_COUNT]}
