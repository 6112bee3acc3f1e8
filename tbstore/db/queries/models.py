"""Versioned models in Postgres, stored as JSON so that they do not depend on a library's version."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tbstore.db.connection import Connection, begin_transaction

Json = dict[str, Any]

_SELECT_MODELS = "SELECT model_id, name, version, settings, figures, parameters FROM tb_private.models"
_INSERT_MODELS = """
INSERT INTO tb_private.models (kind, name, version, settings, figures, parameters)
SELECT kind, name, (
    SELECT coalesce(max(version), 0) + 1 FROM tb_private.models WHERE (kind, name) = (batch.kind, new.name)
), settings::jsonb, figures::jsonb, parameters::json
FROM (VALUES (%s)) AS batch (kind),
    unnest(%b::text[], %b::text[], %b::text[], %b::text[]) AS new (name, settings, figures, parameters)
RETURNING model_id, name, version
"""


@dataclass(frozen=True)
class StoredModel:
    model_id: int
    name: str
    version: int
    settings: Json  # The options that it was trained with.
    metrics: Json  # Evaluation metrics.
    parameters: Json  # Fitted values, such as weights or trees.


def _encode_non_json_value(value: Any) -> Any:
    """Convert NumPy arrays and scalars to Python's types, and other values, such as dates, to strings."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _serialize_json(document: Json) -> str:
    return json.dumps(document, allow_nan=False, default=_encode_non_json_value)


def add_model_versions(
    connection: Connection, kind: str, models: dict[str, tuple[Json, Json, Json]]
) -> list[tuple[int, str, int]]:
    """Store each name's (settings, metrics, parameters) as its next version, and return (model_id, name, version)."""
    columns = [[_serialize_json(documents[index]) for documents in models.values()] for index in range(3)]
    with begin_transaction(connection) as transaction:
        # Without the lock, two concurrent training runs would choose the same version.
        transaction.execute("LOCK TABLE tb_private.models IN SHARE ROW EXCLUSIVE MODE")
        return transaction.execute(_INSERT_MODELS, [kind, list(models), *columns]).fetchall()


def load_campaign_models(connection: Connection, campaign_names: Sequence[str]) -> list[StoredModel]:
    """Return the active model of each campaign in `campaign_names` that has one."""
    query = f"{_SELECT_MODELS} WHERE model_id IN (SELECT model_id FROM tb_private.campaigns WHERE name = ANY(%s))"
    return [StoredModel(*row) for row in connection.execute(query, [list(campaign_names)])]


def load_model(connection: Connection, kind: str, name: str, version: int | None = None) -> StoredModel | None:
    """Return `version` of a model, by default the latest, or None if it does not exist."""
    query = f"{_SELECT_MODELS} WHERE kind = %s AND name = %s AND version = coalesce(%s, version)"
    row = connection.execute(f"{query} ORDER BY version DESC LIMIT 1", [kind, name, version]).fetchone()
    return None if row is None else StoredModel(*row)
