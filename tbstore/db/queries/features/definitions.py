"""The stored versions of declared views, and what their definitions can refer to."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, NamedTuple

from tbstore.db.connection import Connection, Transaction, fetch_json

if TYPE_CHECKING:
    from tbstore.db.snapshot import Snapshot

# One text, which a snapshot can fetch too.
_SELECT_CURRENT_VIEWS = """
SELECT coalesce(json_agg(json_build_array(
    name, version, definition, inputs, columns, origin, rollup_name, (SELECT timezone FROM tb.settings)
) ORDER BY name), '[]')::text
FROM tb.feature_views WHERE is_current
"""
_SELECT_INPUTS = """
SELECT kind, name, CASE kind WHEN 'measure' THEN 'float8' ELSE 'text' END FROM tb_private.attributes
UNION ALL SELECT 'attribute', name, data_type FROM tb.user_attribute_types ORDER BY 2
"""
_SELECT_EVENT_TYPES = """
SELECT event_type FROM tb_private.segments UNION SELECT event_type FROM tb_private.pushed_events ORDER BY 1
"""
_INSERT_VERSION = """
INSERT INTO tb_private.view_definitions (
    name, version, definition, inputs, columns, origin,
    digest, rollup_name, rollup_dependencies, is_by_user, lookback_days
)
VALUES (%s, %s, %s, %s, %s, %s, '', '', '{}', false, 0)
"""


class StoredView(NamedTuple):
    name: str
    version: int
    definition: dict[str, Any]
    inputs: dict[str, dict[str, Any]]
    columns: list[dict[str, Any]]
    origin: str | None
    rollup_name: str
    timezone: str


class Consumer(NamedTuple):
    column_name: str | None
    kind: str
    name: str
    fingerprint: str | None


def read_current_views(source: Connection | Snapshot) -> list[StoredView]:
    return [StoredView(*row) for row in fetch_json(source, _SELECT_CURRENT_VIEWS)]


def read_inputs(connection: Connection) -> list[tuple[Any, ...]]:
    """Return the kind, name and type of each property, measure and user attribute."""
    return connection.execute(_SELECT_INPUTS).fetchall()


def list_event_types(connection: Connection) -> list[str]:
    return [event_type for (event_type,) in connection.execute(_SELECT_EVENT_TYPES)]


def list_consumers(connection: Connection, view_name: str) -> list[Consumer]:
    query = (
        "SELECT column_name, kind, name, fingerprint FROM tb.feature_consumers WHERE view_name = %s ORDER BY 2, 3, 1"
    )
    return [Consumer(*row) for row in connection.execute(query, [view_name])]


def read_next_version(connection: Connection, name: str) -> int:
    query = "SELECT coalesce(max(version), 0) + 1 FROM tb_private.view_definitions WHERE name = %s"
    return connection.execute(query, [name]).fetchall()[0][0]


def retire_view(transaction: Transaction, name: str) -> None:
    transaction.execute(
        "UPDATE tb_private.view_definitions SET retired_at = clock_timestamp() WHERE name = %s AND retired_at IS NULL",
        [name],
    )


def insert_version(transaction: Transaction, view: StoredView) -> None:
    """Make `view` the current version. tbstore.db.declared_views then creates its objects."""
    retire_view(transaction, view.name)
    documents = map(json.dumps, (view.definition, view.inputs, view.columns))
    transaction.execute(_INSERT_VERSION, [view.name, view.version, *documents, view.origin])


def update_origin(transaction: Transaction, name: str, origin: str | None) -> None:
    transaction.execute(
        "UPDATE tb_private.view_definitions SET origin = %s WHERE name = %s AND retired_at IS NULL", [origin, name]
    )


def has_declared_views(connection: Connection) -> bool:
    return bool(connection.execute("SELECT FROM tb_private.view_definitions WHERE retired_at IS NULL").rowcount)
