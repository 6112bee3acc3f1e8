"""Stock Feast: a Postgres offline store, a Redis online store, and the same two views."""

import json
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from feast import Entity, FeatureStore, FeatureView, Field, PushSource, ValueType
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import PostgreSQLSource
from psycopg.conninfo import conninfo_to_dict

from benchmarks.harness import BenchmarkContext
from tbstore.features.views.builtin import VIEWS
from tbstore.serving.source import FEAST_TYPES


def get_repo_directory(context: BenchmarkContext, stock: bool) -> Path:
    return context.directory / ("stock_repo" if stock else "repo")


def build_feature_refs(view: str) -> list[str]:
    return [f"{view}:{name}" for name in VIEWS[view].fields if name != "as_of"]


def open_stock_store(context: BenchmarkContext) -> FeatureStore:
    address = conninfo_to_dict(context.peer_url)
    postgres = {"type": "postgres", "database": address["dbname"], "password": "", "sslmode": "disable"}
    settings = {
        "project": address["dbname"],
        "provider": "local",
        "entity_key_serialization_version": 3,
        "registry": str(context.directory / "registry.db"),
        "offline_store": postgres | {key: address[key] for key in ("host", "port", "user")},
        "online_store": {"type": "redis", "connection_string": f"127.0.0.1:{context.redis_port}"},
        "materialization": {"online_write_batch_size": 10_000},
    }
    directory = get_repo_directory(context, stock=True)
    directory.mkdir(exist_ok=True)
    (directory / "feature_store.yaml").write_text(json.dumps(settings))
    return FeatureStore(str(directory))


def apply_stock_user_view(context: BenchmarkContext, name: str, types: Mapping[str, type]) -> FeatureStore:
    """Apply a view of the peer's relation `name`, keyed by user. It also takes pushes to the source NAME_push."""
    user = Entity(name="user_id", value_type=ValueType.STRING)
    table = PostgreSQLSource(name=name, query=f"SELECT * FROM {name}", timestamp_field="event_timestamp")
    schema = [Field(name=field, dtype=FEAST_TYPES[dtype]) for field, dtype in {"user_id": str, **types}.items()]
    source = PushSource(name=f"{name}_push", batch_source=table)
    feast = open_stock_store(context)
    feast.apply([user, FeatureView(name=name, entities=[user], schema=schema, source=source, ttl=timedelta(0))])
    return feast


def apply_stock_repo(context: BenchmarkContext, views: Sequence[str] = ("user_item", "user_interests")) -> FeatureStore:
    entities = {key: Entity(name=key, value_type=ValueType.STRING) for key in VIEWS["user_item"].keys}

    def build_view(name: str) -> FeatureView:
        is_online = name != "snapshots"
        definition = VIEWS[name if is_online else "user_interests"]
        return FeatureView(
            name=name,
            entities=[entities[key] for key in definition.keys],
            schema=[
                Field(name=field, dtype=FEAST_TYPES[dtype])
                for field, dtype in definition.fields.items()
                if field != "as_of"
            ],
            source=PostgreSQLSource(name=name, query=f"SELECT * FROM {name}", timestamp_field="event_timestamp"),
            # A snapshot is valid for one day, which also keeps the point-in-time join small.
            ttl=timedelta(0) if is_online else timedelta(days=1, seconds=-1),
            online=is_online,
        )

    feast = open_stock_store(context)
    feast.apply([*entities.values(), *map(build_view, views)])
    return feast
