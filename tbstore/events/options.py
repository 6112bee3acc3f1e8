"""The options of a load, and the policy under which it is written."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Literal

from tbstore.errors import LoadError
from tbstore.utils.ids import normalize_id

DEFAULT_SOURCE = "default"
DEFAULT_EVENT_TYPE = "event"
PUSH_COLUMNS = ("user_id", "event_type", "item", "value", "event_timestamp", "event_id")
RESERVED_ATTRIBUTE_NAMES = (*PUSH_COLUMNS, "category", "day", "events")
ATTRIBUTE_NAME_PATTERN = r"[a-z][a-z0-9_]{0,62}"
# The command line repeats --property and --measure, and Python and tbstore.toml accept either name.
FIELDS_BY_OPTION = {"property": "properties", "measure": "measures"}
PRESET_PREFIX = "preset:"  # Of the columns that a preset derives.
PRESET_EVENT_ID = "preset:event_id"
PRESET_ORDER_PROPERTY = ("order_id", "preset:order_id")

OnOverlap = Literal["stop", "add", "replace"]
AttributeColumns = tuple[tuple[str, str], ...]  # (name, column) pairs, sorted by name.
AttributeSpecs = str | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True)
class LoadOptions:
    """How rows become events. A column is a name or a DuckDB SQL expression; an unset one is inferred by name."""

    user: str | None = None
    time: str | None = None
    item: str | None = None
    event: str | None = None
    event_type: str | None = None
    count: str | None = None
    value: str | None = None
    event_id: str | None = None
    properties: AttributeColumns = ()
    measures: AttributeColumns = ()
    keep_events: bool = False
    where: str | None = None
    source: str = DEFAULT_SOURCE
    source_timezone: str | None = None
    time_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    columns: str | None = None  # Comma-separated names, for a CSV file that has no header.
    date_order: str | None = None
    year: int | None = None
    decimal: str | None = None
    currency: str | None = None  # The column that says which currency `value` is in.
    placeholder_ids: str | None = None  # Comma-separated user ids that mean "no user".
    unnest: str | None = None  # The path of a list. Each of its elements is an event.
    preset: str | None = None
    since: str | None = None  # Rows of earlier days are skipped.
    is_timezone_explicit: bool = False  # Whether the caller set source_timezone, which a load fills in otherwise.

    @property
    def placeholder_id_set(self) -> frozenset[str]:
        return frozenset(normalize_id(user_id).lower() for user_id in (self.placeholder_ids or "").split(","))

    @property
    def has_attributes(self) -> bool:
        return bool(self.properties or self.measures)

    @property
    def attribute_kinds(self) -> dict[str, str]:
        return {name: "property" for name, _ in self.properties} | {name: "measure" for name, _ in self.measures}

    @property
    def has_details(self) -> bool:
        """Whether the load stores something for each event, in addition to the daily counts."""
        return bool(self.event_id or self.has_attributes or self.keep_events)

    def to_json(self) -> str:
        """Omit unset options and what `preset` implies, so that a new version recognizes the files already loaded."""
        properties = dict(pair for pair in self.properties if pair != PRESET_ORDER_PROPERTY)
        values = asdict(self) | {"properties": properties, "measures": dict(self.measures)}
        del values["is_timezone_explicit"]
        return json.dumps({option: value for option, value in values.items() if value and value != PRESET_EVENT_ID})


@dataclass(frozen=True)
class TableCoverage:
    """The days on which a scheduled table or query replaces the source's events. On other days, it only adds rows."""

    recent_from: date  # The first of the source's `late_days`, which are always covered.
    complete_from: date  # The query has no filter that hides rows from this day on.

    def find_first_day(self, first_input_day: date | None) -> date:
        """Return the first day that it covers. Before recent_from, a table may have dropped its oldest rows."""
        if first_input_day is None:
            return self.recent_from
        return min(self.recent_from, max(self.complete_from, first_input_day + timedelta(days=1)))


@dataclass(frozen=True)
class WritePolicy:
    """What a load does with its events. Unlike LoadOptions, it does not affect whether a file is already loaded."""

    on_overlap: OnOverlap = "stop"
    force: bool = False
    dry_run: bool = False
    bad_rows: Path | None = None
    # In a scheduled source, on_overlap is a default for all files, and not the user's choice for this input.
    is_scheduled: bool = False
    has_other_files: bool = False  # The input is a part of the files that one scheduled run loads.
    table_coverage: TableCoverage | None = None


def build_write_policy(
    *, add: bool, replace: bool, force: bool, dry_run: bool, bad_rows: str | os.PathLike[str] | None
) -> WritePolicy:
    if add and replace:
        raise LoadError("--add and --replace are mutually exclusive. Give one of them, not both.")
    on_overlap: OnOverlap = "add" if add else "replace" if replace else "stop"
    if force and on_overlap == "stop":
        raise LoadError("--force confirms --replace or --add, so give one of them too.")
    return WritePolicy(on_overlap, force, dry_run, Path(bad_rows) if bad_rows else None)


def parse_attribute_columns(option: str, specs: object) -> AttributeColumns:
    """Parse a mapping from names to columns, or one or more "NAME=COLUMN" strings. "NAME" means "NAME=NAME"."""
    if isinstance(specs, Mapping):
        pairs = list(specs.items())
    elif isinstance(specs, str | list | tuple):
        texts = [specs] if isinstance(specs, str) else list(map(str, specs))
        pairs = [(text.partition("=")[0].strip(), text.split("=", 1)[-1].strip()) for text in texts]
    else:
        raise LoadError(f"--{option} takes NAME=COLUMN, or a mapping from names to columns; got {specs!r}.")
    for name, column in pairs:
        if not re.fullmatch(ATTRIBUTE_NAME_PATTERN, str(name)) or name in RESERVED_ATTRIBUTE_NAMES:
            raise LoadError(
                f"--{option} {name!r} is not a valid name. Use up to 63 lower-case letters, digits and underscores, "
                f"starting with a letter, and none of: {', '.join(RESERVED_ATTRIBUTE_NAMES)}."
            )
        if not isinstance(column, str) or not column.strip() or "\0" in column:
            raise LoadError(f"--{option} {name} needs a column, as in {name}=COLUMN; got {column!r}.")
    return tuple(sorted(pairs))


def build_load_options(**keywords: Any) -> LoadOptions:
    """Build LoadOptions from the keywords of `Store.load` or the keys of a source."""
    for option, field in FIELDS_BY_OPTION.items():
        specs = [keywords.pop(key, None) or () for key in (option, field)]
        keywords[field] = tuple(pair for spec in specs for pair in parse_attribute_columns(option, spec))
    names = [name for name, _ in keywords["properties"] + keywords["measures"]]
    repeated_names = sorted({name for name in names if names.count(name) > 1})
    if repeated_names:
        raise LoadError(f"Each property and measure needs a unique name; {repeated_names[0]!r} is repeated.")
    if isinstance(keywords.get("columns"), list | tuple):
        keywords["columns"] = ",".join(map(str, keywords["columns"]))
    placeholder_ids = keywords.get("placeholder_ids")
    if placeholder_ids is not None:
        ids = placeholder_ids if isinstance(placeholder_ids, list | tuple) else [placeholder_ids]
        keywords["placeholder_ids"] = ",".join(map(str, ids)) or "none"
    keywords["is_timezone_explicit"] = keywords.get("source_timezone") is not None
    return LoadOptions(**keywords)
