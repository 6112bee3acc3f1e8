"""Runs external programs for the duration of a test."""

import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import psycopg
import pytest

import tbstore
from tbstore.db.embedded.server_files import ROLE

TBSTORE = [sys.executable, "-m", "tbstore"]
FEAST = [sys.executable, "-P", "-c", "from feast.cli.cli import cli; cli()"]


def find_program(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"{name} is not installed")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, errors=()):
    deadline = time.monotonic() + 150
    while time.monotonic() < deadline:
        with suppress(*errors):
            if result := condition():
                return result
        time.sleep(0.05)
    pytest.fail("The condition was still false at the timeout.")


def kill_with_children(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        parent.suspend()
        processes = [parent, *parent.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                wait_until(lambda process=process: process.status() == psutil.STATUS_ZOMBIE)


@contextmanager
def run_program(*command, port=None, **options):
    """With a `port`, wait until the program listens on it."""
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            if port:
                wait_until(
                    lambda: process.poll() is not None or not socket.create_connection(("127.0.0.1", port)).close(),
                    [OSError],
                )
                assert process.poll() is None
            yield process
        finally:
            if process.poll() is None:
                kill_with_children(process.pid)


def run_redis_server(port, data_directory, password=""):
    options = ["--bind", "127.0.0.1", "--port", port, "--dir", data_directory, "--save", "", "--requirepass", password]
    return run_program(find_program("redis-server"), *options, port=port, stdout=subprocess.DEVNULL)


@contextmanager
def run_pgbouncer(conninfo, config_directory, *, pool_size, connect_query="SELECT 1"):
    """Yield a URL of the database in `conninfo` through PgBouncer, in transaction mode and on rotating connections."""
    port = find_free_port()
    login = " ".join(f"{key}={conninfo[key]}" for key in ("host", "port", "dbname", "user", "password"))
    (config_directory / "users.txt").write_text('"client" "s3cret"\n')
    (config_directory / "pgbouncer.ini").write_text(
        f"[databases]\npooled = {login} connect_query='{connect_query}'\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = md5\n"
        f"auth_file = {config_directory / 'users.txt'}\npool_mode = transaction\n"
        f"default_pool_size = {pool_size}\nserver_round_robin = 1\n"
    )
    user_option = ["--user", "nobody"] if os.getuid() == 0 else []
    with run_program(find_program("pgbouncer"), "--quiet", *user_option, config_directory / "pgbouncer.ini", port=port):
        yield f"postgresql://client:s3cret@127.0.0.1:{port}/pooled"


def execute_as_superuser(url, statement):
    """Execute on the spare server, whose socket only its owner can reach."""
    with psycopg.connect(url + "&user=postgres", autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def create_role(store, kind):
    """Return the name of a new role with the privileges of `kind`, and a Store that acts as that role."""
    role = f"{kind}_{uuid.uuid4().hex[:8]}"
    # An embedded server lets only its owner log in, so the session sets the role.
    execute_as_superuser(store.url, f"CREATE ROLE {role}; GRANT {role} TO {ROLE}")
    store.grant(role, kind)
    return role, tbstore.connect(f"{store.url}&options=-crole%3D{role}")


def kill_postgres(url):
    kill_with_children(int(execute_as_superuser(url, "SELECT pg_read_file('postmaster.pid')")[0][0].split()[0]))
