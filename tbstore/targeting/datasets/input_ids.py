"""The ids of model inputs, and their display labels.

Stored models reference inputs by id, so changing an id requires a migration. Labels are never stored.

An id is a snake_case name followed by its arguments, each percent-encoded and preceded by a colon:

    interest_breadth                        no argument
    campaign_items_days_since_last:view     an event type
    item_frequency:add%20to%20cart:85123A   an event type and an item or category, in the paper's recipe
    declared_value:spending:spend_30d       a declared view and its column
    declared_has:spending:top_store:east    the same and one of its values
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from tbstore.db.compiler.model_inputs import EVENT_INPUT_LABELS, INPUT_LABELS, SUMMARY_FEATURES

# The encodings of a column of a declared view.
DECLARED_VALUE = "declared_value"
DECLARED_IS_NULL = "declared_is_null"
DECLARED_HAS = "declared_has"


def build_input_id(name: str, *arguments: str) -> str:
    return ":".join([name, *(quote(argument, safe="") for argument in arguments)])


def _parse_input_id(input_id: str) -> list[str]:
    """Return the name, followed by the arguments."""
    return [unquote(part) for part in input_id.split(":")]


class ViewInput(NamedTuple):
    """An input that encodes a column of a declared view, or a user attribute."""

    encoding: str
    view: str
    column: str
    value: str | None = None  # For DECLARED_HAS.

    @classmethod
    def from_id(cls, input_id: str) -> "ViewInput | None":
        """Return None for any other kind of input."""
        return cls(*_parse_input_id(input_id)) if input_id.startswith("declared_") else None

    @property
    def input_id(self) -> str:
        return build_input_id(*(part for part in self if part is not None))

    @property
    def label(self) -> str:
        """The column's name in `FeatureMatrix`."""
        suffix = {DECLARED_IS_NULL: " is null", DECLARED_HAS: f"={self.value}"}.get(self.encoding, "")
        return f"{self.view}:{self.column}{suffix}"


@lru_cache
def build_summary_ids(scope: str, event_type: str | None = None) -> tuple[str, ...]:
    """Return the id of each summary column, for events of `event_type` or of any type on the items of `scope`."""
    arguments = [] if event_type is None else [event_type]
    return tuple(build_input_id(f"{scope}_{name}", *arguments) for name in SUMMARY_FEATURES)


def is_days_since_last(input_id: str) -> bool:
    return _parse_input_id(input_id)[0].endswith("_days_since_last")


def find_input_item(input_id: str) -> str | None:
    """Return the item that the label of `input_id` names, if any."""
    name, *arguments = _parse_input_id(input_id)
    return arguments[1] if len(arguments) == 2 and name.startswith("item_") else None


def format_feature_reference(input_id: str) -> str | None:
    """Return the feature that `input_id` reads as VIEW:COLUMN, followed by any keys other than user and campaign."""
    if view_input := ViewInput.from_id(input_id):
        return f"{view_input.view}:{view_input.column}"
    match _parse_input_id(input_id):
        case [name]:
            return f"campaign_inputs:{name}"
        case [name, event_type]:
            return f"campaign_event_inputs:{name}[{event_type}]"
        case [name, event_type, subject]:
            kind, _, feature = name.partition("_")
            return f"user_{kind}:{feature}[{event_type}, {subject}]"
    return None


def format_input_label(input_id: str, format_item: Callable[[str], str] = str) -> str:
    """Return the label of `input_id`, or the id itself if it is unknown. `format_item` labels an item id."""
    if view_input := ViewInput.from_id(input_id):
        return view_input.label
    match _parse_input_id(input_id):
        case [name] if name in INPUT_LABELS:
            return INPUT_LABELS[name]
        case [name, event_type] if name in EVENT_INPUT_LABELS:
            return f"{event_type} {EVENT_INPUT_LABELS[name]}"
        case [name, event_type, item] if name.startswith("item_"):
            return f"{event_type} of {format_item(item)}: {name.removeprefix('item_')}"
        case [name, event_type, category] if name.startswith("category_"):
            return f"{event_type} in {category}: {name.removeprefix('category_')}"
    return input_id
