"""The queries of the feature catalogue. They read only what an analyst can, apart from Feast's registry."""

from collections.abc import Sequence
from typing import Any

from tbstore.db.compiler.terms import quote_identifier
from tbstore.db.connection import Connection, fetch_scalar

Rows = list[tuple[Any, ...]]

_SELECT_RETIRED_COLUMNS = """
SELECT view_name, feature, version, column_name, definition, applied_at, retired_at FROM tb.feature_definitions
WHERE NOT is_current ORDER BY version DESC, column_name
"""
_SELECT_PAPER_TECHNIQUES = """
SELECT m.name, m.settings -> 'setting' -> 'techniques'
FROM tb.campaigns AS c JOIN tb.models AS m ON (m.kind, m.name, m.version) = ('campaign', c.campaign, c.model_version)
WHERE m.settings -> 'setting' -> 'techniques' IS NOT NULL
"""
# As tb.feature_consumers, for objects in the schema tb. tbstore's own objects are not users.
_SELECT_SQL_DEPENDENTS = """
SELECT DISTINCT used.name, a.attname::text, coalesce(c.oid::regclass::text, pg_describe_object(d.classid, d.objid, 0))
FROM (
    SELECT 'pg_class'::regclass, oid, relname::text FROM pg_class WHERE relnamespace = 'tb'::regnamespace
    UNION ALL SELECT 'pg_proc'::regclass, oid, proname::text FROM pg_proc WHERE pronamespace = 'tb'::regnamespace
) AS used (classid, oid, name)
JOIN pg_depend AS d ON (d.refclassid, d.refobjid, d.deptype) = (used.classid, used.oid, 'n')
LEFT JOIN pg_rewrite AS r ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
LEFT JOIN pg_class AS c ON c.oid = r.ev_class
LEFT JOIN pg_proc AS p ON d.classid = 'pg_proc'::regclass AND d.objid = p.oid
LEFT JOIN pg_attribute AS a
    ON used.classid = 'pg_class'::regclass AND (a.attrelid, a.attnum) = (used.oid, d.refobjsubid)
WHERE used.name = ANY(%s)
    AND coalesce(c.relnamespace, p.pronamespace)::regnamespace::text
        NOT IN ('tb', 'tb_private', 'tb_features', 'tb_rollups')
"""
_SELECT_REGISTRY_ACCESS = """
SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
WHERE n.nspname = 'tb_feast' AND c.relname IN ('feature_services', 'on_demand_feature_views')
"""
_SELECT_REGISTRY_MESSAGES = """
SELECT true, feature_service_proto FROM tb_feast.feature_services
UNION ALL SELECT false, feature_view_proto FROM tb_feast.on_demand_feature_views
"""
# For each population: its rows, and a hash in whose order any prefix is a random sample.
_POPULATIONS = {
    "user_id": ("(SELECT user_id AS id, user_key FROM tb.stored_users) AS population", "user_key"),
    "attributes": ("(SELECT user_id AS id, user_key FROM tb.current_user_attributes) AS population", "user_key"),
    "item": ("(SELECT DISTINCT item AS id FROM tb.pairs) AS population", "hashtext(id)"),
    "keyword": ("(SELECT keyword AS id FROM tb.keyword_stats) AS population", "hashtext(id)"),
}


def read_retired_columns(connection: Connection) -> Rows:
    return connection.execute(_SELECT_RETIRED_COLUMNS).fetchall()


def read_consumers(connection: Connection) -> Rows:
    return connection.execute("SELECT view_name, column_name, kind, name FROM tb.feature_consumers").fetchall()


def read_paper_techniques(connection: Connection) -> Rows:
    """Return the name and the techniques of each campaign whose active model has the paper's recipe."""
    return connection.execute(_SELECT_PAPER_TECHNIQUES).fetchall()


def list_keyword_models(connection: Connection) -> list[str]:
    return [name for (name,) in connection.execute("SELECT DISTINCT name FROM tb.models WHERE kind = 'keywords'")]


def read_sql_dependents(connection: Connection, object_names: list[str]) -> Rows:
    """Return the object, its column or None, and the dependent's name, for views and functions in the schema tb."""
    return connection.execute(_SELECT_SQL_DEPENDENTS, [object_names]).fetchall()


def read_registry_messages(connection: Connection) -> Rows | None:
    """Return (is_service, protobuf) for each feature service and on-demand view, or None without the privilege."""
    privileges = [is_readable for (is_readable,) in connection.execute(_SELECT_REGISTRY_ACCESS)]
    if len(privileges) < 2:
        return []
    return connection.execute(_SELECT_REGISTRY_MESSAGES).fetchall() if all(privileges) else None


def sample_ids(connection: Connection, population: str, max_size: int) -> tuple[list[str] | None, float]:
    """Return a repeatable sample of ids, or None if the population has at most `max_size`, and the sample's share."""
    rows, order = _POPULATIONS[population]
    population_size = fetch_scalar(connection, f"SELECT count(*) FROM {rows}")
    if population_size <= max_size:
        return None, 1.0
    ids = [key for (key,) in connection.execute(f"SELECT id FROM {rows} ORDER BY {order} LIMIT {max_size}")]
    return ids, max_size / population_size


def read_sample_rows(connection: Connection, relation: str, columns: Sequence[str], ids: list[str] | None) -> Rows:
    """Return `columns` of the rows whose first column is among `ids`, or of all rows if `ids` is None."""
    names = list(map(quote_identifier, columns))
    query = f"SELECT {', '.join(names)} FROM {relation}"
    if ids is None:
        return connection.execute(query, binary=True).fetchall()
    return connection.execute(f"{query} WHERE {names[0]} = ANY(%s::text[])", [ids], binary=True).fetchall()
