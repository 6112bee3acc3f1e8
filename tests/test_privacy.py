"""Erasure, export, retention and role privileges."""

import json
from datetime import date

import pandas as pd
import psycopg
import pytest
import reference
from hypothesis import given, settings
from keyword_support import KEY, list_cookie_keywords, record_searches
from programs import create_role
from reference import Event
from support import (
    DAY,
    Cli,
    assert_close,
    build_history_strategy,
    fetch_counts,
    fetch_rows,
    fetch_sql_features,
    find_tables_containing,
    subtract_days,
    write_events,
)

from tbstore.errors import QueryError, TbstoreError
from tbstore.keywords.service.server import ClientProvider
from tbstore.operations.privacy import parse_user_ids

USER_ID = "erika-4711"
OTHER_EVENTS = [
    Event(f"u{n}", "view", "a", subtract_days(age)) for n in range(300) for age in range(1 + n % 7, 90, 7 + n % 5)
]
OTHER_EVENTS += [Event(user, "buy", "a", day) for user, _, _, day, _ in OTHER_EVENTS if int(user[1:]) % 3 == 0]
USER_EVENTS = [Event(USER_ID, "view", "a", subtract_days(age), 2.0) for age in (1, 2, 40)] + [
    Event(USER_ID, "search", USER_ID, subtract_days(1))
]


def build_push(user, day):
    return [{"user_id": user, "event_type": "view", "item": "a", "event_timestamp": f"{day}T12:00Z"}]


@pytest.fixture
def populated_store(store, tmp_path):
    """A store with USER_ID in counts, features, scores, an audience and a pending push."""
    store.load(
        [
            write_events(tmp_path / "1.csv", OTHER_EVENTS + USER_EVENTS[:1]),
            write_events(tmp_path / "2.csv", USER_EVENTS),
        ]
    )
    store.refresh()
    store.add_campaign("buyers", event_type="buy")
    store.train(recipe="paper")
    store.audience("buyers")
    store.push(build_push(USER_ID, subtract_days(3)))
    return store


@pytest.mark.parametrize("command", ["erase", "opt-out"])
def test_erased_user_is_deleted_everywhere_and_not_reloaded(populated_store, cli, new_store, tmp_path, command):
    [(user_key,)] = fetch_rows(populated_store, "SELECT user_key FROM tb.users WHERE user_id = %s", [USER_ID])
    assert find_tables_containing(populated_store, USER_ID) >= {
        "users",
        "published_users",
        "pairs",
        "pushed_events",
        "tb.item_stats",
    }
    assert find_tables_containing(populated_store, user_key) >= {
        "activity",
        "counts_2024_02",
        "scores",
        "audience_members",
    }

    assert "Erased 1 user" in cli.run(command, f" {USER_ID} ").stdout
    assert find_tables_containing(populated_store, USER_ID) == set()
    assert find_tables_containing(populated_store, user_key) - {"pg_stats"} == {"erased_users"}
    with new_store() as reference_store:
        reference_store.load(write_events(tmp_path / "others.csv", OTHER_EVENTS))
        reference_store.refresh()
        for query in (
            "SELECT event_type, item, reach, frequency FROM tb.item_stats ORDER BY 1, 2",
            "SELECT day, event_type, events FROM tb.daily_volume WHERE events > 0 ORDER BY 1, 2",
        ):
            assert fetch_rows(populated_store, query) == fetch_rows(reference_store, query)

    assert populated_store.load(tmp_path / "2.csv", source="backup").skipped_rows == {
        "the user was erased or opted out": 4
    }
    populated_store.push(build_push(USER_ID, subtract_days(3)))
    populated_store.refresh()
    assert find_tables_containing(populated_store, USER_ID) == set()


def test_opt_out_before_first_event(cli, store, file):
    assert "no events for 2 ids" in cli.run("opt-out", "--file", file("17850.0\n\n", "ids.txt"), "-5").stderr
    store.load(file("user,day\n17850,2024-01-01\n-5,2024-01-01\n5,2024-01-01\n"))
    assert [row[0] for row in fetch_counts(store)] == ["5"]
    assert "not a valid user id" in cli.run_failing("erase", "5", "")


def test_erase_counts_equivalent_ids_once(cli, store, file):
    store.load(file("user,day\n17850,2024-01-01\n"))
    assert "no events" not in cli.run("erase", "17850", "17850.0").stderr


@pytest.mark.parametrize("users", [b"ann", pd.DataFrame({"user_id": ["ann"]})], ids=["bytes", "table"])
def test_erase_rejects_iterables_of_non_ids(users):
    with pytest.raises(TbstoreError, match="an iterable of ids"):
        parse_user_ids(users)


def test_export_contains_all_rows_of_one_user(populated_store, cli):
    export = json.loads(cli.run("export-user", USER_ID).stdout)
    assert sorted((row["day"], row["event_type"], row["item"], row["events"]) for row in export["counts"]) == sorted(
        (str(event.day), event.event_type, event.item, 1) for event in USER_EVENTS[:1] + USER_EVENTS
    )
    assert [score["campaign"] for score in export["scores"]] == ["buyers"]
    assert export.keys() >= {"users", "published_users", "audience_members", "pushed_events"}
    assert '"u1' not in json.dumps(export)
    assert populated_store.export_user("nobody") == {"user_id": "nobody"}


def fetch_partition_months(store):
    query = "SELECT right(inhrelid::regclass::text, 7) FROM pg_inherits WHERE inhparent = 'tb_private.counts'::regclass"
    return sorted(month for (month,) in fetch_rows(store, query))


def test_prune_drops_whole_months_and_rejects_queries_on_them(cli, store, tmp_path):
    path = write_events(tmp_path / "e.csv", [Event("ann", "view", "a", subtract_days(age)) for age in (200, 70, 58, 1)])
    store.load(path)
    store.refresh()
    assert "Retention is off" in cli.run("prune").stdout
    assert "must cover the 56 days" in cli.run_failing("init", "--keep-days", 30)
    store.init(keep_days=56)
    with psycopg.connect(store.url) as analyst:
        analyst.execute("SELECT count(*) FROM tb.daily_counts")
        assert store.prune() == date(2024, 1, 1)
        assert len(fetch_partition_months(store)) == 4  # The open transaction blocks DROP TABLE.
    assert store.prune() == date(2024, 1, 1)
    assert fetch_partition_months(store) == ["2024_01", "2024_02"]

    assert fetch_rows(store, "SELECT frequency FROM tb.features_at('2024-02-26')") == [(1,)]
    for query in (
        "SELECT * FROM tb.features_at('2024-02-25')",
        "SELECT * FROM tb.category_features_at('2024-02-25')",
        "SELECT * FROM tb.features_at('2023-06-01') WHERE user_id = 'ann'",
        "SELECT * FROM tb.features_at('2024-03-01', history_days => 90)",
        "SELECT f.* FROM (VALUES (date '2023-09-01'), ('2024-03-01')) AS d (day), tb.features_at(day) AS f",
        "SELECT * FROM tb.counts_between('2023-12-31', '2024-02-01')",
        "CALL tb.refresh('2024-02-01')",
    ):
        with pytest.raises(QueryError, match="before 2024-01-01 have been pruned"):
            store.fetch_rows(query)
    assert "pruned" in cli.run_failing("init", "--history-days", 90, "--keep-days", 90)
    assert store.load(path, source="again").events == 2


@settings(max_examples=5)
@given(build_history_strategy())
def test_prune_preserves_features_after_unload(new_store, tmp_path_factory, events):
    directory = tmp_path_factory.mktemp("pruned")
    with new_store() as store:
        store.init(keep_days=56)
        store.load(write_events(directory / "e.csv", events))
        store.refresh(DAY)
        expected_stats = sorted(fetch_rows(store, "SELECT * FROM tb.user_stats"))
        store.prune()
        extra_events = [event._replace(day=subtract_days(2)) for event in events]
        store.unload(store.load(write_events(directory / "extra.csv", extra_events), source="extra").load_id)
        store.refresh(DAY)
        assert_close(fetch_sql_features(store, "tb.features"), reference.compute_features(events, DAY))
        assert sorted(fetch_rows(store, "SELECT * FROM tb.user_stats")) == expected_stats
        assert store.verify().differences == []


def test_server_role_serves_keyword_cookies(spare_store, tmp_path):
    spare_store.load(
        write_events(tmp_path / "e.csv", [Event("ann", "search", "tea", subtract_days(age)) for age in (1, 2)])
    )
    spare_store.train_keywords("search", "search")
    _, server = create_role(spare_store, "server")
    client = ClientProvider(server.database, keys=KEY)()
    assert list_cookie_keywords(client, record_searches(client, "tea")) == ["tea"]


def test_role_privileges_match_kind(spare_store, tmp_path):
    loader_role, loader = create_role(spare_store, "loader")
    _, analyst = create_role(spare_store, "analyst")
    path = write_events(tmp_path / "e.csv", OTHER_EVENTS + USER_EVENTS)
    loader.load(path)
    loader.push(build_push("pushed", subtract_days(300)))
    loader.init(decay=1.2, keep_days=56)
    assert "Warning" not in Cli(loader.url).run("refresh").stderr
    assert loader.erase(USER_ID) == 1
    assert loader.prune() == date(2024, 1, 1)

    for (view,) in fetch_rows(
        analyst,
        "SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'tb'::regnamespace AND relkind IN ('v', 'm')",
    ):
        analyst.fetch_rows(f"SELECT * FROM {view} LIMIT 1")
    assert fetch_rows(analyst, "SELECT count(DISTINCT user_id) FROM tb.features_at('2024-03-01')") == [(300,)]
    assert analyst.check(99999).problems == []
    for command in (["refresh"], ["erase", "u1"], ["load", path], ["sql", "SELECT salt FROM tb_private.settings"]):
        assert "tbstore grant" in Cli(analyst.url).run_failing(*command)
    with pytest.raises(TbstoreError, match="Only the store's owner"):
        loader.grant("postgres", "loader")

    Cli(spare_store.url).run("grant", loader_role, "--as", "none")
    assert "permission denied" in Cli(loader.url).run_failing("sql", "SELECT * FROM tb.features")
    assert "CREATE ROLE" in Cli(spare_store.url).run_failing("grant", "absent", "--as", "analyst")
