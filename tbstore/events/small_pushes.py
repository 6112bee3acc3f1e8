"""Stores a push of a few events in one statement. For so few, NumPy's overhead and the round trips would dominate.

This is only a shortcut. It leaves any row that is bad, skipped or possibly loaded already to `pushes`.
"""

import json
from collections import Counter
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
from psycopg.errors import LockNotAvailable

from tbstore.db.connection import Connection
from tbstore.db.queries.events import pushes
from tbstore.errors import LoadError
from tbstore.events.binary_copy import EPOCH_MICROSECONDS
from tbstore.events.ledger import UNIX_EPOCH
from tbstore.events.push_identities import DERIVED_ID_FIELDS, derive_event_id, hash_event_type, hash_item
from tbstore.events.staging.hashing import NO_EVENT_ID, hash_event_id
from tbstore.events.summaries import PushSummary
from tbstore.events.validation import currencies, placeholders
from tbstore.events.validation.pushes import select_columns, validate_small_push
from tbstore.events.validation.rows import EVENT, DayLimits
from tbstore.utils.days import from_day_number
from tbstore.utils.ids import normalize_event_type, normalize_event_user_id

MAX_SMALL_ROW_COUNT = 50


def _build_records(rows: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """Return the columns of pushed_events for the validated `rows`, or None if one is not a plain event."""
    records = []
    occurrences: Counter[tuple[object, ...]] = Counter()
    for row in sorted(rows, key=lambda row: row["time"]):  # The earliest of equal ids is kept.
        user_id = normalize_event_user_id(row["user"])
        if row["status"] != EVENT or not user_id or placeholders.is_sentinel(user_id):
            return None
        event_type = normalize_event_type(row["event_type"])
        item = placeholders.normalize_event_item(row["item"])
        attributes = "" if row.get("attributes", "{}") == "{}" else row["attributes"]
        event_id = hash_event_id(row.get("event_id", ""))
        if event_id == NO_EVENT_ID:
            key = (user_id, event_type, item, attributes, row["time"], row["value"])
            fields = DERIVED_ID_FIELDS.pack(row["time"] - EPOCH_MICROSECONDS, row["value"], occurrences[key])
            event_id = derive_event_id(fields, attributes)
            occurrences[key] += 1
        records.append(
            {
                "user_id": user_id,
                "event_type": event_type,
                "item": item,
                "event_id": event_id,
                "pair_hash": hash_event_type(event_type) ^ hash_item(item),
                "event_time": (UNIX_EPOCH + timedelta(microseconds=row["time"])).isoformat(),
                "day": from_day_number(row["day"]).isoformat(),
                "value": row["value"],
                "attributes": json.loads(attributes) if attributes else None,
            }
        )
    return records


def try_small_push(
    connection: Connection, table: pa.Table, settings: pushes.PushSettings, default_time: datetime
) -> PushSummary | None:
    """Return None, with nothing stored, unless all rows are plain events and `settings` are still the store's."""
    if len(table) > MAX_SMALL_ROW_COUNT:
        return None
    try:
        used_table, options, ignored_columns = select_columns(table, settings.attribute_kinds, default_time)
        rows = validate_small_push(used_table, options, settings.timezone, DayLimits(settings.kept_from))
        records = rows and _build_records(rows)
        if not (rows and records):
            return None
        labels = currencies.parse_labels([row.get("currency", "") for row in rows])
        currencies.check_single_currency(labels, "The push", "")
        accepted = pushes.insert_small_push(connection, records, settings, sorted(labels))
    except (LoadError, LockNotAvailable):
        return None
    if accepted is None:
        return None
    return PushSummary(accepted=accepted, deduplicated=len(table) - accepted, ignored_columns=ignored_columns)
