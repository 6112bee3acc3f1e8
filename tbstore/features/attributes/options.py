"""The options and the result of a load of user attributes. It imports no heavy library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

from tbstore.db.queries.features.user_attributes import AttributeType
from tbstore.errors import LoadError
from tbstore.events.options import AttributeSpecs, LoadOptions
from tbstore.utils.progress import format_count

MAX_ATTRIBUTE_COUNT = 200
ATTRIBUTE_TYPES: tuple[AttributeType, ...] = get_args(AttributeType)


@dataclass(frozen=True)
class AttributeOptions:
    """The keyword parameters of `Store.load_users`."""

    parsing: LoadOptions = field(default_factory=LoadOptions)  # Its `time` is the valid_from column.
    columns_by_name: Mapping[str, str] = field(default_factory=dict)  # If empty, every other column is loaded.
    types_by_name: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, data_type in self.types_by_name.items():
            if data_type not in ATTRIBUTE_TYPES:
                raise LoadError(
                    f"--type takes NAME=TYPE, with one of {', '.join(ATTRIBUTE_TYPES)}; got {name}={data_type}."
                )


def parse_assignments(specs: AttributeSpecs | None) -> dict[str, str]:
    """Parse a mapping, or one or more "NAME=VALUE" strings. "NAME" means "NAME=NAME"."""
    if isinstance(specs, Mapping):
        return {str(name): str(value) for name, value in specs.items()}
    texts = [specs] if isinstance(specs, str) else list(map(str, specs or ()))
    return {text.partition("=")[0].strip(): text.split("=", 1)[-1].strip() for text in texts}


@dataclass(frozen=True)
class UserLoadSummary:
    """What a load of user attributes did. `print(summary)` describes it.

    Attributes:
        load_id: The id in tb.user_attribute_loads, which `Store.unload_users` takes.
        users: The number of users in the input, without the skipped ones.
        changed_users: The number of users whose history changed.
        attributes: The type of each attribute in the input, by name.
        skipped_rows: The number of rows that were left out, by reason.
    """

    load_id: int
    users: int
    changed_users: int
    attributes: dict[str, str]
    skipped_rows: dict[str, int]

    def __str__(self) -> str:
        attributes = ", ".join(f"{name} ({data_type})" for name, data_type in self.attributes.items())
        lines = [
            f"Attribute load {self.load_id}: {format_count(self.users, 'user')}, {self.changed_users:,} changed.",
            f"Attributes: {attributes}.",
            *(f"Skipped {format_count(count, 'row')}: {reason}." for reason, count in self.skipped_rows.items()),
        ]
        return "\n".join(lines)
