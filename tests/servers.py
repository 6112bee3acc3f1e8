"""Makes and drops the tests' databases, on one server or on every node of a Citus cluster."""

import re
import uuid
from contextlib import contextmanager

import psycopg
from programs import wait_until
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.errors import ObjectInUse

from tbstore.db.citus import has_workers

DISPOSABLE_SERVER_SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "128MB",  # Each checkpoint and each DROP DATABASE scans all buffers.
}


def execute(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def build_terminate_query(database):
    return f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{database}'"


class Server:
    is_citus = False
    empty_database = "template0"

    def __init__(self, url):
        self.url = url

    def execute(self, statement):
        execute(self.url, statement)

    def create(self, name, template):
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template}")

    def drop(self, name):
        # Not WITH (FORCE), which fails if it meets an autovacuum worker.
        execute(self.url, f"{build_terminate_query(name)} AND usename = current_user", f"DROP DATABASE {name}")

    @contextmanager
    def database(self, template_url=None):
        name = f"tbstore_test_{uuid.uuid4().hex}"
        self.create(name, conninfo_to_dict(template_url)["dbname"] if template_url else self.empty_database)
        self.execute(f"ALTER DATABASE {name} SET synchronous_commit = off")
        try:
            yield re.sub(r"(://[^/?]*)(/[^?]*)?", rf"\1/{name}", self.url, count=1)
        finally:
            self.drop(name)


class DisposableServer(Server):
    """A server whose data need not survive a crash."""

    def create(self, name, template):
        # FILE_COPY writes no WAL. It forces two checkpoints, which are cheap without fsync.
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")


class Cluster(Server):
    """A database belongs to one node. Copies of it on every node are a cluster again."""

    is_citus = True

    def __init__(self, url):
        super().__init__(url)
        with psycopg.connect(url) as connection:
            self.empty_database, self.owner = connection.info.dbname, connection.info.user
            workers = connection.execute("SELECT * FROM citus_get_active_worker_nodes()").fetchall()
        nodes = [url, *(make_conninfo(url, host=host, port=port) for host, port in workers)]
        # Only a superuser can end Citus's own session in a database, which would block a copy.
        self.nodes = [make_conninfo(node, dbname="postgres", user="postgres") for node in nodes]

    def execute(self, statement):
        for node in self.nodes:
            execute(node, statement)

    def create(self, name, template):
        copy = [
            f"{build_terminate_query(template)} AND application_name ILIKE 'citus%'",
            f"CREATE DATABASE {name} TEMPLATE {template} OWNER {self.owner}",
        ]
        for node in self.nodes:
            wait_until(lambda node=node: not execute(node, *copy), [ObjectInUse])

    def drop(self, name):
        for node in self.nodes:  # Citus's sessions can come back in between.
            wait_until(lambda node=node: not execute(node, f"DROP DATABASE {name} WITH (FORCE)"), [ObjectInUse])


def start_disposable_server(embedded):
    statements = [f"ALTER SYSTEM SET {name} = '{value}'" for name, value in DISPOSABLE_SERVER_SETTINGS.items()]
    execute(embedded.start() + "&user=postgres", *statements)
    embedded.stop()
    return DisposableServer(embedded.start())


def connect_server(url):
    with psycopg.connect(url) as connection:
        return Cluster(url) if has_workers(connection) else Server(url)
