"""The privileges of each kind of role. Default privileges extend them to the objects that upgrades add."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from psycopg import sql

from tbstore.db.connection import Connection, Transaction, fetch_scalar


class Privileges(NamedTuple):
    table_privileges_by_schema: Mapping[str, str]  # On all the schema's tables.
    object_privileges: Sequence[str] = ()  # Each is "PRIVILEGE ON OBJECT".
    withheld_privileges: Sequence[str] = ()  # In the same form: the exceptions to `table_privileges_by_schema`.


READ = "SELECT"
READ_WRITE = "SELECT, INSERT, UPDATE, DELETE"
READABLE_SCHEMAS = dict.fromkeys(["tb", "tb_features", "tb_rollups"], READ)
SECURITY_DEFINER_PROCEDURES = (
    "tb.refresh, tb.erase, tb_private.add_partition, tb_private.drop_pruned_partitions, tb_private.pin_settings, "
    "tb_private.define_user_attribute_view, tb_private.acquire_write_lock"
)
# All but the salt. With another salt, no id would match its row of erased_users.
WRITABLE_SETTINGS = "timezone, decay, period_days, history_days, keep_days, kept_from"
PRIVILEGES_BY_KIND = {
    "analyst": Privileges(READABLE_SCHEMAS),
    "server": Privileges(
        READABLE_SCHEMAS | {"tb_feast": READ},
        [
            "SELECT ON tb_private.feast_rows, tb_private.models, tb_private.external_views",
            # Writes to an external store and saved datasets leave out erased users, and later erasures find the files.
            "SELECT (user_key) ON tb_private.erased_users",
            "INSERT (path) ON tb_private.saved_files",
        ],
    ),
    "loader": Privileges(
        READABLE_SCHEMAS | dict.fromkeys(["tb_feast", "tb_private", "tb_rollups"], READ_WRITE),
        [f"EXECUTE ON PROCEDURE {SECURITY_DEFINER_PROCEDURES}", f"UPDATE ({WRITABLE_SETTINGS}) ON tb_private.settings"],
        ["UPDATE, DELETE ON tb_private.erased_users", "INSERT, UPDATE, DELETE ON tb_private.settings"],
    ),
}
ALL_PRIVILEGES = PRIVILEGES_BY_KIND["loader"]  # A superset of the other kinds.


def read_store_owner(connection: Connection) -> str:
    query = "SELECT tableowner FROM pg_tables WHERE (schemaname, tablename) = ('tb_private', 'counts')"
    return fetch_scalar(connection, query)


def has_role(connection: Connection, role: str) -> bool:
    return fetch_scalar(connection, "SELECT EXISTS (SELECT 1 FROM pg_roles WHERE rolname = %s)", [role])


def _iter_statement_templates(privileges: Privileges, *, revoke: bool) -> Iterator[str]:
    """Yield GRANT or REVOKE statements with the placeholders {role} and {owner}."""
    action = "REVOKE" if revoke else "GRANT"
    grantee = "FROM {role}" if revoke else "TO {role}"
    for schema, table_privileges in privileges.table_privileges_by_schema.items():
        yield f"{action} USAGE ON SCHEMA {schema} {grantee}"
        yield f"{action} {table_privileges} ON ALL TABLES IN SCHEMA {schema} {grantee}"
        yield (
            f"ALTER DEFAULT PRIVILEGES FOR ROLE {{owner}} IN SCHEMA {schema} "
            f"{action} {table_privileges} ON TABLES {grantee}"
        )
    for withheld_privilege in privileges.withheld_privileges:
        yield f"REVOKE {withheld_privilege} FROM {{role}}"
    # Last, because revoking a privilege on a table also revokes it on each column.
    for object_privilege in privileges.object_privileges:
        yield f"{action} {object_privilege} {grantee}"


def replace_privileges(transaction: Transaction, role: str, privileges: Privileges | None, *, owner: str) -> None:
    """Revoke what an earlier grant gave `role`, then grant `privileges` on the objects of `owner`."""
    templates = list(_iter_statement_templates(ALL_PRIVILEGES, revoke=True))
    if privileges is not None:
        templates.extend(_iter_statement_templates(privileges, revoke=False))
    for template in templates:
        transaction.execute(sql.SQL(template).format(role=sql.Identifier(role), owner=sql.Identifier(owner)))
