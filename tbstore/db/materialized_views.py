"""Upgrades a materialized view, for which Postgres has no CREATE OR REPLACE."""

from contextlib import suppress

import psycopg

from tbstore.db.connection import Transaction, fetch_scalar

INDEXES = "SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = %s"
DEPENDENT_VIEWS = """
SELECT DISTINCT format(
    'CREATE OR REPLACE VIEW %%s %%s AS %%s',
    c.oid::regclass, 'WITH (' || array_to_string(c.reloptions, ', ') || ')', pg_get_viewdef(c.oid)
)
FROM pg_depend AS d JOIN pg_rewrite AS r ON r.oid = d.objid JOIN pg_class AS c ON c.oid = r.ev_class
WHERE d.classid = 'pg_rewrite'::regclass AND d.refobjid = %s AND c.relkind = 'v'
"""
GRANTS = """
SELECT format(
    'GRANT %%s %%s ON %%s TO %%s %%s',
    privilege_type, '(' || quote_ident(column_name) || ')', %(oid)s::oid::regclass,
    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
    CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END
)
FROM (
    SELECT null::name, relacl FROM pg_class WHERE oid = %(oid)s
    UNION ALL
    SELECT attname, attacl FROM pg_attribute WHERE attrelid = %(oid)s
) AS privileges (column_name, acl), aclexplode(acl)
"""
OWNER = "SELECT relowner::regrole::text FROM pg_class WHERE oid = %s"


def is_materialized_view(transaction: Transaction, name: str) -> bool:
    return fetch_scalar(transaction, "SELECT relkind FROM pg_class WHERE oid = to_regclass(%s)", [name]) == "m"


def replace_materialized_view(transaction: Transaction, name: str, script: str) -> None:
    """Run `script`, which creates the materialized view `name` and its indexes IF NOT EXISTS, in place of the old one.

    Grants, users' indexes and users' views move to the new one. A view that this role may not replace keeps reading
    the old one, under a new name, which tb_private.refresh_materialized_view keeps current.
    """
    old_oid, old_query, old_indexes = _read_definition(transaction, name)
    grants = [statement for (statement,) in transaction.execute(GRANTS, {"oid": old_oid})]
    dependent_views = [statement for (statement,) in transaction.execute(DEPENDENT_VIEWS, [old_oid])]
    with transaction.transaction():
        _retire_view(transaction, name, old_oid, list(old_indexes))
        transaction.execute(script)
        _, new_query, new_indexes = _read_definition(transaction, name)
        is_unchanged = new_query == old_query and new_indexes.items() <= old_indexes.items()
        if is_unchanged:
            raise psycopg.Rollback
    if is_unchanged:
        transaction.execute(script)  # For its comments.
        return

    transaction.execute(f"ALTER MATERIALIZED VIEW {name} OWNER TO {fetch_scalar(transaction, OWNER, [old_oid])}")
    other_indexes = [statement for index_name, statement in old_indexes.items() if index_name not in new_indexes]
    for statement in grants + other_indexes + dependent_views:
        # These errors mean that a column has changed, or that another role owns the view.
        with suppress(psycopg.ProgrammingError), transaction.transaction():
            transaction.execute(statement)


def drop_unused_retired_views(transaction: Transaction) -> None:
    for (name,) in transaction.execute("SELECT relation::text FROM tb_private.materialized_views WHERE is_retired"):
        with suppress(psycopg.errors.DependentObjectsStillExist), transaction.transaction():
            transaction.execute(f"DROP MATERIALIZED VIEW {name}")


def _read_definition(transaction: Transaction, name: str) -> tuple[int, str, dict[str, str]]:
    """Return the view's OID, its query, and the CREATE INDEX statement of each index by name."""
    [(oid, query)] = transaction.execute(
        "SELECT oid, pg_get_viewdef(oid) FROM pg_class WHERE oid = %s::regclass", [name]
    )
    return oid, query, dict(transaction.execute(INDEXES, [oid]).fetchall())


def _retire_view(transaction: Transaction, name: str, oid: int, index_names: list[str]) -> None:
    """Move the view to tb_private as NAME_retired_OID, which frees its name and the names of its indexes."""
    schema, _, view_name = name.partition(".")
    retired_name = f"{view_name}_retired_{oid}"
    for number, index_name in enumerate(index_names):
        transaction.execute(f"ALTER INDEX {index_name} RENAME TO {retired_name}_{number}")
    transaction.execute(f"ALTER MATERIALIZED VIEW {name} RENAME TO {retired_name}")
    transaction.execute(f"ALTER MATERIALIZED VIEW {schema}.{retired_name} SET SCHEMA tb_private")
