"""A temporary Citus cluster on Unix sockets. It needs a Postgres with Citus in TBSTORE_PG_BIN."""

import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from servers import execute

from tbstore.db.embedded.account import choose_account
from tbstore.db.embedded.binaries import find_bin_directory

SETTINGS = """
listen_addresses = ''
fsync = off
shared_preload_libraries = citus
citus.enable_statistics_collection = off
citus.node_conninfo = 'sslmode=disable'
citus.shard_count = 6
"""


class Node:
    """One Postgres server. Its `port` only names its socket."""

    def __init__(self, bin_directory, account, socket_directory, port):
        self.bin_directory = bin_directory
        self.account = account
        self.port = port
        self.address = f"'{socket_directory}', {port}"  # As arguments of a Citus function.
        self.data_directory = socket_directory / str(port)
        self.url = f"postgresql://owner@/shop?host={socket_directory}&port={port}"
        self._run_program("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        with (self.data_directory / "postgresql.conf").open("a") as file:
            file.write(f"{SETTINGS}port = {port}\nunix_socket_directories = '{socket_directory}'\n")
            file.write(f"citus.local_hostname = '{socket_directory}'\n")

    def _run_program(self, name, *arguments, check=True):
        self.account.run_command([self.bin_directory / name, "-D", self.data_directory, *arguments], check=check)

    def start(self):
        self._run_program("pg_ctl", "start", "--log", self.data_directory / "log")

    def stop(self):
        self._run_program("pg_ctl", "stop", "--mode", "immediate", check=False)

    def execute_as_superuser(self, *statements, database="shop"):
        execute(f"{self.url}&user=postgres&dbname={database}", *statements)


@contextmanager
def start_citus_nodes(node_count):
    """Start servers that each have the database `shop`, without the Citus extension yet."""
    bin_directory = find_bin_directory()
    pg_config = subprocess.run([bin_directory / "pg_config", "--pkglibdir"], capture_output=True, text=True)
    library_directory = Path(pg_config.stdout.strip())
    if not list(library_directory.glob("citus.*")):
        pytest.skip("Citus is not installed: set TBSTORE_PG_BIN to a Postgres 17 or later that has it")
    with tempfile.TemporaryDirectory() as cluster_directory, ExitStack() as cleanup:
        account = choose_account(Path(cluster_directory), bin_directory / "postgres")
        socket_directory = Path(cluster_directory) / "nodes"
        account.ensure_private_directory(socket_directory)
        nodes = [Node(bin_directory, account, socket_directory, 5432 + index) for index in range(node_count)]
        for node in nodes:
            cleanup.callback(node.stop)
            node.start()
            node.execute_as_superuser("CREATE DATABASE shop", database="postgres")
        yield nodes


def add_worker(coordinator, worker):
    worker.execute_as_superuser("CREATE EXTENSION citus")
    coordinator.execute_as_superuser(f"SELECT citus_add_node({worker.address})")
