"""Conversions between Python values and Feast's protobufs, for the few types that tbstore's views have."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from feast import ValueType
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.type_map import feast_value_type_to_python_type

from tbstore.features.online.plan import Row
from tbstore.features.views.definition import View
from tbstore.serving.source import FEAST_TYPES

_PROTO_FIELDS = {
    ValueType.INT64: "int64_val",
    ValueType.DOUBLE: "double_val",
    ValueType.BOOL: "bool_val",
    ValueType.STRING: "string_val",
    ValueType.INT64_LIST: "int64_list_val",
    ValueType.DOUBLE_LIST: "double_list_val",
    ValueType.STRING_LIST: "string_list_val",
}
_VALUE_TYPES = {field_type: feast_type.to_value_type() for field_type, feast_type in FEAST_TYPES.items()}


def get_value_types(view: View, fields: Iterable[str]) -> dict[str, ValueType]:
    return {field: _VALUE_TYPES[view.fields[field]] for field in fields}


def set_proto_value(target: Value, value: Any, value_type: ValueType) -> Value:
    if isinstance(value, list):
        getattr(target, _PROTO_FIELDS[value_type]).val.extend(value)
    else:
        setattr(target, _PROTO_FIELDS[value_type], value)
    return target


def encode_feature_values(value_types: dict[str, ValueType], row: Row) -> dict[str, Value]:
    """Encode the leading values of `row`, one for each field in `value_types`."""
    return {
        field: Value() if value is None else set_proto_value(Value(), value, value_type)
        for (field, value_type), value in zip(value_types.items(), row, strict=False)
    }


def decode_entity_key(entity_key: EntityKey) -> dict[str, Any]:
    values = map(feast_value_type_to_python_type, entity_key.entity_values)
    return dict(zip(entity_key.join_keys, values, strict=True))


@lru_cache(maxsize=16)
def parse_event_time(as_of: str) -> datetime:
    """Return the event time that Feast reports for a row: midnight UTC of the day `as_of`, or its UTC time."""
    return datetime.fromisoformat(as_of).replace(tzinfo=UTC)
