"""Creates and upgrades a store: Alembic migrations for its tables, and the packaged SQL files for all else."""

import hashlib
import time
from functools import cache

import psycopg

from tbstore.db import citus, materialized_views
from tbstore.db.connection import Connection, Transaction, fetch_scalar, read_batch_settings, set_local
from tbstore.db.queries.features.definitions import has_declared_views
from tbstore.db.sql_files import SQL_DIRECTORY, read_sql_files, render_sql_file, sort_by_dependency
from tbstore.errors import ServerError
from tbstore.utils.bundled import PACKAGE_DIRECTORY, get_bundled_directory
from tbstore.utils.progress import log
from tbstore.version import __version__

UPGRADE_LOCK_KEY = int.from_bytes(b"tbstore")
MAX_UPGRADE_ATTEMPTS = 120
COMPILER_NAME = "compiler"  # Its row of sql_files says which version generated the declared views.
# A migration that changes a function's signature keeps the old one as NAME_format_N, for the views that call it.
UNUSED_SIGNATURES = r"""
SELECT oid::regprocedure::text FROM pg_proc
WHERE pronamespace = 'tb_private'::regnamespace AND proname ~ '_format_\d+$'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_proc'::regclass AND refobjid = pg_proc.oid)
"""
# A publication FOR ALL TABLES makes updates and deletes fail on a table that has no replica identity.
TABLES_WITHOUT_REPLICA_IDENTITY = """
SELECT c.oid::regclass::text FROM pg_class AS c
WHERE c.relnamespace = 'tb_private'::regnamespace AND c.relkind = 'r' AND c.relreplident = 'd'
    AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
"""
PUBLIC_OWNER_PROCEDURES = """
SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
WHERE proname = ANY(%s::name[]) AND prokind = 'p'
    AND pronamespace IN (to_regnamespace('tb'), to_regnamespace('tb_private'))
    AND has_function_privilege('public', oid, 'EXECUTE') AND pg_has_role(proowner, 'USAGE')
"""
GRANT_VERSION_TABLES = "GRANT SELECT ON tb_private.alembic_version, tb_private.sql_files TO PUBLIC"
RECORD_FILE = """
INSERT INTO tb_private.sql_files VALUES (%s, %s, %s)
ON CONFLICT (name) DO UPDATE SET digest = excluded.digest, release = excluded.release
"""


def ensure_current(connection: Connection, *, is_shared: bool) -> None:
    """Create or upgrade the store. A shared one is upgraded only on request, as older programs may be using it."""
    revision = _read_revision(connection)
    if revision == _list_revisions()[-1] and not _find_changed_files(connection):
        _set_public_privileges(connection)  # A dump that was restored with --no-privileges has Postgres's defaults.
        return
    if revision is not None and is_shared:
        _reject_newer_files(connection)
        raise ServerError("This store was set up by another version of tbstore. Run `tbstore db upgrade`.")
    upgrade_schema(connection.url)


def upgrade_schema(url: str, *, distribute: bool = False) -> None:
    """Run migrations/env.py, which calls `begin_upgrade` and `finish_upgrade`, and retry after a lock timeout."""
    from alembic import command
    from alembic.config import Config
    from sqlalchemy.exc import DBAPIError

    config = Config(attributes={"url": url, "distribute": distribute})
    config.set_main_option("script_location", str(get_bundled_directory("migrations")).replace("%", "%%"))
    for attempt in range(MAX_UPGRADE_ATTEMPTS):
        try:
            return command.upgrade(config, "head")
        except (DBAPIError, psycopg.Error) as error:
            cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
            if citus.is_role_propagation_error(cause):
                raise ServerError(citus.ROLE_PROPAGATION_MESSAGE) from cause
            if not isinstance(cause, psycopg.errors.LockNotAvailable | psycopg.errors.DeadlockDetected):
                raise cause from None
        if attempt == 0:
            log.info("Waiting for queries that are reading the store...")
        time.sleep(min(1 + attempt, 5))
    raise ServerError(
        f"The upgrade hit a lock timeout in {MAX_UPGRADE_ATTEMPTS} attempts, and nothing was changed. "
        "Try again when long queries have ended."
    )


def begin_upgrade(transaction: Transaction, *, distribute: bool) -> bool:
    """Return whether the store is to be distributed. A new store is, wherever Citus has workers."""
    set_local(transaction, read_batch_settings(transaction))
    # Without this lock, two first commands would both create the tables.
    transaction.execute("SELECT pg_advisory_xact_lock(%s)", [UPGRADE_LOCK_KEY])
    encoding = transaction.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ServerError(f"This database has the encoding {encoding}. Use one created with ENCODING 'UTF8'.")
    is_new = _read_revision(transaction) is None
    distribute = distribute or (is_new and citus.has_workers(transaction))
    if distribute:
        citus.require_citus(transaction)
    if is_new:
        transaction.execute("CREATE SCHEMA IF NOT EXISTS tb_private")
    else:
        _reject_newer_files(transaction)
        transaction.execute("LOCK TABLE tb_private.settings IN SHARE ROW EXCLUSIVE MODE")  # The write lock.
    # Replacing a view waits for its slowest reader, and new readers queue behind it. So time out, and retry.
    transaction.execute("SET LOCAL lock_timeout = '300ms'")
    citus.configure_upgrade(transaction)
    return distribute or citus.is_distributed(transaction)


def finish_upgrade(transaction: Transaction, *, is_distributed: bool) -> None:
    """Apply the SQL files that have changed. Nothing is dropped with CASCADE, so users' views and grants stay."""
    if _read_revision(transaction) != _list_revisions()[-1]:
        return
    if is_distributed:
        if not citus.is_distributed(transaction):
            _remove_table_dependencies(transaction)
        citus.distribute_tables(transaction)
    _apply_changed_files(transaction, is_distributed)
    if has_declared_views(transaction):
        from tbstore.db import declared_views

        rollups = declared_views.build_rollups(transaction, is_distributed=is_distributed)
        declared_views.install_interfaces(transaction, rollups, is_distributed=is_distributed)
    transaction.execute(RECORD_FILE, [COMPILER_NAME, _compute_compiler_digest(), __version__])
    materialized_views.drop_unused_retired_views(transaction)
    for (signature,) in transaction.execute(UNUSED_SIGNATURES).fetchall():
        transaction.execute(f"DROP FUNCTION {signature}")
    transaction.execute((SQL_DIRECTORY / "column_comments.sql").read_text("utf-8"))
    if is_distributed:
        citus.grant_shard_access(transaction)
    for (table,) in transaction.execute(TABLES_WITHOUT_REPLICA_IDENTITY).fetchall():
        transaction.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
    transaction.execute(GRANT_VERSION_TABLES)
    _set_public_privileges(transaction)


def _set_public_privileges(connection: Connection) -> None:
    """Let every role check the store's version, and none run the owner's procedures without a grant."""
    restricted_names = [name for name, template in read_sql_files().items() if "REVOKE ALL ON PROCEDURE" in template]
    procedures = fetch_scalar(
        connection, PUBLIC_OWNER_PROCEDURES, [[name.partition(".")[2] for name in restricted_names]]
    )
    if procedures is not None:
        connection.execute(
            f"REVOKE ALL ON PROCEDURE {procedures} FROM PUBLIC; GRANT USAGE ON SCHEMA tb_private TO PUBLIC;"
            f"{GRANT_VERSION_TABLES}"
        )


def _apply_changed_files(transaction: Transaction, is_distributed: bool) -> None:
    templates = read_sql_files()
    changed_names = _find_changed_files(transaction)
    if changed_names:  # These files hold SQL from the compiler, and the queries of other files.
        changed_names |= {name for name, template in templates.items() if "import_compiler" in template}
    if is_distributed and changed_names:  # There, a file holds the queries of the functions that it calls.
        changed_names |= {name for name, template in templates.items() if "{{" in template}
    for name in sort_by_dependency():
        if name not in changed_names:
            continue
        script = render_sql_file(name, is_distributed=is_distributed)
        if "CREATE MATERIALIZED VIEW" in script and materialized_views.is_materialized_view(transaction, name):
            materialized_views.replace_materialized_view(transaction, name, script)
        else:
            transaction.execute(script)
        transaction.execute(RECORD_FILE, [name, _compute_digest(templates[name]), __version__])


def _remove_table_dependencies(transaction: Transaction) -> None:
    """Switch to the PL/pgSQL functions. Citus reports a SQL function's dependency on a table as a cycle."""
    applied_names = {name for (name,) in transaction.execute("DELETE FROM tb_private.sql_files RETURNING name")}
    transaction.execute("SET LOCAL citus.enable_ddl_propagation = off")
    for name in sort_by_dependency():
        if name in applied_names:
            transaction.execute(render_sql_file(name, is_distributed=True))
    citus.stub_views(transaction, applied_names)
    if has_declared_views(transaction):
        from tbstore.db.declared_views import detach_views

        detach_views(transaction)
    transaction.execute("SET LOCAL citus.enable_ddl_propagation = on")


@cache
def _list_revisions() -> list[str]:
    """Read the revisions from the file names, because importing Alembic would slow every command."""
    return sorted(path.name.split("_")[0] for path in get_bundled_directory("migrations").glob("versions/[0-9]*.py"))


def _read_revision(connection: Connection) -> str | None:
    if fetch_scalar(connection, "SELECT to_regclass('tb_private.alembic_version')") is None:
        return None
    revision = fetch_scalar(connection, "SELECT version_num FROM tb_private.alembic_version")
    if revision is not None and revision not in _list_revisions():
        raise ServerError(f"A newer tbstore has upgraded this store (to revision {revision}). Upgrade tbstore.")
    return revision


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _compute_compiler_digest() -> str:
    """Compiling every declared view to compare its SQL would slow each command."""
    paths = sorted(PACKAGE_DIRECTORY.glob("db/compiler/*.py"))
    return _compute_digest("".join(path.read_text("utf-8") for path in paths))


def _find_changed_files(connection: Connection) -> set[str]:
    digests: dict[str, str] = dict(connection.execute("SELECT name, digest FROM tb_private.sql_files").fetchall())
    expected_digests = {name: _compute_digest(template) for name, template in read_sql_files().items()}
    expected_digests[COMPILER_NAME] = _compute_compiler_digest()
    return {name for name, digest in expected_digests.items() if digests.get(name) != digest}


def _reject_newer_files(connection: Connection) -> None:
    """A release can change SQL files with no migration, and older code must not restore its versions of them."""
    from packaging.version import Version

    for (release,) in connection.execute("SELECT DISTINCT release FROM tb_private.sql_files"):
        if Version(release) > Version(__version__):
            raise ServerError(f"A newer tbstore ({release}) has upgraded this store. Upgrade tbstore.")
