"""The retrieval jobs that the offline store returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd
import pyarrow as pa
from feast import FeatureView, OnDemandFeatureView
from feast.infra.offline_stores.offline_store import RetrievalMetadata
from feast.saved_dataset import SavedDatasetStorage
from feast.types import from_feast_to_pyarrow_type

from tbstore.db.compiler.terms import quote_identifier
from tbstore.db.snapshot import Snapshot, open_snapshot
from tbstore.errors import TbstoreError
from tbstore.features.offline.bulk import ViewRequest, build_view_query
from tbstore.features.offline.reader import OfflineRead
from tbstore.features.offline.requests import build_request_relation, read_in_batches
from tbstore.features.views.definition import ROW_NUMBER
from tbstore.features.views.targeting import LIVE_SCORE_VIEW
from tbstore.serving.feast_internals import ArrowRetrievalJob
from tbstore.serving.historical import postgres_sources
from tbstore.serving.historical.postgres_sources import SourceRead
from tbstore.serving.historical.saved_datasets import save_dataset
from tbstore.serving.live_scores import OfflineScoreRead
from tbstore.serving.source import (
    TIMESTAMP_FIELD,
    format_output_name,
    get_join_keys,
    get_view_definition,
    is_tbstore_view,
    read_current_definition,
    resolve_key_columns,
)
from tbstore.utils.user_keys import parse_user_keys_tag, select_user_keys

_SQL_TYPES_BY_DTYPE_KIND = {"i": "bigint", "u": "bigint", "f": "float8", "b": "boolean", "M": "timestamptz"}


@dataclass(frozen=True)
class ViewJoin:
    """The fields that one feature view adds to the entity rows."""

    feature_view: FeatureView
    key_columns: list[str]  # The column of entity_df for each join key.
    read: OfflineRead | SourceRead

    @property
    def user_columns(self) -> list[str]:
        """Those of `key_columns` that have user ids."""
        join_keys = get_join_keys(self.feature_view)
        if isinstance(self.read, OfflineRead):  # Its other key can be a property with any name.
            declared_keys = {key: key == "user_id" for key in join_keys}
        else:
            declared_keys = parse_user_keys_tag(self.feature_view.name, join_keys, self.feature_view.tags)
        return [self.key_columns[join_keys.index(key)] for key in select_user_keys(join_keys, declared_keys)]

    @property
    def schema(self) -> pa.Schema:
        feast_types = {feature.name: feature.dtype for feature in self.feature_view.features}
        return pa.schema({field: from_feast_to_pyarrow_type(feast_types[field]) for field in self.read.fields})


def plan_view_join(
    feature_view: FeatureView, fields: list[str], entities: pd.DataFrame, filter_by_created_timestamp: bool
) -> ViewJoin:
    key_columns = resolve_key_columns(feature_view, entities.columns)
    if is_tbstore_view(feature_view):
        view = get_view_definition(feature_view)
        read_class = OfflineScoreRead if view is LIVE_SCORE_VIEW else OfflineRead
        return ViewJoin(feature_view, key_columns, read_class(view, fields, filter_by_created_timestamp))
    return ViewJoin(feature_view, key_columns, SourceRead(feature_view, fields, filter_by_created_timestamp))


@dataclass(eq=False, repr=False)
class PointInTimeJob(ArrowRetrievalJob):
    """Each row of `entities`, with its features as of its time."""

    url: str
    entities: pd.DataFrame
    times: pd.Series  # The time column of `entities`, under the same name, parsed to UTC.
    joins: list[ViewJoin]
    feature_refs: list[str]
    uses_full_names: bool
    on_demand_views: list[OnDemandFeatureView]

    @property
    def full_feature_names(self) -> bool:
        return self.uses_full_names

    @property
    def on_demand_feature_views(self) -> list[OnDemandFeatureView]:
        return self.on_demand_views

    @property
    def metadata(self) -> RetrievalMetadata:
        keys = [column for column in self.entities.columns if column != self.times.name]
        return RetrievalMetadata(self.feature_refs, keys, self.times.min(), self.times.max())

    def read_table(self) -> pa.Table:
        result = pa.Table.from_pandas(self.entities, preserve_index=False)
        with open_snapshot(self.url) as snapshot:
            for join in self.joins:
                values = self._read_view(snapshot, join)
                for field in join.read.fields:
                    for name in self._list_output_names(join, field):
                        if name in result.column_names:
                            raise TbstoreError(
                                f"entity_df already has a column {name!r}. Rename it, or set full_feature_names=True."
                            )
                        result = result.append_column(name, values[field])
        return result

    def _list_output_names(self, join: ViewJoin, field: str) -> list[str]:
        """Return the column names of `field`. The sources of on-demand views can share a name, such as as_of.

        Each then has its full name. The first reference, which is the caller's own if any is, also has the short one.
        """
        view_names = [other.feature_view.projection.name_to_use() for other in self.joins if field in other.read.fields]
        if self.uses_full_names or len(view_names) == 1:
            return [format_output_name(join.feature_view, field, self.uses_full_names)]
        first_view_name = min(view_names, key=lambda name: self.feature_refs.index(f"{name}:{field}"))
        full_name = format_output_name(join.feature_view, field, full_feature_names=True)
        return [field, full_name] if join.feature_view.projection.name_to_use() == first_view_name else [full_name]

    def _select_keys(self, join: ViewJoin) -> list[pd.Series]:
        if self.times.isna().any():
            raise TbstoreError(f"entity_df has rows with no {self.times.name}.")
        return [self.entities[name] for name in join.key_columns]

    def _build_source_request(self, join: ViewJoin, read: SourceRead) -> pd.DataFrame:
        return read.build_request(self._select_keys(join), self.times, self.entities[self.times.name])

    def _prepare_read(self, snapshot: Snapshot, join: ViewJoin, read: OfflineRead) -> tuple[OfflineRead, ViewRequest]:
        """Return `read` with the definition that is current in `snapshot`, and its request."""
        read = replace(read, view=read_current_definition(snapshot, join.feature_view, read.fields))
        return read, read.build_request(snapshot, self._select_keys(join), self.times)

    def _read_view(self, snapshot: Snapshot, join: ViewJoin) -> pa.Table:
        if isinstance(join.read, OfflineRead):
            read, request = self._prepare_read(snapshot, join, join.read)
            return read.fetch_rows(snapshot, request, join.schema)
        build_query = join.read.build_query
        rows = self._build_source_request(join, join.read)
        return read_in_batches(
            rows, join.schema, lambda batch: postgres_sources.fetch_table(self.url, build_query(batch))
        )

    def _build_view_query(self, snapshot: Snapshot, join: ViewJoin) -> str:
        if isinstance(join.read, SourceRead):
            return join.read.build_query(self._build_source_request(join, join.read))
        read, request = self._prepare_read(snapshot, join, join.read)
        return build_view_query(snapshot.format_call, read.view, read.fields, request)

    def to_sql(self) -> str:
        """Return one self-contained statement, with the entity rows as literals. It omits on-demand views."""
        with open_snapshot(self.url) as snapshot:
            queries = [self._build_view_query(snapshot, join) for join in self.joins]
        sql_types = {
            name: _SQL_TYPES_BY_DTYPE_KIND.get(dtype.kind, "text") for name, dtype in self.entities.dtypes.items()
        }
        entities = self.entities.astype({name: "string" for name, sql_type in sql_types.items() if sql_type == "text"})
        select_items = [f"r.{quote_identifier(name)}" for name in sql_types]
        join_clauses = []
        for index, (join, query) in enumerate(zip(self.joins, queries, strict=True)):
            alias = f"v{index}"
            for field in join.read.fields:
                output_name = format_output_name(join.feature_view, field, self.uses_full_names)
                select_items.append(f"{alias}.{quote_identifier(field)} AS {quote_identifier(output_name)}")
            join_clauses.append(f"LEFT JOIN ({query}) AS {alias} ON {alias}.{ROW_NUMBER} = r.{ROW_NUMBER}")
        return (
            f"SELECT {', '.join(select_items)} FROM {build_request_relation(entities, sql_types)} "
            f"{' '.join(join_clauses)} ORDER BY r.{ROW_NUMBER}"
        )

    def persist(self, storage: SavedDatasetStorage, allow_overwrite: bool = False, timeout: int | None = None) -> None:
        rows = self.to_arrow()
        # Feast reads a saved dataset back by TIMESTAMP_FIELD, whatever the time column of entity_df was called.
        if TIMESTAMP_FIELD in rows.column_names:
            rows = rows.drop_columns(TIMESTAMP_FIELD)
        rows = rows.append_column(TIMESTAMP_FIELD, pa.array(self.times))
        user_columns = {column for join in self.joins for column in join.user_columns}
        save_dataset(self.url, rows, storage, allow_overwrite, user_columns)


@dataclass(eq=False, repr=False)
class SourceScanJob(ArrowRetrievalJob):
    """The rows of a source, with no join."""

    fetch_rows: Callable[[], pa.Table]

    @property
    def full_feature_names(self) -> bool:
        return False

    @property
    def on_demand_feature_views(self) -> list[OnDemandFeatureView]:
        return []

    def read_table(self) -> pa.Table:
        return self.fetch_rows()
