"""An online response that builds its protobuf only when that is accessed."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
from feast import ValueType
from feast.online_response import OnlineResponse
from feast.protos.feast.serving.ServingService_pb2 import FieldStatus, GetOnlineFeaturesResponse

from tbstore.features.online.plan import LookupResult, Row
from tbstore.serving.lookups.protobufs import parse_event_time, set_proto_value
from tbstore.serving.lookups.view_lookup import FeastViewLookup

TextColumns = dict[str, list[str]]


class RequestedView(NamedTuple):
    lookup: FeastViewLookup
    key_columns: list[str]  # The request's column for each key of the view.
    output_names: list[str]  # The response's column for each field of the lookup.


class LazyResponse(OnlineResponse):
    """The request's `entities`, followed by the fields of `views`, whose rows are in `results`."""

    def __init__(
        self,
        entities: TextColumns,
        views: Sequence[RequestedView],
        results: Sequence[LookupResult],
        value_types: dict[str, ValueType],
    ) -> None:
        # The base class is initialized on demand, which saves about 5% of a read that only calls to_dict.
        self._value_types = value_types
        self._entities = entities
        self._views = views
        self._results = results

    def to_dict(self, include_event_timestamps: bool = False) -> dict[str, Any]:
        # Once the protobuf exists, a caller may have modified it.
        if include_event_timestamps or "proto" in vars(self):
            self._initialize_base()
            return super().to_dict(include_event_timestamps)
        columns: dict[str, Any] = {name: list(values) for name, values in self._entities.items()}
        for view, rows in zip(self._views, self._results, strict=True):
            if len(rows) == 1 and rows[0]:  # The most frequent request, which needs no loop over rows.
                for name, value in zip(view.output_names, rows[0], strict=False):
                    columns[name] = [value]
            else:
                for index, name in enumerate(view.output_names):
                    columns[name] = [row and row[index] for row in rows]
        return columns

    def to_arrow(self, include_event_timestamps: bool = False) -> pa.Table:
        self._initialize_base()
        return super().to_arrow(include_event_timestamps)

    def _initialize_base(self) -> None:
        """Pass the value types to the base class, without building the protobuf."""
        if "proto" in vars(self):
            super().__init__(self.proto, self._value_types)
        else:
            super().__init__(GetOnlineFeaturesResponse(), self._value_types)
            del self.proto  # The instance attribute would hide the cached property.

    @cached_property
    def proto(self) -> GetOnlineFeaturesResponse:  # type: ignore[override]
        response = GetOnlineFeaturesResponse()
        column_names = response.metadata.feature_names.val
        column_names.extend(self._entities)
        for values in self._entities.values():
            _append_columns(response, [ValueType.STRING], [(value,) for value in values], [0] * len(values))
        for (lookup, _, output_names), rows in zip(self._views, self._results, strict=True):
            column_names.extend(output_names)
            event_seconds = [int(parse_event_time(lookup.get_as_of(row)).timestamp()) if row else 0 for row in rows]
            _append_columns(response, [lookup.value_types[field] for field in lookup.fields], rows, event_seconds)
        return response


def _append_columns(
    response: GetOnlineFeaturesResponse,
    value_types: list[ValueType],
    rows: Sequence[Row | None],
    event_seconds: list[int],
) -> None:
    """Append one column for each of `value_types`. `event_seconds` has the Unix time of each of `rows`."""
    # The columns share their timestamps and most statuses, and copying those is faster than setting them.
    template = GetOnlineFeaturesResponse.FeatureVector(statuses=[FieldStatus.PRESENT] * len(rows))
    for seconds in event_seconds:
        template.event_timestamps.add(seconds=seconds)
    serialized_template = template.SerializeToString()
    for column_index, value_type in enumerate(value_types):
        vector = response.results.add()
        vector.MergeFromString(serialized_template)
        for row_index, row in enumerate(rows):
            target = vector.values.add()
            if row is None:
                vector.statuses[row_index] = FieldStatus.NOT_FOUND
            elif row[column_index] is not None:  # As in Feast, a null in an existing row is PRESENT.
                set_proto_value(target, row[column_index], value_type)
