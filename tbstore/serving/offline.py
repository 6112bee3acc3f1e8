"""The offline store, for tbstore's views and for a user's own PostgreSQLSource views in the same database."""

import os
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from feast import FeatureView, FileSource, OnDemandFeatureView, RepoConfig
from feast.data_source import DataSource
from feast.feature_view import DUMMY_ENTITY_ID, DUMMY_ENTITY_VAL
from feast.infra.offline_stores.offline_store import OfflineStore, RetrievalJob
from feast.infra.offline_stores.offline_utils import infer_event_timestamp_from_entity_df
from feast.infra.registry.base_registry import BaseRegistry
from psycopg.conninfo import conninfo_to_dict

from tbstore.db.connection import resolve_url
from tbstore.db.queries.settings import read_settings
from tbstore.errors import TbstoreError
from tbstore.events.pushes import push_events
from tbstore.features.times import parse_times
from tbstore.serving.config import StoreConfig, open_store_connection
from tbstore.serving.feast_hooks import NAIVE_COLUMNS_ATTRIBUTE, install_hooks
from tbstore.serving.historical import postgres_sources
from tbstore.serving.historical.entity_rows import generate_entity_rows
from tbstore.serving.historical.jobs import PointInTimeJob, SourceScanJob, plan_view_join
from tbstore.serving.pushes import is_push_view
from tbstore.serving.source import TbstoreSource

# PostgreSQLSource reads its column types with these settings of Feast's own Postgres store.
_CONNINFO_KEYS_BY_SETTING = {
    **{key: key for key in ("host", "port", "user", "password", "sslmode", "keepalives_idle")},
    **{f"{key}_path": key for key in ("sslkey", "sslcert", "sslrootcert")},
    "database": "dbname",
    "db_schema": "schema",
}

install_hooks()  # Feast imports this module whenever it loads a repo that uses tbstore.


class TbstoreOfflineStoreConfig(StoreConfig):
    type: Literal["tbstore.serving.offline.TbstoreOfflineStore"] = "tbstore.serving.offline.TbstoreOfflineStore"

    def __getattr__(self, name: str) -> Any:
        if name not in _CONNINFO_KEYS_BY_SETTING:
            return super().__getattr__(name)  # type: ignore[misc]
        defaults = {"port": os.environ.get("PGPORT", 5432), "schema": "public"}
        return (defaults | conninfo_to_dict(resolve_url(self.db))).get(_CONNINFO_KEYS_BY_SETTING[name])


class TbstoreOfflineStore(OfflineStore):
    supports_filter_by_created_timestamp = True

    @staticmethod
    def get_historical_features(
        config: RepoConfig,
        feature_views: list[FeatureView],
        feature_refs: list[str],
        entity_df: pd.DataFrame | str | None,
        registry: BaseRegistry,
        project: str,
        full_feature_names: bool = False,
        *,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
        filter_by_created_timestamp: bool = False,
        **kwargs: Any,
    ) -> RetrievalJob:
        with open_store_connection(config.offline_store) as connection:
            url = connection.url
            store_zone = read_settings(connection).timezone
        fields_by_view = _group_feature_refs(feature_refs, feature_views)
        if entity_df is None:
            end_date = end_date or datetime.now(UTC)
            entities = generate_entity_rows(url, list(fields_by_view), start_date, end_date, store_zone)
        elif isinstance(entity_df, str):
            entities = postgres_sources.fetch_table(url, entity_df).to_pandas(date_as_object=False)
        else:
            entities = entity_df
        time_column = infer_event_timestamp_from_entity_df(dict(entities.dtypes))
        # Undo Feast's localization to UTC, so that parse_times reads a naive time in the store's zone.
        if time_column in entities.attrs.pop(NAIVE_COLUMNS_ATTRIBUTE, []) and store_zone != "UTC":
            entities = entities.assign(**{time_column: entities[time_column].dt.tz_localize(None)})
        return PointInTimeJob(
            url=url,
            entities=entities,
            times=parse_times(entities[time_column], store_zone),
            joins=[
                plan_view_join(feature_view, fields, entities, filter_by_created_timestamp)
                for feature_view, fields in fields_by_view.items()
            ],
            feature_refs=feature_refs,
            uses_full_names=full_feature_names,
            on_demand_views=OnDemandFeatureView.get_requested_odfvs(feature_refs, project, registry),
        )

    @staticmethod
    def pull_all_from_table_or_query(
        config: RepoConfig,
        data_source: DataSource,
        join_key_columns: list[str],
        feature_name_columns: list[str],
        timestamp_field: str,
        created_timestamp_column: str | None = None,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
        *,
        latest_only: bool = False,
    ) -> RetrievalJob:
        if isinstance(data_source, TbstoreSource):
            raise TbstoreError(
                "Only TbstoreEngine can materialize tbstore's views, because it deletes lapsed and erased users. "
                "Set batch_engine's type to tbstore.serving.engine.TbstoreEngine: it handles your own views too."
            )
        time_columns = filter(None, [timestamp_field, created_timestamp_column])
        columns = [*join_key_columns, *feature_name_columns, *time_columns] if feature_name_columns else []
        if isinstance(data_source, FileSource):  # A saved dataset.
            return SourceScanJob(partial(pq.read_table, data_source.path, columns=columns or None))
        query = postgres_sources.build_time_range_query(
            data_source, columns, timestamp_field, start_date, end_date, join_key_columns if latest_only else None
        )
        if not join_key_columns:
            query = f"SELECT *, '{DUMMY_ENTITY_VAL}' AS {DUMMY_ENTITY_ID} FROM ({query}) AS keyless"
        return SourceScanJob(partial(postgres_sources.fetch_table, resolve_url(config.offline_store.db), query))

    @staticmethod
    def pull_latest_from_table_or_query(*args: Any, **kwargs: Any) -> RetrievalJob:
        return TbstoreOfflineStore.pull_all_from_table_or_query(*args, **kwargs, latest_only=True)

    @staticmethod
    def offline_write_batch(
        config: RepoConfig, feature_view: FeatureView, table: pa.Table, progress: Callable[[int], Any] | None
    ) -> None:
        if not is_push_view(feature_view):
            raise TbstoreError(f"{feature_view.name} is read-only offline. Push events to the source `events`.")
        push_events(config.offline_store.db, table.to_pandas())


def _group_feature_refs(feature_refs: list[str], feature_views: list[FeatureView]) -> dict[FeatureView, list[str]]:
    """Return the fields that `feature_refs`, of the form VIEW:FIELD, request from each of `feature_views`.

    Feast has validated the references. One that matches no view is to an on-demand view, or is an alias such as
    VIEW@latest:FIELD, for which Feast has added the canonical form.
    """
    views_by_name = {view.projection.name_to_use(): view for view in feature_views}
    fields_by_view = defaultdict(list)
    for feature_ref in feature_refs:
        view_name, _, field = feature_ref.partition(":")
        if view_name in views_by_name:
            fields_by_view[views_by_name[view_name]].append(field)
    return fields_by_view
