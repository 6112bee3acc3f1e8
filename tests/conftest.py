"""Each test gets a clone of a template database, on a real server that is stopped at the end.

TBSTORE_TEST_DB runs the tests on another server. docs/development.md says what that needs.
"""

import gc
import os
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from hypothesis import HealthCheck, settings
from servers import Server, connect_server, start_disposable_server
from support import Cli, load_retail

import tbstore
from tbstore.db.embedded.server import EmbeddedServer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests run side by side, where the thread pools of XGBoost and BLAS would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# By default, the collector traverses the objects of Feast, pandas and scikit-learn many times while they are imported.
gc.set_threshold(50_000)

DATA = Path(os.environ.get("TBSTORE_DATA") or Path(__file__).parents[2] / "shared" / "data")


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the marks.
def pytest_collection_modifyitems(items):
    """Run a module's tests that use module-scoped fixtures on one worker, so that each fixture is built once."""
    for item in items:
        scopes = {definitions[-1].scope for definitions in item._fixtureinfo.name2fixturedefs.values()}
        if "module" in scopes and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # The imported modules are never garbage.


@pytest.fixture(autouse=True)
def _unset_store_variable(monkeypatch):
    monkeypatch.delenv("TBSTORE_DB", raising=False)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if url := os.environ.get("TBSTORE_TEST_DB"):
        yield connect_server(url)
        return
    embedded = EmbeddedServer(tmp_path_factory.mktemp("server"))
    try:
        yield start_disposable_server(embedded)
    finally:
        embedded.stop()


@pytest.fixture(scope="session")
def spare_server(tmp_path_factory):
    """An embedded server that tests may crash, restart and add roles to."""
    embedded = EmbeddedServer(tmp_path_factory.mktemp("spare"))
    try:
        tbstore.connect(embedded.directory)
        yield embedded
    finally:
        embedded.stop()


@pytest.fixture
def spare_store(spare_server):
    url = spare_server.start()
    with Server(url).database(url) as clone:
        Server(clone).execute(f"ALTER DATABASE {psycopg.conninfo.conninfo_to_dict(clone)['dbname']} RESET ALL")
        yield tbstore.connect(clone)
        spare_server.start()


@pytest.fixture(scope="session")
def template(server):
    with server.database() as url:
        tbstore.connect(url)
        yield url


@pytest.fixture(scope="session")
def new_store(server, template):
    """A context manager for an empty store, or for a copy of another."""

    @contextmanager
    def clone_store(original=None):
        with server.database(original.url if original else template) as url:
            yield tbstore.connect(url)

    return clone_store


@pytest.fixture
def store(new_store):
    with new_store() as empty:
        yield empty


@pytest.fixture
def cli(store):
    return Cli(store.url)


@pytest.fixture
def file(tmp_path):
    """A function that writes text or bytes, and returns the path."""

    def write_file(content, name="events.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_file


@pytest.fixture(scope="session")
def data_set():
    def find_data_set(name):
        if not (DATA / name).is_dir():
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"the {name} data is not in TBSTORE_DATA")
        return DATA / name

    return find_data_set


@pytest.fixture(scope="session")
def retail(new_store, data_set):
    """Online Retail, loaded and refreshed. A test that changes it takes a copy: new_store(retail)."""
    with new_store() as loaded:
        load_retail(Cli(loaded.url), data_set("online_retail"))
        yield loaded
