"""Creating a store, and upgrading its views and functions."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from programs import create_role, execute_as_superuser
from reference import Event
from support import DAY, Cli, fetch_rows, find_tables_containing, subtract_days, write_events

import tbstore
from tbstore.db.sql_files import format_function_call, read_sql_files
from tbstore.errors import ServerError

EVENTS = [Event("ann", "view", "tea", subtract_days(1)), Event("bob", "view", "secret", subtract_days(2))]
RETIRED_VIEWS = "SELECT name FROM tb_private.materialized_views WHERE is_retired"
CATALOGUE = """
    SELECT c.oid::regclass::text, a.attname::text, format_type(a.atttypid, a.atttypmod), pg_get_viewdef(c.oid)
    FROM pg_class AS c JOIN pg_attribute AS a ON a.attrelid = c.oid WHERE c.relnamespace::regnamespace::text LIKE 'tb%'
    UNION ALL
    SELECT oid::regprocedure::text, '', '', pg_get_functiondef(oid)
    FROM pg_proc WHERE pronamespace::regnamespace::text LIKE 'tb%'
    ORDER BY 1, 2
"""


def test_alembic_creates_same_schema(server, store):
    with server.database() as url:
        command = [sys.executable, "-m", "alembic", "upgrade", "head"]
        subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | {"TBSTORE_DB": url}, check=True)
        with tbstore.db.connection.connect_to_url(url) as connection:
            assert connection.execute(CATALOGUE).fetchall() == fetch_rows(store, CATALOGUE)


def test_first_commands_can_race(server):
    with server.database() as url, ThreadPoolExecutor(3) as threads:
        command = [sys.executable, "-m", "tbstore", "--db", url, "status"]
        results = list(threads.map(lambda _: subprocess.run(command, capture_output=True, text=True), range(3)))
        assert [result.stderr for result in results] == ["", "", ""]


def test_upgrade_reapplies_changed_files_and_keeps_user_views(cli, store):
    store.fetch_rows("CREATE VIEW public.user_view AS SELECT * FROM tb.features NATURAL JOIN tb.item_stats")
    before = fetch_rows(store, CATALOGUE)
    store.fetch_rows(
        "UPDATE tb_private.sql_files SET digest = 'older'; CREATE OR REPLACE FUNCTION "
        "tb_private.compute_day_weight(decay float8, age integer) RETURNS float8 RETURN 0"
    )
    assert "tbstore db upgrade" in cli.run_failing("status")
    cli.run("db", "upgrade")
    assert fetch_rows(store, CATALOGUE) == before
    assert fetch_rows(store, "SELECT count(*) FROM public.user_view") == [(0,)]


def test_newer_store_is_rejected(store):
    store.fetch_rows("UPDATE tb_private.alembic_version SET version_num = '9999'")
    with pytest.raises(ServerError, match="newer tbstore"):
        tbstore.connect(store.url)
    assert "newer tbstore" in Cli(store.url).run_failing("db", "upgrade")


def test_no_view_depends_on_primary_key(store):
    """Citus refuses such a view. The cause is a GROUP BY that leaves out columns which the key decides."""
    query = (
        "SELECT pg_describe_object(classid, objid, 0) FROM pg_depend WHERE refclassid = 'pg_constraint'::regclass "
        "AND classid IN ('pg_rewrite'::regclass, 'pg_proc'::regclass)"
    )
    assert store.fetch_rows(query).values == []


@pytest.fixture
def change_item_stats(monkeypatch):
    """A function that edits the file of tb.item_stats, as a later release would, and upgrades a store."""

    def upgrade_store(store, old_text, new_text):
        templates = read_sql_files()
        assert old_text in templates["tb.item_stats"]
        monkeypatch.setitem(templates, "tb.item_stats", templates["tb.item_stats"].replace(old_text, new_text))
        Cli(store.url).run("db", "upgrade")

    return upgrade_store


def test_changed_materialized_view_keeps_grants_indexes_and_user_views(store, tmp_path, change_item_stats):
    store.load(write_events(tmp_path / "events.csv", EVENTS))
    store.refresh()
    store.fetch_rows(
        "CREATE VIEW public.user_view WITH (security_barrier) AS SELECT item, reach FROM tb.item_stats;"
        "CREATE INDEX by_reach ON tb.item_stats (reach); GRANT SELECT (item) ON tb.item_stats TO PUBLIC"
    )
    change_item_stats(
        store,
        "t.* FROM tb_private.item_totals AS t",
        "t.*, 7 AS added FROM tb_private.item_totals AS t WHERE recency = 1",
    )
    assert fetch_rows(store, "SELECT item, added FROM tb.item_stats") == [("tea", 7)]
    assert fetch_rows(store, "TABLE public.user_view") == [("tea", 1)]
    assert fetch_rows(store, RETIRED_VIEWS) == []
    assert fetch_rows(
        store,
        "SELECT reloptions, to_regclass('tb.by_reach') IS NOT NULL, "
        "has_column_privilege('public', 'tb.item_stats', 'item', 'SELECT') FROM pg_class WHERE relname = 'user_view'",
    ) == [(["security_barrier=true"], True, True)]
    assert store.refresh() == DAY


def test_comment_change_keeps_materialized_view(store, change_item_stats):
    query = "SELECT 'tb.item_stats'::regclass::oid, obj_description('tb.item_stats'::regclass)"
    [(old_oid, _)] = fetch_rows(store, query)
    change_item_stats(store, "The nine features of each pair", "Totals")
    [(new_oid, description)] = fetch_rows(store, query)
    assert (new_oid, description[:6]) == (old_oid, "Totals")


def test_view_of_other_role_stays_current_after_materialized_view_changes(spare_store, tmp_path, change_item_stats):
    store = spare_store
    role, analyst = create_role(store, "analyst")
    execute_as_superuser(store.url, f"GRANT CREATE ON SCHEMA public TO {role}")
    analyst.fetch_rows("CREATE MATERIALIZED VIEW public.copy AS SELECT item FROM tb.item_stats")
    execute_as_superuser(store.url, "CREATE VIEW public.user_view AS SELECT item FROM tb.item_stats")
    change_item_stats(store, "t.*", "t.*, 7 AS added")
    store.load(write_events(tmp_path / "events.csv", EVENTS))
    store.refresh()
    assert fetch_rows(analyst, "SELECT sum(added) FROM tb.item_stats") == [(14,)]
    assert execute_as_superuser(store.url, "TABLE public.user_view ORDER BY 1") == [("secret",), ("tea",)]
    store.erase("bob")
    analyst.fetch_rows("REFRESH MATERIALIZED VIEW public.copy")
    assert fetch_rows(analyst, "TABLE public.copy") == [("tea",)]
    assert find_tables_containing(store, "secret") == set()

    execute_as_superuser(store.url, "DROP VIEW public.user_view; DROP MATERIALIZED VIEW public.copy")
    assert fetch_rows(store, RETIRED_VIEWS) == [("tb.item_stats",)]
    Cli(store.url).run("db", "upgrade")
    assert fetch_rows(store, RETIRED_VIEWS) == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("tb.features_at", [f"'{DAY}'", "2", "least(7, 9)"]),
        ("tb.features_at", [f"'{DAY}'", "null", "null", "null", "'{{ as_of }} known_at'", "null", "'infinity'"]),
        ("tb_private.pack_users", [f"date '{DAY}'"]),
    ],
)
def test_inlined_function_equals_call(store, tmp_path, name, arguments):
    events = [*EVENTS, Event("{{ as_of }} known_at", "view", "tea", subtract_days(1))]
    store.load(write_events(tmp_path / "events.csv", events))
    call, subquery = (format_function_call(name, *arguments, is_distributed=flag) for flag in (False, True))
    assert f"{name}(" not in subquery
    assert "tb_private.read_" not in subquery
    expected = sorted(fetch_rows(store, f"SELECT * FROM {call} AS f"))
    assert sorted(fetch_rows(store, f"SELECT * FROM {subquery} AS f")) == expected != []
