"""Decides which column a name means, if a file repeats the name or a partition has it too."""

import hashlib
import re
from dataclasses import replace
from urllib.parse import quote

from tbstore.errors import LoadError
from tbstore.events.columns import COLUMN_NAMES_BY_ROLE, TIME_NAME_PATTERN, find_amount_columns, normalize_column_name
from tbstore.events.duckdb_utils import fetch_scalar, quote_identifier
from tbstore.events.options import LoadOptions
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.layouts import Layout
from tbstore.events.readers.partitions import is_dimension
from tbstore.events.readers.scanner import Scanner

COLUMN_OPTIONS = (*COLUMN_NAMES_BY_ROLE, "event_id", "where", "unnest")
VALUE_HASH_LENGTH = 16


def _is_column_used(column: str, options: LoadOptions, layout: Layout) -> bool:
    """Return whether one of `options` is `column`, or an expression that names it outside a string literal."""
    specs = [getattr(options, option) or "" for option in COLUMN_OPTIONS]
    specs += [spec for _, spec in options.properties + options.measures]
    column_names = {name.lower() for name in (column, *layout.columns)}
    for spec in (spec.strip().lower() for spec in specs):
        tokens = [spec] if spec in column_names else re.findall(r"""'[^']*'|"[^"]*"|\w+""", spec)
        if column.lower() in (token.strip('"') for token in tokens):
            return True
    return False


def list_inferable_columns(layout: Layout) -> list[str]:
    """Return the file's columns without its index, and a partition for each role that none of them can have."""
    columns = [column for column in layout.file_columns if column != layout.index_column]
    keys = {normalize_column_name(key): key for key, _ in layout.partition_types}
    for role, tiers in COLUMN_NAMES_BY_ROLE.items():
        names = " ".join(tiers).split()
        has_file_column = any(normalize_column_name(column) in names for column in layout.file_columns)
        if role == "time":  # Beside a column such as purchased_at, a directory's date may be that of the export.
            has_file_column |= any(map(TIME_NAME_PATTERN.search, layout.file_columns))
        elif role == "value":
            has_file_column |= bool(find_amount_columns(layout.file_columns))
        if not has_file_column:
            columns += [keys[name] for name in names if name in keys][:1]
    return columns


def rename_duplicate_columns(layout: Layout, options: LoadOptions) -> Layout:
    """Add its position to the first column of a repeated name, as the later ones have, if `options` use that name."""
    columns = list(layout.columns)
    for first_index, *_ in layout.duplicate_indices:
        numbered_name = f"{columns[first_index]}_{first_index + 1}"
        if numbered_name not in columns and _is_column_used(numbered_name, options, layout):
            columns[first_index] = numbered_name
    return replace(layout, columns=tuple(columns))


def reject_ambiguous_columns(scanner: Scanner, file: EventFile, layout: Layout, options: LoadOptions) -> None:
    """Raise LoadError if `options` use a repeated name, unless its columns are equal, as after a join on it."""
    for indices in layout.duplicate_indices:
        name, *other_names = (layout.columns[index] for index in indices)
        if name.endswith(f"_{indices[0] + 1}") or not _is_column_used(name, options, layout):
            continue
        differs = " OR ".join(
            f"{quote_identifier(name)}::VARCHAR IS DISTINCT FROM {quote_identifier(other)}::VARCHAR"
            for other in other_names
        )

        def count_differing_rows(predicate: str = differs) -> int:
            return fetch_scalar(scanner.database, f"SELECT count(*) FROM {layout.build_scan([file])} WHERE {predicate}")

        if scanner.run_scan([file], layout, count_differing_rows):
            choices = " or ".join([f"{name}_{indices[0] + 1}", *other_names])
            raise LoadError(
                f"{file.name}: {len(indices)} columns are named {name}, and their values differ. "
                f"Name one by its position, {choices}, in the option that uses it, such as --user."
            )


def build_digest_suffix(file: EventFile, layout: Layout, options: LoadOptions) -> str:
    """Return the partitions of `file` that make its events differ from those of a file with equal content.

    A dimension is /KEY=HASH, and another partition /KEY:HASH. Values are hashed because one can be a user's id.
    """
    suffix = ""
    for key, _ in sorted(layout.partition_types):
        value = file.partitions[key]
        value_hash = hashlib.sha256((value or "").encode()).hexdigest()[:VALUE_HASH_LENGTH]
        if is_dimension(key, value):
            suffix += f"/{quote(key, safe='')}={value_hash}"
        elif _is_column_used(key, options, layout):
            suffix += f"/{quote(key, safe='')}:{value_hash}"
    return suffix
