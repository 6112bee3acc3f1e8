"""Defines many campaigns at once: from a file, from the top items, or from a category level."""

import os
from typing import Any, TypedDict

from tbstore.db.connection import Connection
from tbstore.db.queries.targeting.campaigns import read_top_items
from tbstore.errors import TbstoreError
from tbstore.targeting.campaigns.definition import MAX_NAME_LENGTH, Campaign, ItemIds, build_campaign
from tbstore.targeting.campaigns.repository import check_references
from tbstore.utils.ids import normalize_id

SCALAR_FIELDS_BY_COLUMN = {
    "event_type": "event_type",
    "category": "category",
    "window": "window_days",
    "exposure": "exposure_type",
}
LIST_FIELDS_BY_COLUMN = {"item": "items", "exposure_item": "exposure_items"}


class CampaignDefaults(TypedDict):
    """The arguments of `build_campaign` that the campaigns share."""

    event_type: str | None
    window_days: int
    exposure_type: str | None
    exposure_items: ItemIds


def define_campaigns(
    connection: Connection,
    defaults: CampaignDefaults,
    *,
    file: str | os.PathLike[str] | None,
    top_items: int | None,
    category: str | None,
    level: int | None,
) -> list[Campaign]:
    """Return the campaigns of `file`, of `level`, or of `top_items` and `category`, without saving them."""
    is_by_item = top_items is not None or category is not None
    if (file is not None) + (level is not None) + is_by_item != 1:
        raise TbstoreError(
            "Pass exactly one of --file, --level, and --top-items or --category; "
            f"got file={file!r}, level={level}, top_items={top_items}, category={category!r}."
        )
    if file is not None:
        campaigns = _read_campaign_file(file, defaults)
    elif level is not None:
        campaigns = _define_category_campaigns(connection, level, defaults)
    else:
        campaigns = _define_item_campaigns(connection, top_items, category, defaults)
    if not campaigns:
        raise TbstoreError("The options match no item or category, so no campaign was added.")
    return campaigns


def _define_item_campaigns(
    connection: Connection, limit: int | None, category: str | None, defaults: CampaignDefaults
) -> list[Campaign]:
    """Return a campaign, named after its item, for each of the `limit` items with the most converting users."""
    template = build_campaign("-", category=category, **defaults)
    check_references(connection, template)
    items = read_top_items(connection, template.conversion_filter, limit)
    return [build_campaign(item[:MAX_NAME_LENGTH], items=[item], **defaults) for item in items]


def _define_category_campaigns(connection: Connection, level: int, defaults: CampaignDefaults) -> list[Campaign]:
    rows = connection.execute("SELECT DISTINCT category FROM tb.item_categories WHERE depth = %s ORDER BY 1", [level])
    return [build_campaign(category[-MAX_NAME_LENGTH:], category=category, **defaults) for (category,) in rows]


def _read_campaign_file(path: str | os.PathLike[str], defaults: CampaignDefaults) -> list[Campaign]:
    """Return one campaign for each name, with the items of all its rows. Empty cells take `defaults`."""
    from tbstore.events.readers.tables import read_table

    table = read_table(path).rename(columns=lambda column: "_".join(column.lower().replace("-", " ").split()))
    table = table.rename(columns={"campaign": "name", "window_days": "window"})
    optional_columns = [*SCALAR_FIELDS_BY_COLUMN, *LIST_FIELDS_BY_COLUMN]
    if "name" not in table or set(table) - {"name", *optional_columns} or table["name"].isna().any():
        raise TbstoreError(
            f"{path} needs a name in every row, and may have the columns {', '.join(optional_columns)}. "
            f"Its columns are: {', '.join(table)}"
        )
    campaigns = []
    for name, rows in table.groupby(table["name"].map(normalize_id), sort=False):
        values_by_column = {column: list(rows[column].dropna().map(normalize_id).unique()) for column in table}
        fields = {**defaults, **_parse_fields(path, str(name), values_by_column)}
        campaigns.append(build_campaign(str(name), **fields))
    return campaigns


def _parse_fields(path: str | os.PathLike[str], name: str, values_by_column: dict[str, list[str]]) -> dict[str, Any]:
    """Return the arguments of `build_campaign` from the distinct values in the rows of the campaign `name`."""
    fields: dict[str, Any] = {}
    for column, field in LIST_FIELDS_BY_COLUMN.items():
        if values_by_column.get(column):
            fields[field] = values_by_column[column]
    for column, field in SCALAR_FIELDS_BY_COLUMN.items():
        values = values_by_column.get(column)
        if not values:
            continue
        if len(values) > 1 or (column == "window" and not values[0].isdecimal()):
            raise TbstoreError(f"{path}: the campaign {name!r} needs one valid {column}; got {values}.")
        fields[field] = int(values[0]) if column == "window" else values[0]
    return fields
