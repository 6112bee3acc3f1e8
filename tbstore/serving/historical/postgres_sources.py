"""Offline reads of a user's own PostgreSQLSource. They create no table, so read-only roles and poolers work."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import pandas as pd
import pyarrow as pa
from feast import FeatureView, utils
from feast.data_source import DataSource
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import PostgreSQLSource
from psycopg.types.numeric import FloatLoader
from psycopg.types.string import TextLoader

from tbstore.db.compiler.terms import quote_identifier
from tbstore.db.connection import connect_to_url
from tbstore.db.errors import translate_database_errors
from tbstore.db.snapshot import format_sql_literals
from tbstore.errors import TbstoreError
from tbstore.features.offline.requests import build_request_relation, convert_to_list
from tbstore.features.views.definition import ROW_NUMBER
from tbstore.serving.source import get_join_keys

REQUEST_SQL_TYPES = {"entity_time": "timestamptz", "naive_entity_time": "timestamptz"}


def fetch_table(url: str, query: str) -> pa.Table:
    """Run a user's `query` read-only. It uses psycopg, because ADBC cannot read every type of a user's table."""
    with translate_database_errors(), connect_to_url(url) as connection, connection.transaction():
        connection.execute("SET TRANSACTION READ ONLY; SET LOCAL timezone = 'UTC'")
        connection.adapters.register_loader("numeric", FloatLoader)
        for type_name in ("uuid", "json", "jsonb"):
            connection.adapters.register_loader(type_name, TextLoader)
        cursor = connection.execute(query)
        column_names = [column.name for column in cursor.description or []]
        rows = cursor.fetchall()
    return pa.table([pa.array([row[index] for row in rows]) for index in range(len(column_names))], names=column_names)


def _require_postgres_source(source: DataSource | None) -> PostgreSQLSource:
    if not isinstance(source, PostgreSQLSource):
        raise TbstoreError(
            f"This offline store reads tbstore's views and PostgreSQLSource, not {type(source).__name__}."
        )
    return source


def _build_column_reference(source: PostgreSQLSource, name: str) -> str:
    """Return the column of the source `s` that field_mapping maps to `name`."""
    original_names = {mapped: original for original, mapped in (source.field_mapping or {}).items()}
    return f"s.{quote_identifier(original_names.get(name, name))}"


def _build_select_list(source: PostgreSQLSource, names: Sequence[str]) -> str:
    return ", ".join(
        f"{_build_column_reference(source, name)} AS {quote_identifier(name)}" for name in dict.fromkeys(names)
    )


def _build_newest_first_order(source: PostgreSQLSource) -> str:
    time_columns = filter(None, [source.timestamp_field, source.created_timestamp_column])
    return ", ".join(f"{_build_column_reference(source, name)} DESC" for name in time_columns)


def build_time_range_query(
    data_source: DataSource | None,
    columns: Sequence[str],
    time_column: str,
    start: datetime | None,
    end: datetime | None,
    latest_per_keys: Sequence[str] | None = None,
) -> str:
    """Return a query for the rows whose `time_column` is between `start` and `end`, inclusive.

    Empty `columns` select all columns. With `latest_per_keys`, only the latest row for each key is selected.
    """
    source = _require_postgres_source(data_source)
    between = format_sql_literals(
        "BETWEEN coalesce({start}::timestamptz, '-infinity') AND coalesce({end}::timestamptz, 'infinity')",
        start=start and utils.make_tzaware(start),
        end=end and utils.make_tzaware(end),
    )
    select_list = _build_select_list(source, columns) or "*"
    time = _build_column_reference(source, time_column)
    body = f"{select_list} FROM {source.get_table_query_string()} AS s WHERE {time} {between}"
    if latest_per_keys is None:
        return f"SELECT {body}"
    # A view with no keys has one group. A bare constant would be read as a column position, or rejected.
    keys = ", ".join(_build_column_reference(source, key) for key in latest_per_keys) or "true::integer"
    return f"SELECT DISTINCT ON ({keys}) {body} ORDER BY {keys}, {_build_newest_first_order(source)}"


def _build_entity_time(source_column: str) -> str:
    """Return the entity time to compare `source_column` with. Two times without a zone are compared as written."""
    is_aware = f"pg_typeof({source_column}) = 'timestamptz'::regtype"
    return f"CASE WHEN {is_aware} THEN r.entity_time ELSE r.naive_entity_time END"


def _format_key(key: object) -> str | None:
    """Return `key` as text. pandas converts an integer column with a missing value to floats, so 7.0 becomes "7"."""
    if key is None:
        return None
    return str(int(key) if isinstance(key, float) and key.is_integer() else key)


@dataclass(frozen=True)
class SourceRead:
    """A point-in-time join of some `fields` of a user's view: the source's latest row within the view's TTL."""

    feature_view: FeatureView
    fields: Sequence[str]
    uses_created_time: bool

    def build_request(self, key_columns: Sequence[pd.Series], times: pd.Series, raw_times: pd.Series) -> pd.DataFrame:
        """Return the request as text columns. `raw_times` is the entity_df column that `times` was parsed from."""
        columns = {
            key: [_format_key(value) for value in convert_to_list(column)]
            for key, column in zip(get_join_keys(self.feature_view), key_columns, strict=True)
        }
        columns["entity_time"] = times.astype(str).tolist()
        columns["naive_entity_time"] = pd.to_datetime(raw_times, utc=True, format="ISO8601").astype(str).tolist()
        return pd.DataFrame(columns)

    def build_query(self, request: pd.DataFrame) -> str:
        """Return a query for the fields and ROW_NUMBER of each row of `request` that has values."""
        source = _require_postgres_source(self.feature_view.batch_source)
        conditions = [
            f"{_build_column_reference(source, key)}::text = r.{quote_identifier(key)}"
            for key in get_join_keys(self.feature_view)
        ]
        event_time = _build_column_reference(source, source.timestamp_field)
        conditions.append(f"{event_time} <= {_build_entity_time(event_time)}")
        if self.uses_created_time and source.created_timestamp_column:
            created_time = _build_column_reference(source, source.created_timestamp_column)
            conditions.append(f"{created_time} <= {_build_entity_time(created_time)}")
        if self.feature_view.ttl:
            ttl = f"interval '{self.feature_view.ttl.total_seconds()} seconds'"
            conditions.append(f"{event_time} >= {_build_entity_time(event_time)} - {ttl}")
        return (
            f"SELECT DISTINCT ON (r.{ROW_NUMBER}) {_build_select_list(source, self.fields)}, r.{ROW_NUMBER} "
            f"FROM {build_request_relation(request, REQUEST_SQL_TYPES)} "
            f"JOIN {source.get_table_query_string()} AS s ON {' AND '.join(conditions)} "
            f"ORDER BY r.{ROW_NUMBER}, {_build_newest_first_order(source)}"
        )
