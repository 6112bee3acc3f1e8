"""The Feast data source of a tbstore view, and the mapping between Feast's feature views and tbstore's."""

import json
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

from feast import FeatureView, Field, RepoConfig, ValueType
from feast.errors import FeastError
from feast.feature_view import DUMMY_ENTITY_ID
from feast.protos.feast.core.DataSource_pb2 import DataSource as DataSourceProto
from feast.types import Array, Bool, FeastType, Float64, Int64, String

from tbstore.db.connection import Connection
from tbstore.errors import TbstoreError
from tbstore.features.views.builtin import VIEWS  # Users' features.py files import it from this module.
from tbstore.features.views.catalogue import read_declared_views
from tbstore.features.views.declared import FIELD_TYPES
from tbstore.features.views.definition import FieldType, View
from tbstore.features.views.registered import SQL_TYPES, build_registered_view, resolve_current_view
from tbstore.serving.feast_internals import CustomDataSource

if TYPE_CHECKING:
    from tbstore.db.snapshot import Snapshot

TIMESTAMP_FIELD = "event_timestamp"
FEAST_TYPES: dict[FieldType, FeastType] = {
    int: Int64,
    float: Float64,
    bool: Bool,
    str: String,
    list[int]: Array(Int64),
    list[float]: Array(Float64),
    list[str]: Array(String),
}


class RequestError(FeastError, KeyError):
    """An invalid request, such as one with a missing key or an unknown column."""

    __str__ = Exception.__str__  # KeyError would print the message's repr.

    def http_status_code(self) -> int:
        return 400


class TbstoreSource(CustomDataSource):
    """The source of the view `name`. That is its only option, so the inherited __eq__ and __hash__ are complete."""

    def __init__(self, name: str) -> None:
        if name not in VIEWS:
            raise TbstoreError(
                f"tbstore has no view {name!r} among the built-in ones: {', '.join(VIEWS)}. "
                "Import a declared view from the repo's features.py."
            )
        super().__init__(name=name, timestamp_field=TIMESTAMP_FIELD)

    @property
    def view(self) -> View:
        if self.name not in VIEWS:
            raise TbstoreError(f"{self.name} is not a readable tbstore view. Those are: {', '.join(VIEWS)}")
        return VIEWS[self.name]

    def fields(self) -> list[Field]:
        """Return the schema: keys, then features. Users' features.py files call this method."""
        view = self.view
        key_fields = [Field(name=key, dtype=String) for key in view.keys]
        return key_fields + [Field(name=name, dtype=FEAST_TYPES[dtype]) for name, dtype in view.fields.items()]

    def source_type(self) -> DataSourceProto.SourceType.ValueType:
        return DataSourceProto.CUSTOM_SOURCE

    @staticmethod
    def from_proto(data_source: DataSourceProto) -> "TbstoreSource":
        return TbstoreSource(data_source.name)

    def validate(self, config: RepoConfig) -> None:
        """Do nothing, as the constructor has checked the name."""

    def get_table_query_string(self) -> str:
        return self.name

    def get_table_column_names_and_types(self, config: RepoConfig) -> Iterable[tuple[str, str]]:
        return [(field.name, field.dtype.to_value_type().name) for field in self.fields()]

    @staticmethod
    def source_datatype_to_feast_value_type() -> Callable[[str], ValueType]:
        return ValueType.__getitem__


@lru_cache
def _parse_view(serialized_options: bytes) -> View:
    options = json.loads(serialized_options)
    fields = {name: FIELD_TYPES[sql_type] for name, sql_type in options["fields"].items()}
    return build_registered_view(options["view"], tuple(options["keys"]), fields, is_realtime=options["realtime"])


class DeclaredSource(TbstoreSource):
    """The source of a declared view or of the user attributes. It has their schema, for online reads."""

    def __init__(self, name: str, serialized_options: bytes) -> None:
        super(TbstoreSource, self).__init__(name=name, timestamp_field=TIMESTAMP_FIELD)
        self.serialized_options = serialized_options

    @staticmethod
    def from_view(view: View) -> "DeclaredSource":
        sql_types = {name: SQL_TYPES[field_type] for name, field_type in view.fields.items()}
        options = {"view": view.name, "keys": view.keys, "fields": sql_types, "version": view.version}
        options["realtime"] = view.is_realtime
        # The prefix leaves the view's name free for a user's own source.
        return DeclaredSource(f"tbstore_{view.name}", json.dumps(options).encode())

    @staticmethod
    def from_proto(data_source: DataSourceProto) -> "DeclaredSource":
        return DeclaredSource(data_source.name, data_source.custom_options.configuration)

    @property
    def view(self) -> View:
        return _parse_view(self.serialized_options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeclaredSource) and self.serialized_options == other.serialized_options

    def __hash__(self) -> int:
        return hash(self.serialized_options)


def is_declared_view(feature_view: object) -> bool:
    return isinstance(getattr(feature_view, "batch_source", None), DeclaredSource)


def is_tbstore_view(feature_view: object) -> bool:
    return isinstance(getattr(feature_view, "batch_source", None), TbstoreSource)


def is_realtime_view(feature_view: object) -> bool:
    """Return whether the registry has `feature_view` as a real-time view."""
    source = getattr(feature_view, "batch_source", None)
    has_view = isinstance(source, DeclaredSource) or getattr(source, "name", None) in VIEWS
    return isinstance(source, TbstoreSource) and has_view and source.view.is_realtime


def get_view_definition(feature_view: FeatureView) -> View:
    """Return the view as the registry has it. A declared one supports only online reads."""
    assert isinstance(feature_view.batch_source, TbstoreSource)
    return feature_view.batch_source.view


def read_current_definition(store: "Connection | Snapshot", feature_view: FeatureView, fields: Collection[str]) -> View:
    """Return the view as the store has it. Raise a StaleDefinitionError if `fields` differ from the registry's."""
    view = get_view_definition(feature_view)
    view.check_fields(fields)
    return resolve_current_view(view, fields, read_declared_views(store)) if is_declared_view(feature_view) else view


def get_join_keys(feature_view: FeatureView) -> list[str]:
    """Return the keys of any view: in the definition's order for a tbstore view, and without Feast's dummy key."""
    if is_tbstore_view(feature_view):
        return list(get_view_definition(feature_view).keys)
    return [key for key in feature_view.join_keys if key != DUMMY_ENTITY_ID]


def resolve_key_columns(feature_view: FeatureView, request_columns: Collection[str]) -> list[str]:
    """Return the name in `request_columns` of each join key, which a feature service may have renamed."""
    key_columns = [feature_view.projection.join_key_map.get(key, key) for key in get_join_keys(feature_view)]
    missing_columns = [column for column in key_columns if column not in request_columns]
    if missing_columns:
        raise RequestError(
            f"{feature_view.name} needs the keys {', '.join(key_columns)}. Missing: {', '.join(missing_columns)}."
        )
    return key_columns


def format_output_name(feature_view: FeatureView, field: str, full_feature_names: bool) -> str:
    return f"{feature_view.projection.name_to_use()}__{field}" if full_feature_names else field
