"""The definitions that users declare, as typed objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

FEATURE_SCHEMA = "tb_features"


@dataclass(frozen=True, kw_only=True)
class FeatureDefinition:
    """One declared feature: an aggregate `function` over events, or an `expression` over other features.

    Attributes:
        function: One of "count", "sum", "mean", "min", "max", "count_distinct", "active_days", "days_since_last",
            "days_since_first", "last", "mode", "top_k" and, in a real-time view, "seconds_since_last".
        event_type: The event type to aggregate, or several. Default: all.
        column: What to aggregate: "value", "item", "category", a measure or a property. Events that lack it are left
            out. "sum", "mean", "min" and "max" default to "value".
        where: An SQL condition on each event's columns and its user's attributes, such as "device = 'app'".
        windows: Window lengths such as "30d" or "all", and in a real-time view "30m" or "6h". Each gives the column
            NAME_WINDOW. With none, the column NAME covers all history.
        offset: Moves each window back, such as "30d".
        half_life: Weights each day by 0.5 ^ (age / half_life), such as "14d".
        change: Adds the six interest-change columns, from NAME_abs_long to NAME_rel_short_neg.
        k: The number of values that "top_k" returns. Default: 3.
        expression: An SQL expression over the view's other columns and the user's attributes, instead of `function`.
        description: Shown in the catalogue and as the column's comment.
    """

    function: str | None = None
    event_type: str | Sequence[str] | None = None
    column: str | None = None
    where: str | None = None
    windows: str | Sequence[str] | None = None
    offset: str | None = None
    half_life: str | None = None
    change: bool = False
    k: int | None = None
    expression: str | None = None
    description: str = ""


@dataclass(frozen=True)
class ViewDefinition:
    """A declared feature view.

    Attributes:
        name: Its name in the schema tb_features, and in Feast.
        features: Each feature by name.
        entities: What a row describes: ["user"], ["item"], or "user" with "item", "category" or a property.
        realtime: End the windows at the moment of the read, and include pushed events at once.
        description: Shown in the catalogue and as the view's comment.
    """

    name: str
    features: Mapping[str, FeatureDefinition]
    entities: Sequence[str] = ("user",)
    realtime: bool = False
    description: str = ""


def list_keys(entities: Sequence[str]) -> tuple[str, ...]:
    """Return the key columns of `entities`, with user_id first."""
    dimensions = tuple(entity for entity in entities if entity != "user")
    return ("user_id", *dimensions) if "user" in entities else dimensions
