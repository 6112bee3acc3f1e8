"""Validates online requests, and prepares those that can skip Feast's conversion to protobufs and back.

That conversion takes longer than the read. A request can skip it if it has only tbstore's views, and text keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feast import ValueType

from tbstore.features.online.plan import LookupRequest, LookupResult
from tbstore.serving.feast_internals import RequestContext
from tbstore.serving.lookups.response import LazyResponse, RequestedView, TextColumns
from tbstore.serving.lookups.view_lookup import FeastViewLookup
from tbstore.serving.source import RequestError, format_output_name, is_tbstore_view, resolve_key_columns

EntityRows = list[dict[str, Any]] | Mapping[str, Any]  # By row, or by column.

MAX_PREPARED_REQUESTS = 1000


@dataclass(frozen=True)
class PreparedRequest:
    """Everything that follows from a request's features and column names, and so can be reused."""

    context: RequestContext  # Referenced so that no other object gets the id in the cache key.
    views: list[RequestedView]
    value_types: dict[str, ValueType]  # By output name.


class BoundRequest:
    """A prepared request with the key values of one call."""

    def __init__(self, prepared: PreparedRequest, entities: TextColumns) -> None:
        self._prepared = prepared
        self._entities = entities
        self.lookup_requests: list[LookupRequest] = [
            view.lookup.build_request([entities[name] for name in view.key_columns]) for view in prepared.views
        ]

    def build_response(self, results: list[LookupResult]) -> LazyResponse:
        return LazyResponse(self._entities, self._prepared.views, results, self._prepared.value_types)


class PreparedRequestCache:
    def __init__(self) -> None:
        self._prepared_requests: dict[tuple[int, tuple[str, ...]], PreparedRequest] = {}

    def bind_request(
        self, context: RequestContext, entity_rows: EntityRows, full_feature_names: bool
    ) -> BoundRequest | None:
        """Bind `entity_rows` to the prepared request for `context`. Return None if Feast must handle the request."""
        entities = _convert_to_text_columns(entity_rows)
        if entities is None:
            return None
        column_names = tuple(entities)
        cache_key = id(context.fields_by_view), column_names
        prepared = self._prepared_requests.get(cache_key)
        if prepared is None:
            if not _can_prepare_request(context, column_names):
                return None
            if len(self._prepared_requests) >= MAX_PREPARED_REQUESTS:
                self._prepared_requests.clear()
            prepared = self._prepared_requests[cache_key] = _prepare_request(context, column_names, full_feature_names)
        return BoundRequest(prepared, entities)


def _can_prepare_request(context: RequestContext, column_names: tuple[str, ...]) -> bool:
    if context.on_demand_views or not context.join_keys.issuperset(column_names):
        return False
    # Feast raises the error for a reference to a view's version, which this store does not support.
    return all(is_tbstore_view(view) and view.projection.version_tag is None for view, _ in context.fields_by_view)


def _prepare_request(
    context: RequestContext, column_names: tuple[str, ...], full_feature_names: bool
) -> PreparedRequest:
    views = []
    value_types: dict[str, ValueType] = {}
    for feature_view, fields in context.fields_by_view:
        lookup = FeastViewLookup(feature_view, fields)
        output_names = [format_output_name(feature_view, field, full_feature_names) for field in fields]
        views.append(RequestedView(lookup, resolve_key_columns(feature_view, column_names), output_names))
        value_types.update(zip(output_names, (lookup.value_types[field] for field in fields), strict=True))
    return PreparedRequest(context, views, value_types)


def _convert_to_text_columns(entity_rows: EntityRows) -> TextColumns | None:
    """Return `entity_rows` by column, or None unless all columns have the same length and only strings."""
    if isinstance(entity_rows, list) and len(entity_rows) == 1:  # The most frequent request.
        columns = {name: [value] for name, value in entity_rows[0].items()}
    elif isinstance(entity_rows, list) and entity_rows:
        names = entity_rows[0].keys()
        if any(row.keys() != names for row in entity_rows):
            return None
        columns = {name: [row[name] for row in entity_rows] for name in names}
    elif isinstance(entity_rows, Mapping) and all(isinstance(column, Sequence) for column in entity_rows.values()):
        columns = {name: list(column) for name, column in entity_rows.items()}
        if len(set(map(len, columns.values()))) != 1:
            return None
    else:
        return None
    is_text = {type(value) for column in columns.values() for value in column} == {str}
    return columns if is_text else None


def validate_entity_rows(entity_rows: EntityRows, context: RequestContext) -> None:
    """Raise a RequestError where Feast would fail obscurely, or silently drop an unknown column."""
    if isinstance(entity_rows, Mapping):
        column_names = set(entity_rows)
        if not column_names and context.join_keys:
            raise RequestError(f"The request has no entities. Add the keys {', '.join(sorted(context.join_keys))}.")
        for name, values in entity_rows.items():
            if name in context.join_keys and isinstance(values, list) and values and values.count(None) == len(values):
                raise RequestError(f"Every {name} in the request is null.")
    else:
        column_names = {name for row in entity_rows for name in row}
    known_names = {*context.join_keys_by_entity_name, *context.join_keys, *context.request_data_columns}
    # Feast does not list the inputs of a view with write_to_online_store, whose read accepts and ignores them.
    known_names.update(name for view in context.on_demand_views for name in view.get_request_data_schema())
    unknown_names = column_names - known_names
    if unknown_names:
        raise RequestError(
            f"The request has the unknown column {min(unknown_names)!r}, which is no key or input of the requested "
            "views. Correct its name, or remove it."
        )
