"""The lookup of a Feast feature view, whether its rows are computed by tbstore or stored by Feast."""

from collections.abc import Sequence

from feast import FeatureView
from feast.protos.feast.types.EntityKey_pb2 import EntityKey

from tbstore.features.online.plan import LookupRequest, Row, ViewLookup
from tbstore.serving.feast_internals import FeastRow
from tbstore.serving.lookups.protobufs import (
    decode_entity_key,
    encode_feature_values,
    get_value_types,
    parse_event_time,
)
from tbstore.serving.lookups.stored_rows import StoredRowLookup
from tbstore.serving.source import get_view_definition, is_tbstore_view


class FeastViewLookup(ViewLookup):
    """A ViewLookup that also accepts Feast's entity keys, and converts its rows to Feast's."""

    def __init__(self, feature_view: FeatureView, fields: Sequence[str]) -> None:
        super().__init__(get_view_definition(feature_view), fields)
        self.feature_view = feature_view
        self.view.check_fields(fields)
        self.value_types = get_value_types(self.view, fields)

    def build_entity_request(self, entity_keys: Sequence[EntityKey]) -> LookupRequest:
        keys = [decode_entity_key(entity_key) for entity_key in entity_keys]
        return self.build_request([[key[name] for key in keys] for name in self.view.keys])

    def convert_row(self, row: Row) -> FeastRow:
        return parse_event_time(self.get_as_of(row)), encode_feature_values(self.value_types, row)


def create_lookup(project: str, feature_view: FeatureView, fields: Sequence[str]) -> FeastViewLookup | StoredRowLookup:
    if is_tbstore_view(feature_view):
        return FeastViewLookup(feature_view, fields)
    return StoredRowLookup(project, feature_view)
