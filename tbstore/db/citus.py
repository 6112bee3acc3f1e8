"""Distributes a store's tables with Citus, which does the sharding, the routing and the rebalancing."""

import re

import psycopg

from tbstore.db.connection import Connection, Transaction, fetch_scalar, is_owner
from tbstore.db.server_state import DISTRIBUTION_CHECKS, HAS_CITUS
from tbstore.errors import ServerError

# The small tables that queries on the workers read. The others stay on the coordinator.
REFERENCE_TABLES = [
    "campaign_scopes",
    "campaign_event_types",
    "campaign_statistics",
    "settings",
    "published",
    "pairs",
    "segment_origins",
    "changes",
    "item_names",
    "item_categories",
]
# They have a user_key, but are written in small steps or hold rows of no user.
COORDINATOR_TABLES = ["erased_users", "pushed_events", "feast_rows", "external_keys"]
# Users first: the other tables keep each user on the same worker as that one does.
TABLES_TO_DISTRIBUTE = """
SELECT c.oid::regclass::text, a.attname IS NOT NULL AS is_sharded FROM pg_class AS c
LEFT JOIN pg_attribute AS a ON a.attrelid = c.oid AND a.attname = 'user_key' AND c.relname <> ALL(%s)
WHERE c.relnamespace = 'tb_private'::regnamespace AND c.relkind IN ('r', 'p') AND NOT c.relispartition
    AND (a.attname IS NOT NULL OR c.relname = ANY(%s)) AND c.oid NOT IN (SELECT logicalrelid FROM pg_dist_partition)
ORDER BY is_sharded, c.relname <> 'users', c.relname
"""
READABLE_TABLES = """
SELECT string_agg(logicalrelid::text, ', ') FROM pg_dist_partition JOIN pg_class AS c ON c.oid = logicalrelid
WHERE relnamespace = 'tb_private'::regnamespace AND NOT relispartition AND relname <> 'settings'
"""
FUNCTION_DEFINITIONS = """
SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace::regnamespace::text IN ('tb', 'tb_private') ORDER BY oid
"""
VIEW_STUBS = """
SELECT format('CREATE OR REPLACE VIEW %%s AS SELECT %%s', c.oid::regclass, string_agg(format(
    'null::%%s%%s AS %%I',
    format_type(atttypid, atttypmod), ' COLLATE ' || nullif(attcollation, 0)::regcollation, attname
), ', ' ORDER BY attnum))
FROM pg_class AS c JOIN pg_attribute ON attrelid = c.oid
WHERE c.relkind = 'v' AND c.relnamespace::regnamespace || '.' || c.relname = ANY(%s) GROUP BY c.oid
"""
READER_ROLES = """
SELECT grantee::regrole::text FROM pg_class, aclexplode(relacl)
WHERE oid = 'tb.features'::regclass AND privilege_type = 'SELECT' AND grantee NOT IN (0, relowner)
"""
ROLE_PROPAGATION_MESSAGE = (
    "Citus cannot copy this role to the workers, as the role is older than the cluster. Nothing was changed. "
    "Create the store's owner on the coordinator, in this database, after the workers have been added."
)


def _has_citus(connection: Connection) -> bool:
    return fetch_scalar(connection, HAS_CITUS)


def has_workers(connection: Connection) -> bool:
    return _has_citus(connection) and fetch_scalar(
        connection, "SELECT EXISTS (SELECT FROM citus_get_active_worker_nodes())"
    )


def is_distributed(connection: Connection) -> bool:
    return all(fetch_scalar(connection, check) for check in DISTRIBUTION_CHECKS)


def is_role_propagation_error(error: BaseException) -> bool:
    is_role_statement = re.search(r"(create|alter) role.*while executing command on", str(error), re.DOTALL)
    return isinstance(error, psycopg.errors.InsufficientPrivilege) and is_role_statement is not None


def analyze_copied_pairs(connection: Connection) -> None:
    """Call this after the commit: Citus cannot analyze a reference table in the transaction that wrote it."""
    if _has_citus(connection) and is_owner(connection):
        connection.execute("ANALYZE tb_private.pairs")


def require_citus(connection: Connection) -> None:
    if not _has_citus(connection):
        raise ServerError(
            "This database has no Citus. Run CREATE EXTENSION citus in it and add the workers, or restore a dump "
            "of the store on a Citus coordinator. Then run `tbstore db distribute` there."
        )
    if not has_workers(connection):
        raise ServerError("This Citus has no workers, so every shard would stay here. Add some with citus_add_node.")
    # Before 17, Citus refuses many queries that have an outer join and a check of their arguments.
    if connection.info.server_version < 170_000:
        raise ServerError("A distributed store needs Postgres 17 or later. Upgrade the cluster.")


def copy_functions(connection: Connection) -> None:
    """Redefine all functions, so that Citus copies them with their schemas and roles.

    Within the distributing transaction it would do that with the owner's privileges, which do not suffice.
    """
    require_citus(connection)
    connection.execute("SET client_min_messages = error")
    for (definition,) in connection.execute(FUNCTION_DEFINITIONS).fetchall():
        connection.execute(definition)
    for schema in ("tb_features", "tb_rollups"):  # Their own functions cannot be copied until they are regenerated.
        connection.execute(f"CREATE OR REPLACE FUNCTION {schema}._copy_schema() RETURNS integer RETURN 0")
        connection.execute(f"DROP FUNCTION {schema}._copy_schema")


def configure_upgrade(transaction: Transaction) -> None:
    """Must precede the first statement of the upgrade's transaction that reads or writes a shard."""
    if not _has_citus(transaction):
        return
    # Citus can create functions in the same transaction only with one connection to each worker.
    transaction.execute("SET LOCAL citus.multi_shard_modify_mode = sequential")
    transaction.execute("SET LOCAL client_min_messages = error")  # It warns of each view that stays on the coordinator.


def stub_views(transaction: Transaction, names: set[str]) -> None:
    """Replace the views among `names` with ones that read no table. The caller must restore them before the commit.

    Citus copies every view over a table that it distributes, and the owner has no privilege to create an analyst's.
    """
    for (statement,) in transaction.execute(VIEW_STUBS, [list(names)]).fetchall():
        transaction.execute(statement)


def distribute_by_user(transaction: Transaction, table: str) -> None:
    colocated_table = "none" if table == "tb_private.users" else "tb_private.users"
    transaction.execute(
        "SELECT create_distributed_table(%s, 'user_key', colocate_with => %s)", [table, colocated_table]
    )


def distribute_tables(transaction: Transaction) -> None:
    """Shard or replicate each table that is still local."""
    for table, is_sharded in transaction.execute(
        TABLES_TO_DISTRIBUTE, [COORDINATOR_TABLES, REFERENCE_TABLES]
    ).fetchall():
        if is_sharded:
            distribute_by_user(transaction, table)
        else:
            transaction.execute("SELECT create_reference_table(%s)", [table])
        # Citus leaves the old rows on the coordinator, where no erasure would reach them.
        transaction.execute("SELECT truncate_local_data_after_distributing_table(%s)", [table])
    # Citus sends a function in FROM to the workers only if its arguments are immutable.
    for setting in ("decay", "period_days", "history_days", "kept_from"):
        transaction.execute(f"ALTER FUNCTION tb_private.{setting}() IMMUTABLE")


def grant_shard_access(connection: Connection) -> None:
    """Grant the tables to each reader. A worker checks the reader's privileges, and not those of a view's owner."""
    tables = fetch_scalar(connection, READABLE_TABLES)
    for (role,) in connection.execute(READER_ROLES).fetchall():
        connection.execute(f"GRANT SELECT ON {tables} TO {role}")
        connection.execute(f"GRANT SELECT (timezone, keep_days, kept_from) ON tb_private.settings TO {role}")
