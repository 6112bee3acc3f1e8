"""Grants a Postgres role the privileges of an analyst, a server or a loader."""

from psycopg import sql

from tbstore.db import citus
from tbstore.db.connection import Connection, acquire_write_lock, is_owner
from tbstore.db.queries.operations.roles import PRIVILEGES_BY_KIND, has_role, read_store_owner, replace_privileges
from tbstore.errors import TbstoreError


def grant_role(connection: Connection, role: str, kind: str) -> None:
    """Replace the privileges that an earlier grant gave `role` with those of `kind`. "none" only revokes."""
    if kind not in (*PRIVILEGES_BY_KIND, "none"):
        raise TbstoreError(f"kind must be one of {', '.join(PRIVILEGES_BY_KIND)} or none; got {kind!r}.")
    owner = read_store_owner(connection)
    if not is_owner(connection):
        raise TbstoreError(f"Only the store's owner can grant privileges. Connect as {owner!r}.")
    if role == owner:
        raise TbstoreError(f"The role {role!r} owns the store, and has every privilege. Name another role.")
    if not has_role(connection, role):
        identifier = sql.Identifier(role).as_string()
        raise TbstoreError(f"There is no role {role!r}. Create it first: CREATE ROLE {identifier} LOGIN")
    with acquire_write_lock(connection) as transaction:
        replace_privileges(transaction, role, PRIVILEGES_BY_KIND.get(kind), owner=owner)
        if citus.is_distributed(transaction):
            citus.grant_shard_access(transaction)
