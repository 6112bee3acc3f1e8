"""The input table of a stored on-demand view: every key of its sources, with the current values of their features."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

import pandas as pd
import pyarrow as pa
from feast import FeatureView
from feast.types import from_feast_to_pyarrow_type

from tbstore.db.connection import Connection
from tbstore.errors import TbstoreError
from tbstore.features.online.plan import ViewLookup
from tbstore.features.online.reader import OnlineSession
from tbstore.serving.historical import postgres_sources
from tbstore.serving.historical.jobs import PointInTimeJob, plan_view_join
from tbstore.serving.source import (
    TIMESTAMP_FIELD,
    format_output_name,
    get_join_keys,
    is_tbstore_view,
    read_current_definition,
    resolve_key_columns,
)

LOOKUP_BATCH_SIZE = 10_000


def read_inputs(connection: Connection, view_name: str, sources: Sequence[FeatureView], time: datetime) -> pa.Table:
    """Return the keys, TIMESTAMP_FIELD and the projected features of `sources`.

    tbstore's views have their published values, and a user's own views their values at `time`.
    """
    entities = _list_entities(connection, view_name, sources, time)
    inputs = pa.Table.from_pandas(entities, preserve_index=False)
    field_counts = Counter(feature.name for source in sources for feature in source.projection.features)
    for source in sources:
        fields = [feature.name for feature in source.projection.features]
        read_values = _read_published_values if is_tbstore_view(source) else _read_source_values
        values = read_values(connection, source, fields, entities)
        for field in fields:
            # Feast adds the other form of each name before it calls the view's function.
            inputs = inputs.append_column(format_output_name(source, field, field_counts[field] > 1), values[field])
    return inputs


def _list_entities(
    connection: Connection, view_name: str, sources: Sequence[FeatureView], time: datetime
) -> pd.DataFrame:
    """Return the distinct keys of those `sources` that have all the key columns, with `time` as TIMESTAMP_FIELD."""
    key_schemas = [_build_key_schema(source) for source in sources]
    schema = pa.schema({key.name: key.type for key_schema in key_schemas for key in key_schema})
    key_tables = [
        _fetch_keys(connection, source, time).rename_columns(key_schema.names).select(schema.names).cast(schema)
        for source, key_schema in zip(sources, key_schemas, strict=True)
        if 0 < len(key_schema) == len(schema)
    ]
    if not key_tables:
        raise TbstoreError(
            f"{view_name} cannot be materialized: none of its sources has all the keys {schema.names}. "
            "Set write_to_online_store=False to compute it at read time."
        )
    keys = pa.concat_tables(key_tables).drop_null().to_pandas().drop_duplicates(ignore_index=True)
    return keys.assign(**{TIMESTAMP_FIELD: pd.Timestamp(time).tz_convert("UTC")})


def _build_key_schema(source: FeatureView) -> pa.Schema:
    key_types = {key.name: from_feast_to_pyarrow_type(key.dtype) for key in source.entity_columns}
    return pa.schema({source.projection.join_key_map.get(key, key): key_types[key] for key in get_join_keys(source)})


def _fetch_keys(connection: Connection, source: FeatureView, time: datetime) -> pa.Table:
    if is_tbstore_view(source):
        query = read_current_definition(connection, source, ()).build_published_keys_query()
    else:
        assert source.batch_source is not None
        keys = get_join_keys(source)
        start = time - source.ttl if source.ttl else None
        query = postgres_sources.build_time_range_query(
            source.batch_source, keys, source.batch_source.timestamp_field, start, time, latest_per_keys=keys
        )
    return postgres_sources.fetch_table(connection.url, query)


def _read_published_values(
    connection: Connection, source: FeatureView, fields: list[str], entities: pd.DataFrame
) -> pa.Table:
    """Use the online read, which is much faster than computing the same values offline."""
    lookup = ViewLookup(read_current_definition(connection, source, fields), fields)
    session = OnlineSession(connection)
    key_columns = resolve_key_columns(source, entities.columns)
    schema = plan_view_join(source, fields, entities, filter_by_created_timestamp=False).schema
    batches = []
    for start in range(0, len(entities), LOOKUP_BATCH_SIZE):
        batch = entities[start : start + LOOKUP_BATCH_SIZE]
        [rows] = session.read_rows([lookup.build_request([batch[name].tolist() for name in key_columns])])
        columns = [[row and row[index] for row in rows] for index in range(len(fields))]
        batches.append(pa.record_batch(columns, schema=schema))
    return pa.Table.from_batches(batches, schema)


def _read_source_values(
    connection: Connection, source: FeatureView, fields: list[str], entities: pd.DataFrame
) -> pa.Table:
    job = PointInTimeJob(
        url=connection.url,
        entities=entities,
        times=entities[TIMESTAMP_FIELD],
        joins=[plan_view_join(source, fields, entities, filter_by_created_timestamp=False)],
        feature_refs=[],
        uses_full_names=False,
        on_demand_views=[],
    )
    return job.read_table()
