"""Loads item names and categories, from category levels or from a tree."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from tbstore.db.connection import Connection, acquire_write_lock, fetch_scalar
from tbstore.db.queries.features.catalogue import analyze_catalogue, derive_catalogue, upsert_items, upsert_tree_nodes
from tbstore.errors import LoadError
from tbstore.events.columns import normalize_column_name
from tbstore.events.readers.tables import read_table
from tbstore.utils.ids import MAX_ID_BYTES, normalize_id
from tbstore.utils.progress import log

# Regular expressions for normalized column names, in order of precedence.
COLUMN_PATTERNS_BY_ROLE = {
    "item": [
        "item", "itemid", "productid", "sku", "stockcode", "articleid", "uniqueid", "categoryid", "nodeid", "id",
    ],
    "name": ["name", "itemname", "productname", "title", "description", "categoryname", "condensedname.*"],
    "parent": ["parent", "parentid", "parentcategory", "parentcategoryid"],
}  # fmt: skip
LEVEL_COLUMN_PATTERN = r"(item)?(category|categorylevel|level|tier)\d*|categoryid|department|subcategory"

Row = dict[str, str]


@dataclass(frozen=True)
class CatalogueSummary:
    """The size of the whole catalogue after a load.

    Attributes:
        items: The number of items in the catalogue.
        categories: The number of distinct categories, at all levels.
        items_with_events: The number of catalogue items that occur in events. If it is 0 although events are loaded,
            the catalogue and the events use different item ids.
    """

    items: int
    categories: int
    items_with_events: int


class _ColumnMapping(NamedTuple):
    """The file's column for each role. A file with a `parent` column is a tree."""

    item: str
    name: str | None
    parent: str | None
    levels: list[str]


def _require_column(table: pd.DataFrame, role: str, column_name: str) -> str:
    """Return the column of `table` that equals `column_name` after normalization."""
    for column in table:
        if normalize_column_name(column) == normalize_column_name(column_name):
            return column
    raise LoadError(f"There is no column {column_name!r} for --{role}. The columns are: {', '.join(table)}")


def _resolve_column(table: pd.DataFrame, role: str, column_name: str | None) -> str | None:
    """Return the column `column_name`, or if that is None, the first column that matches a pattern of `role`."""
    if column_name is not None:
        return _require_column(table, role, column_name)
    for pattern in COLUMN_PATTERNS_BY_ROLE[role]:
        for column in table:
            if re.fullmatch(pattern, normalize_column_name(column)):
                return column
    return None


def _resolve_column_mapping(
    table: pd.DataFrame,
    path: str | os.PathLike[str],
    item: str | None,
    name: str | None,
    categories: Sequence[str],
    parent: str | None,
) -> _ColumnMapping:
    item = _resolve_column(table, "item", item)
    name = _resolve_column(table, "name", name)
    if parent is not None or not categories:
        parent = _resolve_column(table, "parent", parent)
    levels = [_require_column(table, "category", column) for column in categories]
    if not levels and not parent:
        candidates = [column for column in table if column != item]
        levels = [column for column in candidates if re.fullmatch(LEVEL_COLUMN_PATTERN, normalize_column_name(column))]
    if item is None or not (name or levels or parent):
        raise LoadError(
            f"{path}: cannot infer the catalogue's columns. Pass --item with --name, --category or --parent.\n"
            f"Its columns are: {', '.join(table)}"
        )
    log.info("Columns: item = %s, name = %s, %s.", item, name, f"parent = {parent}" if parent else f"levels = {levels}")
    return _ColumnMapping(item, name, parent, levels)


def _clean_value(value: str | None) -> str | None:
    text = (value or "").strip()
    if "\0" in text or len(text.encode()) > MAX_ID_BYTES:
        raise LoadError(f"The value {text[:40]!r} contains a NUL character, or is over {MAX_ID_BYTES} bytes long.")
    return text or None


def _deduplicate_rows(table: pd.DataFrame, mapping: _ColumnMapping) -> list[Row]:
    """Return one row per item id: the most complete, and among those the most frequent. Empty values are ""."""
    columns = list(dict.fromkeys(filter(None, [mapping.item, mapping.name, mapping.parent, *mapping.levels])))
    cleaned = table[columns].map(_clean_value).dropna(subset=[mapping.item]).fillna("")
    cleaned[mapping.item] = cleaned[mapping.item].map(normalize_id)
    distinct_rows = cleaned.value_counts(sort=False).reset_index(name="tb_row_count")
    distinct_rows["tb_value_count"] = (distinct_rows[columns] != "").sum(axis=1)
    ranked = distinct_rows.sort_values(["tb_value_count", "tb_row_count"], ascending=False, kind="stable")
    return ranked.drop_duplicates(mapping.item).sort_index().to_dict("records")


def _compute_tree_paths(parents: dict[str, str | None], names: dict[str, str]) -> dict[str, list[str]]:
    """Return each node's names from its root down. A node with an unknown parent is a root, as is one of each cycle."""
    paths: dict[str, list[str]] = {}
    for start_node in parents:
        stack = [start_node]
        while start_node not in paths:
            node = stack[-1]
            parent = parents[node]
            if parent in paths:
                paths[stack.pop()] = [*paths[parent], names[node]]
            elif parent in parents and parent not in stack:
                stack.append(parent)
            else:
                if parent is not None:
                    reason = "is its own ancestor" if parent in stack else f"has the unknown parent {parent!r}"
                    log.warning("The node %r %s, so it becomes a top-level category.", node, reason)
                paths[stack.pop()] = [names[node]]
    return paths


def _build_tree_nodes(rows: list[Row], mapping: _ColumnMapping) -> list[tuple[str, list[str]]]:
    """Return (node, levels) for each row."""
    assert mapping.parent is not None
    parents = {}
    names = {}
    for row in rows:
        node = row[mapping.item]
        parents[node] = normalize_id(row[mapping.parent]) or None
        # A name such as "Home | Lamps" starts with its ancestors' names.
        full_name = row[mapping.name] if mapping.name else ""
        names[node] = full_name.strip("| ").rpartition(" | ")[2] or node
    return list(_compute_tree_paths(parents, names).items())


def _build_item(row: Row, mapping: _ColumnMapping, separator: str) -> tuple[str, str | None, list[str]]:
    """Return (item, name, levels)."""
    name = row[mapping.name] if mapping.name else ""
    levels = [level.strip() for column in mapping.levels for level in normalize_id(row[column]).split(separator)]
    return row[mapping.item], name or None, [level for level in levels if level]


def load_catalogue(
    connection: Connection,
    path: str | os.PathLike[str],
    *,
    item: str | None = None,
    name: str | None = None,
    categories: Sequence[str] = (),
    separator: str = ">",
    parent: str | None = None,
    replace: bool = False,
    encoding: str | None = None,
) -> CatalogueSummary:
    """Load the file at `path`. `Store.load_items` documents the parameters."""
    table = read_table(path, encoding)
    mapping = _resolve_column_mapping(table, path, item, name, categories, parent)
    rows = _deduplicate_rows(table, mapping)

    with acquire_write_lock(connection) as transaction:
        if mapping.parent:
            upsert_tree_nodes(transaction, _build_tree_nodes(rows, mapping), replace=replace)
        else:
            upsert_items(transaction, [_build_item(row, mapping, separator) for row in rows], replace=replace)
        derive_catalogue(transaction)
    analyze_catalogue(connection)
    return CatalogueSummary(
        items=fetch_scalar(connection, "SELECT count(*) FROM tb.items"),
        categories=fetch_scalar(connection, "SELECT count(DISTINCT category) FROM tb.item_categories"),
        items_with_events=fetch_scalar(
            connection, "SELECT count(*) FROM tb.items WHERE item IN (SELECT item FROM tb.pairs)"
        ),
    )
