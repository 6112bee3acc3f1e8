"""The online rows of users' own Feast views, stored as serialized protobufs."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from tbstore.db.connection import Connection, Transaction
from tbstore.db.queries.events.keys import read_salt

_SELECT_ROWS = b"""
SELECT f.event_at, f.features, r.request_row FROM unnest($1::bytea[]) WITH ORDINALITY AS r (entity_key, request_row)
JOIN tb_private.feast_rows AS f ON (f.project, f.feature_view, f.entity_key) = ($2, $3, r.entity_key)
"""
# A row that is dated in the future is not kept, or no materialization could correct it.
_IS_KEPT = "(stored.event_at > %(keep_after)s::timestamptz AND stored.event_at <= now()) IS true"
_UPSERT_ROWS = f"""
INSERT INTO tb_private.feast_rows AS stored
    (project, feature_view, entity_key, user_key, other_user_keys, event_at, features)
SELECT %(project)s, %(view_name)s, entity_key, keys[1], nullif(keys[2:], '{{}}'), event_at, features
FROM unnest(%(entity_keys)s::bytea[], %(user_ids)s::json[], %(event_times)s::timestamptz[], %(features)s::bytea[])
    AS incoming (entity_key, user_ids, event_at, features),
    LATERAL (
        SELECT array_agg(tb_private.compute_user_key(id, %(salt)s)) FROM json_array_elements_text(user_ids) AS id
    ) AS computed (keys)
WHERE NOT EXISTS (SELECT 1 FROM tb_private.erased_users WHERE user_key = ANY(keys) OFFSET 0)
ORDER BY entity_key
ON CONFLICT (project, feature_view, entity_key) DO UPDATE
SET event_at = excluded.event_at, written_at = excluded.written_at, features = excluded.features,
    user_key = excluded.user_key, other_user_keys = excluded.other_user_keys
WHERE excluded.event_at >= stored.event_at OR (%(overwrite_newer)s AND NOT {_IS_KEPT})
"""


class SerializedRow(NamedTuple):
    entity_key: bytes
    user_ids: list[str]  # The values of its user keys.
    event_at: datetime
    features: bytes


def build_select_statement(project: str, view_name: str, entity_keys: list[bytes]) -> tuple[bytes, list[Any]]:
    """Return a raw query and its parameters. A row is event_at, features, and the 1-based index in `entity_keys`."""
    return _SELECT_ROWS, [entity_keys, project, view_name]


def upsert_rows(
    transaction: Transaction,
    project: str,
    view_name: str,
    rows: Sequence[SerializedRow],
    *,
    overwrite_newer: bool,
    keep_after: datetime | None,
) -> None:
    """Write `rows`, except those of erased users.

    A stored row with a later event_at is replaced only with `overwrite_newer`, and not if it is after `keep_after`.
    """
    # Wait for a running erasure in a separate statement, so that the upsert's snapshot includes its erased users.
    transaction.execute("LOCK TABLE tb_private.feast_rows IN ROW EXCLUSIVE MODE")
    transaction.execute(
        _UPSERT_ROWS,
        {
            "project": project,
            "view_name": view_name,
            "entity_keys": [row.entity_key for row in rows],
            "user_ids": [json.dumps(row.user_ids, ensure_ascii=False) for row in rows],
            "salt": read_salt(transaction),
            "event_times": [row.event_at for row in rows],
            "features": [row.features for row in rows],
            "overwrite_newer": overwrite_newer,
            "keep_after": keep_after,
        },
    )


def delete_rows(
    connection: Connection,
    project: str,
    view_name: str,
    written_before: datetime | None = None,
    keep_after: datetime | None = None,
) -> None:
    connection.execute(
        "DELETE FROM tb_private.feast_rows AS stored WHERE (project, feature_view) = (%(project)s, %(view_name)s) "
        f"AND written_at < coalesce(%(written_before)s::timestamptz, 'infinity') AND NOT {_IS_KEPT}",
        {"project": project, "view_name": view_name, "written_before": written_before, "keep_after": keep_after},
    )
