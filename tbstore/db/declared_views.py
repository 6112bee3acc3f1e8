"""Makes the objects in tb_features and tb_rollups match the current definitions. An apply and an upgrade both do so."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg

from tbstore.db import citus
from tbstore.db.compiler.definitions import FEATURE_SCHEMA
from tbstore.db.compiler.objects import (
    build_interface_statements,
    format_events_name,
    format_online_name,
    format_view_name,
    list_column_types,
)
from tbstore.db.compiler.parsing import format_view, parse_view
from tbstore.db.compiler.resolver import resolve_view
from tbstore.db.compiler.rollups import PROCEDURE_PREFIX, ROLLUP_SCHEMA, Rollup
from tbstore.db.compiler.specs import Input, ViewSpec, compute_digest
from tbstore.db.connection import Connection, Transaction, fetch_scalar
from tbstore.db.materialized_views import GRANTS
from tbstore.db.queries.features.definitions import StoredView, list_consumers, read_current_views
from tbstore.utils.progress import track_progress

SELECT_COLUMN_TYPES = """
SELECT attname, atttypid::regtype::text FROM pg_attribute WHERE attrelid = to_regclass(%s) ORDER BY attnum
"""
TYPE_ALIASES = {
    "double precision": "float8",
    "double precision[]": "float8[]",
    "timestamp with time zone": "timestamptz",
}
# Whoever reads the nine features reads declared ones, and whoever writes counts updates the rollups.
SELECT_GRANTEES = """
SELECT grantee::regrole::text, relname = 'counts' FROM pg_class, aclexplode(relacl)
WHERE (oid, privilege_type) IN (('tb.features'::regclass, 'SELECT'), ('tb_private.counts'::regclass, 'INSERT'))
    AND grantee NOT IN (0, relowner)
"""
SELECT_DIGESTS = "SELECT name, digest FROM tb_private.view_definitions WHERE retired_at IS NULL"
RECORD_INSTALLATION = """
UPDATE tb_private.view_definitions
SET digest = %s, rollup_name = %s, rollup_dependencies = %s, is_by_user = %s, lookback_days = %s
WHERE name = %s AND retired_at IS NULL
"""
SELECT_UNUSED_ROLLUPS = f"""
SELECT relname FROM pg_class WHERE relnamespace = '{ROLLUP_SCHEMA}'::regnamespace AND relkind = 'r'
    AND relname NOT IN (SELECT rollup_name FROM tb_private.view_definitions WHERE retired_at IS NULL)
    AND to_regproc(format('{ROLLUP_SCHEMA}.%I', '{PROCEDURE_PREFIX}' || relname)) IS NOT NULL
"""
SELECT_DROP_STATEMENTS = """
SELECT 'DROP FUNCTION ' || oid::regprocedure FROM pg_proc
WHERE proname = ANY(%(names)s::name[]) AND pronamespace = %(schema)s::regnamespace
UNION ALL
SELECT 'DROP VIEW ' || oid::regclass FROM pg_class
WHERE relname = ANY(%(names)s::name[]) AND relnamespace = %(schema)s::regnamespace
"""
# Only real-time views need them, and each slows a push.
PENDING_INDEXES = {"pushed_events_by_user_id": "user_id, item", "pushed_events_by_item": "item"}


def resolve_stored_view(view: StoredView) -> ViewSpec:
    inputs = {name: Input(**fields) for name, fields in view.inputs.items()}
    return resolve_view(parse_view(view.name, view.definition), inputs, view.timezone)


def build_stored_view(spec: ViewSpec, version: int, origin: str | None) -> StoredView:
    keys = ("name", "feature", "data_type", "parameters", "description", "fingerprint")
    columns: list[dict[str, Any]] = [{key: getattr(column, key) for key in keys} for column in spec.columns.values()]
    inputs = {name: item._asdict() for name, item in spec.inputs.items()}
    return StoredView(spec.name, version, format_view(spec.definition), inputs, columns, origin, "", spec.zone or "")


def read_column_types(connection: Connection, view_name: str) -> dict[str, str]:
    """Return the type of each column of the installed view, or nothing if there is none."""
    rows = connection.execute(SELECT_COLUMN_TYPES, [format_view_name(view_name)])
    return {name: TYPE_ALIASES.get(type_name, type_name) for name, type_name in rows}


def has_relation(connection: Connection, name: str) -> bool:
    query = f"SELECT FROM pg_class WHERE relnamespace = '{FEATURE_SCHEMA}'::regnamespace AND relname = %s"
    return bool(connection.execute(query, [name]).rowcount)


def build_rollups(transaction: Transaction, *, is_distributed: bool) -> list[Rollup]:
    """Create and fill the missing rollups of the current views, which blocks no reader. Return all rollups."""
    rollups = [Rollup(resolve_stored_view(view)) for view in read_current_views(transaction)]
    for rollup in rollups:
        if fetch_scalar(transaction, "SELECT to_regclass(%s)", [rollup.table]) is None:
            with track_progress(f"Computing {rollup.spec.name}"):
                _create_rollup(transaction, rollup, is_distributed)
    return rollups


def _create_rollup(transaction: Transaction, rollup: Rollup, is_distributed: bool) -> None:
    for statement in rollup.build_table_statements():
        transaction.execute(statement)
    if is_distributed and rollup.is_sharded_by_user:
        citus.distribute_by_user(transaction, rollup.table)
    transaction.execute(rollup.build_procedure_statement())
    transaction.execute("SET LOCAL jit = off; SET LOCAL work_mem = '64MB'")
    transaction.execute(f"CALL {ROLLUP_SCHEMA}.{PROCEDURE_PREFIX}{rollup.name}(null, null, null, null)")
    transaction.execute(f"ANALYZE {rollup.table}")


def install_interfaces(transaction: Transaction, rollups: Sequence[Rollup], *, is_distributed: bool) -> None:
    """Point each view at its rollup, and drop the other rollups. Readers of a changed view wait until the commit."""
    digests: dict[str, str] = dict(transaction.execute(SELECT_DIGESTS).fetchall())
    for rollup in rollups:
        spec = rollup.spec
        column_types = list_column_types(spec)
        digest = compute_digest(build_interface_statements(rollup, list(column_types), is_distributed=is_distributed))
        if digest != digests[spec.name]:
            _install_interface(transaction, rollup, column_types, is_distributed)
            summary = [rollup.name, sorted(spec.dependencies), spec.is_by_user, spec.lookback_days]
            transaction.execute(RECORD_INSTALLATION, [digest, *summary, spec.name])
    drop_unused_rollups(transaction)
    _prepare_pending_events(transaction, rollups)


def _install_interface(
    transaction: Transaction, rollup: Rollup, column_types: dict[str, str], is_distributed: bool
) -> None:
    name = rollup.spec.name
    view = format_view_name(name)
    installed_types = read_column_types(transaction, name)
    grants = []
    if any(consumer.kind == "sql" for consumer in list_consumers(transaction, name)):
        column_types = installed_types | column_types  # CREATE OR REPLACE VIEW can only append columns.
    elif list(installed_types.items()) != list(column_types.items())[: len(installed_types)]:
        view_oid = fetch_scalar(transaction, "SELECT %s::regclass::oid", [view])
        grants = [grant for (grant,) in transaction.execute(GRANTS, {"oid": view_oid})]
        drop_interface(transaction, name)
    _drop_objects(transaction, [format_online_name(name), format_events_name(name)])
    for statement in build_interface_statements(rollup, list(column_types), is_distributed=is_distributed):
        transaction.execute(statement)
    for grant in grants:
        with suppress(psycopg.errors.UndefinedColumn), transaction.transaction():  # A grant on a removed column.
            transaction.execute(grant)
    relations = [view, rollup.table] + ([] if rollup.spec.is_realtime else [format_online_name(name)])
    for role, is_writer in transaction.execute(SELECT_GRANTEES).fetchall():
        transaction.execute(f"GRANT USAGE ON SCHEMA {FEATURE_SCHEMA}, {ROLLUP_SCHEMA} TO {role}")
        transaction.execute(f"GRANT SELECT ON {', '.join(relations)} TO {role}")
        if is_writer:
            transaction.execute(f"GRANT INSERT, UPDATE, DELETE ON {rollup.table} TO {role}")


def _drop_objects(transaction: Transaction, names: list[str]) -> None:
    """Drop the views and functions that have the qualified `names`, which are in one schema."""
    params = {"schema": names[0].partition(".")[0], "names": [name.partition(".")[2] for name in names]}
    for (statement,) in transaction.execute(SELECT_DROP_STATEMENTS, params).fetchall():
        transaction.execute(statement)


def drop_interface(transaction: Transaction, name: str) -> None:
    _drop_objects(transaction, [format_online_name(name), format_events_name(name)])
    _drop_objects(transaction, [format_view_name(name), f"{format_view_name(name)}_at"])


def _prepare_pending_events(transaction: Transaction, rollups: Sequence[Rollup]) -> None:
    """Give the pending pushes the indexes and duplicate marks that the real-time views among `rollups` need."""
    needed_indexes = {
        "pushed_events_by_user_id" if rollup.spec.is_by_user else "pushed_events_by_item"
        for rollup in rollups
        if rollup.spec.is_realtime
    }
    for index, columns in PENDING_INDEXES.items():
        exists = fetch_scalar(transaction, "SELECT to_regclass(%s)", [f"tb_private.{index}"]) is not None
        if index in needed_indexes and not exists:
            transaction.execute("CALL tb_private.mark_duplicate_pushes(null)")
            transaction.execute(f"CREATE INDEX {index} ON tb_private.pushed_events ({columns})")
        elif exists and index not in needed_indexes:
            transaction.execute(f"DROP INDEX tb_private.{index}")


def drop_unused_rollups(transaction: Transaction) -> None:
    for (name,) in transaction.execute(SELECT_UNUSED_ROLLUPS).fetchall():
        transaction.execute(f"DROP PROCEDURE {ROLLUP_SCHEMA}.{PROCEDURE_PREFIX}{name}")
        transaction.execute(f"DROP TABLE {ROLLUP_SCHEMA}.{name}")


def detach_views(transaction: Transaction) -> None:
    """Drop all rollups, and leave views that read no table, so that Citus can distribute the store."""
    names = [name for name, _ in transaction.execute(SELECT_DIGESTS)]
    citus.stub_views(transaction, {*map(format_view_name, names), *map(format_online_name, names)})
    transaction.execute("UPDATE tb_private.view_definitions SET digest = '', rollup_name = '' WHERE retired_at IS NULL")
    drop_unused_rollups(transaction)
