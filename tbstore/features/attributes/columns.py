"""Decides which column of a file is the user, which is valid_from, and which attribute each other one is."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from tbstore.errors import LoadError
from tbstore.events.columns import COLUMN_NAMES_BY_ROLE, find_column, normalize_column_name, split_words
from tbstore.events.options import ATTRIBUTE_NAME_PATTERN
from tbstore.events.readers.layouts import Layout
from tbstore.features.attributes.options import AttributeOptions
from tbstore.features.views.definition import DATE_FIELDS, ROW_NUMBER
from tbstore.utils.progress import log

# As in COLUMN_NAMES_BY_ROLE. In a table of customers, `id` is the user, and `username` or `account_id` an attribute.
USER_COLUMN_TIERS = (COLUMN_NAMES_BY_ROLE["user"][0], "id", *COLUMN_NAMES_BY_ROLE["user"][1:])
VALID_FROM_COLUMN_TIERS = ("validfrom dbtvalidfrom effectivefrom effectivedate",)
VALID_TO_COLUMNS = ("validto", "validuntil", "dbtvalidto", "effectiveto")
# The other columns of tb.user_attributes and of a Feast request.
RESERVED_NAMES = ("user_id", "user_key", *DATE_FIELDS, "day", "known_at", "event_timestamp", ROW_NUMBER)
UNNAMED_COLUMN_PATTERN = r"Unnamed: \d+|__index_level_\d+__"  # The index of a pandas DataFrame.


class ColumnMapping(NamedTuple):
    user: str
    valid_from: str | None
    columns_by_name: dict[str, str]


def build_attribute_name(header: str) -> str:
    """Return `header` in snake_case and without accents. The result is not necessarily a valid name."""
    if re.fullmatch(ATTRIBUTE_NAME_PATTERN, header):
        return header
    characters = unicodedata.normalize("NFKD", header.replace("ß", "ss"))
    return "_".join(split_words("".join(c for c in characters if not unicodedata.combining(c))))


def _require_column(spec: str, columns: Sequence[str], option: str) -> str:
    matches = [column for column in columns if normalize_column_name(column) == normalize_column_name(spec)]
    column = find_column(spec, columns) or (matches[0] if len(matches) == 1 else None)
    if column is None:
        raise LoadError(f"There is no column {spec!r} for {option}. The columns are: {', '.join(columns)}")
    return column


def _resolve_column(spec: str | None, columns: Sequence[str], option: str, tiers: Sequence[str]) -> str | None:
    """Return the column that `spec` names, or without one the only column in the first of `tiers` that has any."""
    if spec is not None:
        return _require_column(spec, columns, option)
    for tier in tiers:
        matches = [column for column in columns if normalize_column_name(column) in tier.split()]
        if len(matches) > 1:
            raise LoadError(f"The column for {option} could be {' or '.join(matches)}. Name it with {option}.")
        if matches:
            return matches[0]
    return None


def _list_default_columns(layout: Layout, key_columns: Sequence[str | None]) -> list[str]:
    """Return the columns that are attributes if --attribute names none."""
    for first_index, *_ in layout.duplicate_indices:
        raise LoadError(
            f"Several columns are named {layout.columns[first_index]}. Choose the columns with --attribute NAME=COL. "
            f"They are: {', '.join(layout.columns)}"
        )
    columns = []
    for index, column in enumerate(layout.file_columns):
        has_no_header = layout.format == "csv" and not layout.header_cells[index]
        if column in key_columns or has_no_header or re.fullmatch(UNNAMED_COLUMN_PATTERN, column):
            continue
        if normalize_column_name(column) in VALID_TO_COLUMNS:  # It would tell a model when a value is going to change.
            log.warning("The column %s is not loaded: a value holds until the user's next row.", column)
        else:
            columns.append(column)
    return columns


def _validate_name(name: str, column: str) -> None:
    if not re.fullmatch(ATTRIBUTE_NAME_PATTERN, name) or name in RESERVED_NAMES:
        raise LoadError(
            f"The column {column!r} cannot be the attribute {name!r}. Name the attributes with --attribute NAME=COL. "
            "A name has up to 63 ASCII letters, digits and underscores, starts with a letter, and is none of: "
            f"{', '.join(RESERVED_NAMES)}."
        )


def resolve_column_mapping(layout: Layout, options: AttributeOptions) -> ColumnMapping:
    columns = layout.columns
    user = _resolve_column(options.parsing.user, columns, "--user", USER_COLUMN_TIERS)
    if user is None:
        raise LoadError(
            f"Cannot tell which column is the user. Name it with --user. The columns are: {', '.join(columns)}"
        )
    valid_from = _resolve_column(options.parsing.time, columns, "--valid-from", VALID_FROM_COLUMN_TIERS)

    headers = [(name, _require_column(spec, columns, "--attribute")) for name, spec in options.columns_by_name.items()]
    columns_by_name: dict[str, str] = {}
    for header, column in headers or [(column, column) for column in _list_default_columns(layout, [user, valid_from])]:
        name = build_attribute_name(header)
        _validate_name(name, column)
        if columns_by_name.setdefault(name, column) != column:
            raise LoadError(
                f"The columns {columns_by_name[name]!r} and {column!r} would both be the attribute {name}. "
                "Name the attributes with --attribute NAME=COL."
            )
    if not columns_by_name:
        raise LoadError(f"The input has no attribute. Its columns are: {', '.join(columns)}")
    return ColumnMapping(user, valid_from, columns_by_name)
