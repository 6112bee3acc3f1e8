"""The embedded server, on real Postgres processes."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil
import psycopg
import pytest
import sqlalchemy
from programs import find_free_port

from tbstore.db.embedded import account, tuning
from tbstore.db.embedded import server as server_module
from tbstore.db.embedded.binaries import find_bin_directory, get_major_version
from tbstore.db.embedded.server import EmbeddedServer
from tbstore.errors import ServerError

UNUSUAL_NAME = 'it\'s a "store", $HOME: 100% é ' + "long" * 25
START_SCRIPT = "import sys, tbstore.db.embedded.server as e; print(e.EmbeddedServer(e.Path(sys.argv[1])).start())"
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root runs the server as another account")


def fetch_value(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchone()[0] if cursor.description else None


def get_url_parameter(url, name):
    return parse_qs(urlsplit(url).query)[name][0]


def fetch_value_with_all_clients(url, query):
    """Return the value on which psycopg, SQLAlchemy and psql agree."""
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:", 1))
    with engine.connect() as connection:
        values = {fetch_value(url, query), connection.exec_driver_sql(query).scalar()}
    engine.dispose()
    psql = [find_bin_directory() / "psql", "-XAtw", url, "-c", query]
    (value,) = values | {subprocess.check_output(psql, text=True).strip()}
    return value


def get_server_directory(server):
    return server.directory / "embedded-postgres"


def get_postmaster(server):
    return psutil.Process(int((get_server_directory(server) / "data/postmaster.pid").read_bytes().split()[0]))


@pytest.fixture
def create_server():
    """A factory of servers that are stopped after the test."""
    servers = []

    def create_and_track_server(directory):
        servers.append(EmbeddedServer(directory))
        return servers[-1]

    yield create_and_track_server
    for server in servers:
        server.stop()


@pytest.fixture(scope="module")
def stopped_store(tmp_path_factory):
    server = EmbeddedServer(tmp_path_factory.mktemp("original"))
    try:
        fetch_value(server.start(), "CREATE TABLE sample AS SELECT 'data' AS word")
    finally:
        server.stop()
    return server.directory


@pytest.fixture
def server(stopped_store, create_server, tmp_path):
    """A copy of a store, which is faster than initdb."""
    return create_server(shutil.copytree(stopped_store, tmp_path / "store"))


def test_first_start_ignores_unusual_path_environment_and_umask(create_server, tmp_path, monkeypatch):
    tmp_path.chmod(0o700)
    server = create_server(tmp_path / UNUSUAL_NAME)
    assert not server.exists and not server.stop() and not server.directory.exists()

    variables = {"PGPORT": "1", "PGDATA": "/none", "PGUSER": "x", "PGHOST": "/none", "PGDATABASE": "x"}
    for name, text in {**variables, "LC_ALL": "xx_XX.latin1", "TZ": "Asia/Tokyo"}.items():
        monkeypatch.setenv(name, text)
    umask = os.umask(0o077)
    try:
        url = server.start()
    finally:
        os.umask(umask)

    assert server.exists
    assert fetch_value_with_all_clients(url, "SELECT current_user || current_database()") == "tbstoretbstore"
    assert fetch_value(url, "SELECT rolcreatedb AND NOT rolsuper FROM pg_roles WHERE rolname = current_user")
    assert fetch_value(url, "SELECT lower('É') = 'é' AND 'Z' < 'a'")
    assert fetch_value(url, "SHOW timezone") == "UTC"
    assert fetch_value(url, "SHOW listen_addresses") == ""
    assert (server.directory / ".gitignore").read_text() == "*\n"
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
    assert server.stop() and not server.stop()
    assert server.start() == url


def test_concurrent_first_starts_share_one_detached_server(create_server, tmp_path):
    server = create_server(tmp_path / "store")
    command = [sys.executable, "-c", START_SCRIPT, "store"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
    processes = [subprocess.Popen(command, **options) for _ in range(2)]
    # This would time out if the server held the pipes.
    outputs = {process.communicate(timeout=60)[0].strip() for process in processes}
    pid = get_postmaster(server).pid
    assert outputs == {server.start()}
    assert get_postmaster(server).pid == pid
    assert os.getsid(pid) != os.getsid(0)


def test_running_server_needs_no_heavy_imports(server):
    server.start()
    code = START_SCRIPT + "; print({'rattler', 'filelock', 'psutil', 'psycopg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, server.directory]).endswith(b"set()\n")


def test_interrupted_first_start_leaves_no_partial_store(create_server, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    server = create_server(tmp_path / "store")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(server_module.ProgramRunner, "run_sql", raise_interrupt)
        server.start()
    assert not server.exists
    assert fetch_value(server.start(), "SELECT current_database()") == "tbstore"


def test_start_recovers_from_sigkill(server):
    url = server.start()
    fetch_value(url, "UPDATE sample SET word = 'committed'")
    get_postmaster(server).send_signal(signal.SIGKILL)
    assert server_module._wait_until(lambda: not server._has_processes(), 30)
    assert server.start() == url
    assert fetch_value(url, "SELECT word FROM sample") == "committed"


def test_start_recovers_from_reused_pid(server):
    url = server.start()
    pid_file = get_server_directory(server) / "data/postmaster.pid"
    lines_after_pid = pid_file.read_text().partition("\n")[2]
    server.stop()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated_process:
        pid_file.write_text(f"{unrelated_process.pid}\n{lines_after_pid}")
        shutil.rmtree(get_server_directory(server) / "socket")
        assert not server.stop()
        assert server.start() == url
        assert unrelated_process.poll() is None
    assert fetch_value(url, "SELECT word FROM sample") == "data"


def test_copy_of_running_store_does_not_affect_original(server, create_server, tmp_path):
    url = server.start()
    copy = create_server(shutil.copytree(server.directory, tmp_path / "copy", ignore=shutil.ignore_patterns(".s.*")))
    assert not copy.stop()
    fetch_value(copy.start(), "UPDATE sample SET word = 'changed'")
    assert fetch_value(url, "SELECT word FROM sample") == "data"


def test_running_store_can_be_moved(server, create_server, tmp_path):
    server.start()
    moved = create_server(server.directory.rename(tmp_path / "moved"))
    assert fetch_value(moved.start(), "SELECT word FROM sample") == "data"
    assert str(get_server_directory(moved) / "data") in get_postmaster(moved).cmdline()


def test_socket_link_is_recreated_and_skips_taken_name(server, create_server, tmp_path):
    server = create_server(server.directory.rename(tmp_path / UNUSUAL_NAME))
    url = server.start()
    link = Path(get_url_parameter(url, "host"))
    assert link.is_symlink()
    link.unlink()
    assert server.start() == url
    assert fetch_value(url, "SELECT word FROM sample") == "data"

    link.unlink()
    link.mkdir()
    try:
        other_url = server.start()
        assert other_url != url
        assert fetch_value(other_url, "SELECT word FROM sample") == "data"
        Path(get_url_parameter(other_url, "host")).unlink()
    finally:
        link.rmdir()


def test_tcp_requires_password_and_persists(server, create_server, tmp_path):
    server = create_server(server.directory.rename(tmp_path / UNUSUAL_NAME))
    socket_url = server.start()
    port = find_free_port()
    url = server.start(port)
    passfile = Path(get_url_parameter(url, "passfile"))
    assert stat.S_IMODE(passfile.stat().st_mode) == 0o600
    assert passfile.read_text().split(":")[-1].strip() not in url
    assert fetch_value_with_all_clients(url, "SELECT host(inet_server_addr())") == "127.0.0.1"
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(url, password="wrong")

    server.stop()
    assert server.start() == socket_url
    assert fetch_value(url, "SELECT word FROM sample") == fetch_value(socket_url, "SELECT word FROM sample") == "data"
    assert server.start(0) == socket_url
    assert fetch_value(socket_url, "SHOW listen_addresses") == ""


def test_busy_port_does_not_block_start(server, caplog):
    port = find_free_port()
    server.start(port)
    server.stop()
    with socket.create_server(("127.0.0.1", port)):
        url = server.start()
        assert "Starting without TCP" in caplog.text
        with pytest.raises(ServerError, match=f"Port {port} is not available"):
            server.start(port)
    assert fetch_value(url, "SELECT word FROM sample") == "data"


def test_start_rejects_invalid_directory_or_port(tmp_path):
    file = tmp_path / "notes.txt"
    file.touch()
    for path, message in [(file, "is a file"), (tmp_path, "not a store"), (file / "s", "Not a directory")]:
        with pytest.raises(ServerError, match=message):
            EmbeddedServer(path).start()
    with pytest.raises(ServerError, match="not a TCP port"):
        EmbeddedServer(tmp_path / "store").start(70000)
    assert list(tmp_path.iterdir()) == [file]


def test_custom_settings_override_defaults_and_errors_are_reported(server):
    settings = get_server_directory(server) / "data/postgresql.conf"
    original = settings.read_text()
    settings.write_text(original + "work_mem = 'lots'\n")
    with pytest.raises(ServerError, match=r'"work_mem": "lots"'):
        server.start()
    settings.write_text(original + "work_mem = '7MB'\n")
    assert fetch_value(server.start(), "SHOW work_mem") == "7MB"


def test_log_omits_statements_and_values(server):
    with pytest.raises(psycopg.DataError):
        fetch_value(server.start(), "SELECT 'private'::int")
    server.stop()
    text = "".join(file.read_text() for file in (get_server_directory(server) / "log").iterdir())
    assert "ready to accept connections" in text
    assert "private" not in text


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
def test_settings_respect_container_limits(server, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text(str(512 * 2**20))
    monkeypatch.setattr(tuning, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(tuning, "SHARED_MEMORY_DIRECTORY", Path("/proc"))  # A file system of size 0.
    url = server.start()
    assert fetch_value(url, "SHOW shared_buffers") == "64MB"
    assert fetch_value(url, "SHOW dynamic_shared_memory_type") == "sysv"


def test_configured_bin_directory_must_match_store_version(server, tmp_path, monkeypatch):
    bin_directory = find_bin_directory()
    monkeypatch.setenv("TBSTORE_PG_BIN", str(tmp_path))
    with pytest.raises(ServerError, match="no working postgres"):
        server.start()
    monkeypatch.setenv("TBSTORE_PG_BIN", str(bin_directory))
    (get_server_directory(server) / "data/PG_VERSION").write_text("99\n")
    with pytest.raises(ServerError, match=f"contains Postgres {get_major_version(bin_directory)}.*needs Postgres 99"):
        server.start()


def test_missing_passwd_entry_is_reported(server, monkeypatch):
    def raise_key_error(uid):
        raise KeyError(uid)

    monkeypatch.setattr(account.pwd, "getpwuid", raise_key_error)
    with pytest.raises(ServerError, match="no entry in /etc/passwd"):
        server.start()


@requires_root
def test_start_rejects_store_of_other_user(server):
    os.chown(get_server_directory(server), 12345, -1)
    with pytest.raises(ServerError, match="belongs to another user"):
        server.start()
    os.chown(get_server_directory(server), 0, -1)


@requires_root
def test_shared_os_account_cannot_connect(server):
    psql = find_bin_directory() / "psql"
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o711)
        accessible_server = EmbeddedServer(Path(shutil.move(server.directory, directory)))
        accessible_server.directory.chmod(0o711)
        try:
            url = accessible_server.start()
            uid = get_postmaster(accessible_server).uids().real
            unprivileged_account = next(account._iter_accounts_for_root())
            if unprivileged_account.run_command(["test", "-x", psql]).returncode:
                pytest.skip("an unprivileged account cannot execute these Postgres programs")
            result = unprivileged_account.run_command([psql, "-Xw", url, "-c", "SELECT 1"])
        finally:
            accessible_server.stop()
    assert uid == unprivileged_account.uid != 0
    assert b"Peer authentication failed" in result.stderr


@requires_root
def test_root_falls_back_to_user_namespace(server, monkeypatch):
    *_, namespace_account = account._iter_accounts_for_root()
    if not shutil.which("unshare") or namespace_account.run_command(["true"]).returncode:
        pytest.skip("user namespaces are not available")
    monkeypatch.setattr(account, "_iter_accounts_for_root", lambda: [namespace_account])
    assert fetch_value(server.start(), "SELECT word FROM sample") == "data"
    assert get_postmaster(server).uids().real == 0
