"""Reads which features the feature services and on-demand views of Feast's registry use."""

from collections.abc import Iterable, Iterator
from typing import Any

from feast.protos.feast.core.FeatureService_pb2 import FeatureService
from feast.protos.feast.core.OnDemandFeatureView_pb2 import OnDemandFeatureView

_Columns = list[tuple[str, str]]  # Each is a view and one of its columns.


def iter_registry_uses(messages: Iterable[tuple[bool, bytes]]) -> Iterator[tuple[str, str, str]]:
    """Yield a view, a column and its user. Each of `messages` is whether it is a service, and its protobuf."""
    services = []
    inputs_by_view: dict[str, _Columns] = {}
    for is_service, message in messages:
        if is_service:
            services.append(FeatureService.FromString(message).spec)
            continue
        view = OnDemandFeatureView.FromString(message).spec
        inputs_by_view[view.name] = [column for source in view.sources.values() for column in _list_inputs(source)]
        yield from ((*column, f"on-demand view {view.name}") for column in inputs_by_view[view.name])
    for service in services:
        for projection in service.features:
            # A service also reads the inputs of its on-demand views.
            columns = inputs_by_view.get(projection.feature_view_name) or _list_projected_columns(projection)
            yield from ((*column, f"feature service {service.name}") for column in columns)


def _list_inputs(source: Any) -> _Columns:
    if source.HasField("feature_view"):
        view = source.feature_view.spec
        return [(view.name, column.name) for column in view.features]
    return _list_projected_columns(source.feature_view_projection)


def _list_projected_columns(projection: Any) -> _Columns:
    return [(projection.feature_view_name, column.name) for column in projection.feature_columns]
