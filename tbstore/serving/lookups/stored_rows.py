"""The online rows of a user's own feature views, which Feast materializes or pushes into tbstore's database."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime

from feast import FeatureView, utils
from feast.infra.key_encoding_utils import serialize_entity_key
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Map, Value

from tbstore.db.connection import Connection, begin_transaction
from tbstore.db.queries.serving import feast_rows
from tbstore.features.online.plan import KeyColumns, LookupRequest, Row, Statement
from tbstore.serving.feast_internals import FeastRow
from tbstore.serving.lookups.protobufs import decode_entity_key
from tbstore.utils.ids import normalize_id
from tbstore.utils.user_keys import parse_user_keys_tag, select_user_keys

WrittenRow = tuple[EntityKey, dict[str, Value], datetime, datetime | None]  # Key, values, event and created time.

# The end of the running materialization's range, which Feast does not pass to online_write_batch.
materialization_end_time: ContextVar[datetime | None] = ContextVar("materialization_end_time", default=None)


def is_batch_only(feature_view: FeatureView) -> bool:
    """Return whether the batch source is the view's only source, so that the online rows must mirror it exactly."""
    return isinstance(feature_view, FeatureView) and feature_view.stream_source is None


def read_declared_keys(feature_view: FeatureView, rows: Sequence[WrittenRow]) -> dict[str, bool]:
    """Return what the view's tag says of each join key. `rows` have the names, which an on-demand view lacks."""
    return parse_user_keys_tag(feature_view.name, rows[0][0].join_keys, feature_view.tags) if rows else {}


def extract_user_ids(entity_key: EntityKey, declared_keys: Mapping[str, bool]) -> list[str]:
    """Return the normalized values of the user keys of `entity_key`."""
    values = decode_entity_key(entity_key)
    return [normalize_id(values[name]) for name in select_user_keys(values, declared_keys)]


class StoredRowLookup:
    """The lookup of a user's view. Its one key column has serialized entity keys."""

    is_sharded_by_user = False

    def __init__(self, project: str, feature_view: FeatureView) -> None:
        self._project = project
        self._view_name = feature_view.name
        self._ttl = getattr(feature_view, "ttl", None)  # An on-demand view has none.

    def build_statement(self, keys: KeyColumns, user_keys: list[int] | None) -> Statement:
        return feast_rows.build_select_statement(self._project, self._view_name, keys[0])

    def get_published_day(self, row: Row) -> None:
        return None

    def build_entity_request(self, entity_keys: Sequence[EntityKey]) -> LookupRequest:
        return self, [[serialize_entity_key(entity_key) for entity_key in entity_keys]]

    def convert_row(self, row: Row) -> FeastRow:
        event_time, features, _ = row
        if self._ttl and event_time + self._ttl < datetime.now(UTC):
            return None, None
        return event_time.astimezone(UTC), dict(Map.FromString(features).val)


def write_rows(connection: Connection, project: str, feature_view: FeatureView, rows: Sequence[WrittenRow]) -> None:
    """Store the row with the latest event time for each key in `rows`."""
    rows_by_time = sorted(rows, key=lambda row: utils.make_tzaware(row[2]))
    latest_rows = {serialize_entity_key(row[0]): row for row in rows_by_time}
    declared_keys = read_declared_keys(feature_view, rows)
    serialized_rows = []
    for serialized_key, (entity_key, values, event_time, _) in latest_rows.items():
        serialized_rows.append(
            feast_rows.SerializedRow(
                entity_key=serialized_key,
                user_ids=extract_user_ids(entity_key, declared_keys),
                event_at=utils.make_tzaware(event_time),
                features=Map(val=values).SerializeToString(),
            )
        )
    with begin_transaction(connection) as transaction:
        feast_rows.upsert_rows(
            transaction,
            project,
            feature_view.name,
            serialized_rows,
            overwrite_newer=is_batch_only(feature_view),
            keep_after=materialization_end_time.get(),
        )
