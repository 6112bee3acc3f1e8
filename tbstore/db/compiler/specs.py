"""A definition that has been checked, with its names resolved and one entry for each output column."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tbstore.db.compiler.definitions import ViewDefinition, list_keys
from tbstore.db.compiler.terms import DataType, Term
from tbstore.db.compiler.windows import NO_OFFSET, DayRange, Duration

# What a query on events needs beyond the daily counts.
Dependency = Literal["details", "catalogue", "attributes"]
CHANGE_COLUMNS = ("abs_long", "abs_short", "rel_long_pos", "rel_long_neg", "rel_short_pos", "rel_short_neg")


class Input(NamedTuple):
    """A property, measure or user attribute of the store."""

    kind: Literal["property", "measure", "attribute"]
    name: str
    data_type: DataType


class EventColumn(NamedTuple):
    """A column of the relation `e`, in which a row stands for `e.events` equal events."""

    term: Term  # The value of each of those events.
    total: str | None = None  # For a number, their sum.


@dataclass(frozen=True)
class Aggregate:
    function: str
    condition: str  # Selects the rows of `e`.
    column: EventColumn | None
    length: Duration | None = None
    offset: Duration = NO_OFFSET
    half_life: Duration | None = None
    k: int = 1
    change_column: str | None = None  # One of CHANGE_COLUMNS, which has its own windows.
    days: DayRange | None = None  # Replaces `length` and `offset`.
    uses_decay: bool = False  # Whether the setting decay replaces `half_life`.

    @property
    def lookback_days(self) -> int:
        return self.offset.days + (self.length.days if self.length else 0)


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    feature: str
    data_type: DataType
    parameters: Mapping[str, Any]  # The keys of the feature's definition, with only this column's window.
    fingerprint: str  # Equal for two columns only if they have the same values.
    description: str
    aggregate: Aggregate | None = None  # None for an expression, whose text is in `parameters`.


@dataclass(frozen=True)
class ViewSpec:
    definition: ViewDefinition
    columns: Mapping[str, ColumnSpec]
    inputs: Mapping[str, Input]  # By each name under which the definition refers to one.
    dependencies: frozenset[Dependency]
    zone: str | None  # The store's time zone, if the view is real-time.

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def is_by_user(self) -> bool:
        return "user" in self.definition.entities

    @property
    def is_realtime(self) -> bool:
        return self.definition.realtime

    @property
    def dimension(self) -> str | None:
        """The entity other than the user."""
        return next((entity for entity in self.definition.entities if entity != "user"), None)

    @property
    def keys(self) -> tuple[str, ...]:
        return list_keys(self.definition.entities)

    @property
    def has_change(self) -> bool:
        return any(feature.change for feature in self.definition.features.values())

    @property
    def lookback_days(self) -> int:
        """The largest age in a window of a fixed length."""
        return max((column.aggregate.lookback_days for column in self.columns.values() if column.aggregate), default=0)


def compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
