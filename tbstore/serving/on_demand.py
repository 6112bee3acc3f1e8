"""Materializes the on-demand views that have write_to_online_store.

Feast does that without the compute engine: before the refresh, only for source rows within the date range, and with no
deletes. `feast_hooks` therefore defers these views to this module.
"""

from datetime import UTC, datetime

import pyarrow as pa
from feast import FeatureStore, FeatureView, OnDemandFeatureView, utils
from feast.types import from_feast_to_pyarrow_type

from tbstore.db.connection import fetch_scalar
from tbstore.db.queries.serving import feast_rows
from tbstore.errors import TbstoreError
from tbstore.serving.config import open_store_connection
from tbstore.serving.historical.on_demand_inputs import read_inputs
from tbstore.serving.realtime_guard import check_stored_sources
from tbstore.serving.source import is_realtime_view, is_tbstore_view
from tbstore.utils.progress import log

WRITE_BATCH_SIZE = 10_000


def list_source_views(store: FeatureStore, view: OnDemandFeatureView) -> list[FeatureView]:
    """Return the feature views that `view` reads, each with the projection that selects its input features."""
    return [
        store.registry.get_any_feature_view(projection.name, store.project).with_projection(projection)
        for projection in view.source_feature_view_projections.values()
    ]


def list_stored_views(store: FeatureStore) -> list[OnDemandFeatureView]:
    return [view for view in store.list_on_demand_feature_views() if view.write_to_online_store]


def delete_view_rows(store: FeatureStore, views: list[OnDemandFeatureView]) -> None:
    """Delete the online rows of `views`, as Feast does for a removed view of another type."""
    if views:
        store.provider.update_infra(
            store.project, views, tables_to_keep=[], entities_to_delete=[], entities_to_keep=[], partial=True
        )


def has_tbstore_source(store: FeatureStore, view: OnDemandFeatureView) -> bool:
    return not view.source_request_sources and any(map(is_tbstore_view, list_source_views(store, view)))


def materialize_on_demand_view(store: FeatureStore, view: OnDemandFeatureView, end_time: datetime) -> None:
    """Recompute all rows of `view` from the current values of its sources, and delete its other rows."""
    if view.source_request_sources:
        log.warning("%s has request inputs, so it is not materialized. Use write_to_online_store.", view.name)
        return
    sources = list_source_views(store, view)
    check_stored_sources([view], [source.name for source in sources if is_realtime_view(source)])
    source_time = max(utils.make_tzaware(end_time), datetime.now(UTC))
    with open_store_connection(store.config.offline_store) as connection:
        started_at = fetch_scalar(connection, "SELECT clock_timestamp()")
        inputs = read_inputs(connection, view.name, sources, source_time)
        if len(inputs):
            _write_rows(store, view, _transform_inputs(view, inputs))
        feast_rows.delete_rows(connection, store.project, view.name, written_before=started_at)


def _transform_inputs(view: OnDemandFeatureView, inputs: pa.Table) -> pa.Table:
    """Return the keys and features of `view`, from the same call of its function as in historical retrieval."""
    outputs = view.transform_arrow(inputs)
    columns = {feature.name: outputs[feature.name] for feature in view.features}
    for key in view.entity_columns:
        if key.name in outputs.column_names:
            key_column = outputs[key.name]
        elif key.name in inputs.column_names and len(inputs) == len(outputs):
            key_column = inputs[key.name]
        else:
            raise TbstoreError(f"The rows of {view.name} have no key {key.name!r}. Return it from the view's function.")
        columns[key.name] = key_column.cast(from_feast_to_pyarrow_type(key.dtype))
    rows = pa.table(columns)
    if rows.group_by(view.join_keys).aggregate([]).num_rows < len(rows):
        raise TbstoreError(
            f"{view.name} has several rows for one value of {', '.join(view.join_keys)}. "
            "Give it all the entities of its sources, or aggregate the rows in its function."
        )
    return rows


def _write_rows(store: FeatureStore, view: OnDemandFeatureView, rows: pa.Table) -> None:
    for batch in rows.to_batches(WRITE_BATCH_SIZE):
        # Unlike write_to_online_store, this also writes a batch whose features are all null.
        store.provider.ingest_df(view, batch.to_pandas(integer_object_nulls=True))
