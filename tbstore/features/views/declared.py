"""The `View` of a declared feature view."""

from functools import cache

from tbstore.db.compiler.definitions import list_keys
from tbstore.db.compiler.specs import ViewSpec
from tbstore.db.queries.features.definitions import StoredView
from tbstore.db.sql_files import CallFormatter
from tbstore.features.views.definition import (
    NO_KNOWN_AT,
    FieldType,
    OfflineSource,
    OnlineSource,
    View,
    build_lookup_join,
)

FIELD_TYPES: dict[str, FieldType] = {
    "bigint": int, "float8": float, "text": str, "boolean": bool, "text[]": list[str], "float8[]": list[float],
}  # fmt: skip


def build_declared_view(stored: StoredView) -> View:
    """Return the view of one version. Only an offline read compiles the definition."""
    from tbstore.db.compiler.objects import format_online_name, format_view_name

    keys = list_keys(stored.definition["entities"])
    condition = " AND ".join(f"v.{key} = r.{key}" for key in keys)

    @cache
    def resolve_spec() -> ViewSpec:
        from tbstore.db.declared_views import resolve_stored_view

        return resolve_stored_view(stored)

    def build_joins(format_call: CallFormatter, known_at: str) -> str:
        from tbstore.db.compiler.reads import build_direct_read, build_rollup_read
        from tbstore.db.compiler.rollups import ROLLUP_SCHEMA

        if known_at == NO_KNOWN_AT:
            read = build_rollup_read(resolve_spec(), f"{ROLLUP_SCHEMA}.{stored.rollup_name}", "r.day")
            return f"JOIN LATERAL ({read}) AS v ON {condition}"
        read = build_direct_read(resolve_spec(), "r.day", known_at)
        # ORDER BY makes the planner compute one key at a time, instead of all keys for each day.
        return f"CROSS JOIN LATERAL (SELECT * FROM ({read}) AS v WHERE {condition} ORDER BY v.{keys[0]}) AS v"

    def build_realtime_joins(format_call: CallFormatter, known_at: str) -> str:
        if known_at == NO_KNOWN_AT:
            return build_lookup_join(format_online_name(stored.name), "r.time", keys)
        rows = f"{format_view_name(stored.name)}_at(r.time, {known_at})"
        return f"CROSS JOIN LATERAL (SELECT * FROM {rows} AS v WHERE {condition} OFFSET 0) AS v"

    is_realtime = stored.definition["realtime"]
    fields = {column["name"]: FIELD_TYPES[column["data_type"]] for column in stored.columns}
    return View(
        name=stored.name,
        description=stored.definition["description"],
        keys=keys,
        fields=fields | {"as_of": str},
        online=OnlineSource(format_online_name(stored.name)),
        offline=OfflineSource(
            build_realtime_joins if is_realtime else build_joins,
            key_function=f"{format_view_name(stored.name)}_at",
            needs_history_window=False,
            needs_complete_days=not is_realtime,
        ),
        follows_refresh=not is_realtime,
        is_realtime=is_realtime,
        version=stored.version,
        fingerprints={column["name"]: column["fingerprint"] for column in stored.columns},
    )
