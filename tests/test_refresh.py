"""The choice of the published day, and the isolation of readers from a refresh."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from reference import Event
from support import DAY, fetch_rows, subtract_days, write_events

from tbstore.errors import TbstoreError

PUBLISHED_STATE_QUERY = """
    SELECT (SELECT max(as_of) FROM tb.user_stats), (SELECT max(as_of) FROM tb.user_interests),
        (SELECT max(as_of) FROM tb.item_stats), (SELECT min(recency) FROM tb.features)
"""


@pytest.fixture
def load_days(store, tmp_path):
    def load_views(*days, user="ann", **options):
        return store.load(write_events(tmp_path / "e.csv", [Event(user, "view", "a", day) for day in days]), **options)

    return load_views


@pytest.fixture
def today():
    return datetime.now(UTC).date()


def test_refresh_publishes_day_after_last_event(store, load_days):
    load_days(subtract_days(9), subtract_days(1))
    assert store.status()["loads_waiting"] == [1]
    assert store.refresh() == DAY
    status = store.status()
    assert (status["loads_waiting"], status["refresh_due"], status["age_days"] > 300) == ([], False, True)


def test_user_stats_change_only_on_refresh(store, load_days):
    def fetch_user_stats(refresh_as_of=None):
        if refresh_as_of:
            store.refresh(refresh_as_of)
        return fetch_rows(
            store, "SELECT user_id, days_since_first, days_since_last, active_days FROM tb.user_stats ORDER BY 1"
        )

    load_days(subtract_days(70), subtract_days(57), subtract_days(0))
    assert fetch_user_stats(subtract_days(1)) == [("ann", 69, 56, 1)]
    assert fetch_user_stats(DAY) == [("ann", 70, 57, 0)]
    late_load_ids = [
        load_days(subtract_days(80), source="app").load_id,
        load_days(subtract_days(90), user="bob").load_id,
    ]
    assert fetch_user_stats() == [("ann", 70, 57, 0)]
    assert fetch_user_stats(DAY) == [("ann", 80, 57, 0), ("bob", 90, 90, 0)]
    store.unload(late_load_ids[1])
    assert fetch_user_stats(subtract_days(-1)) == [("ann", 81, 1, 1)]


def test_refresh_of_empty_store_suggests_load(cli):
    assert "tbstore load" in cli.run_failing("refresh")


def test_open_day_is_not_published_or_completable(store, load_days, today):
    assert load_days(today - timedelta(days=1), today).open_day == today
    assert store.refresh() == today
    with pytest.raises(TbstoreError, match="has not ended"):
        store.complete(today)
    assert store.refresh() == today
    with pytest.raises(TbstoreError, match="has not begun"):
        store.complete(today + timedelta(days=2))


@pytest.mark.parametrize(
    ("later_days", "options", "expected_day"),
    [
        ([2], {"replace": True}, subtract_days(1)),
        ([1], {"add": True}, DAY),
        ([1], {}, subtract_days(2)),
        ([2], {"source": "app"}, subtract_days(2)),
    ],
)
def test_open_day_closes_only_on_covering_load(store, load_days, later_days, options, expected_day):
    load_days(subtract_days(3), subtract_days(2))
    store.fetch_rows("UPDATE tb_private.loads SET loaded_on = %s", [subtract_days(2)])
    assert store.refresh() == subtract_days(2)
    load_days(*map(subtract_days, later_days), user="bob", **options)
    assert store.refresh() == expected_day


def test_slowest_scheduled_source_limits_published_day(store, load_days):
    load_days(subtract_days(1), source="web")
    load_days(subtract_days(4), source="app")
    assert store.refresh() == DAY
    store.set_scheduled("app")
    assert store.refresh() == subtract_days(3)
    assert store.status()["lagging_source"] == "app"


def test_late_events_reach_published_views_on_refresh(store, load_days):
    load_days(subtract_days(1))
    store.refresh()
    load_days(subtract_days(5))
    query = (
        "SELECT (SELECT frequency FROM tb.features), (SELECT frequency FROM tb.item_stats), "
        "(SELECT events FROM tb.user_stats)"
    )
    assert fetch_rows(store, query) == [(2, 1, 1)]
    store.refresh()
    assert fetch_rows(store, query) == [(2, 2, 2)]


def test_readers_see_previous_day_until_commit(store, load_days):
    load_days(subtract_days(9))
    with psycopg.connect(store.url) as writer, psycopg.connect(store.url, autocommit=True) as reader:
        reader.execute("SET lock_timeout = '2s'")
        store.refresh(subtract_days(8))
        for age in (7, 6, 5):
            writer.execute("CALL tb.refresh(%s)", [subtract_days(age)])
            assert reader.execute(PUBLISHED_STATE_QUERY).fetchone() == (*[subtract_days(age + 1)] * 3, 8 - age)
            writer.commit()
            assert reader.execute(PUBLISHED_STATE_QUERY).fetchone() == (*[subtract_days(age)] * 3, 9 - age)


def test_long_read_does_not_block_load_or_refresh(store, load_days):
    load_days(subtract_days(40))
    store.refresh()
    with psycopg.connect(store.url) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        before = reader.execute(PUBLISHED_STATE_QUERY + " FROM tb.daily_counts").fetchall()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PGOPTIONS", "-c lock_timeout=2s")
            load_days(subtract_days(1))
            assert store.refresh() == DAY
        assert reader.execute(PUBLISHED_STATE_QUERY + " FROM tb.daily_counts").fetchall() == before


def test_new_settings_reach_prepared_query_on_refresh(store, load_days):
    load_days(subtract_days(1))
    store.refresh()
    with psycopg.connect(store.url, autocommit=True, prepare_threshold=0) as reader:
        assert store.init(decay=2).decay == 1.1
        assert reader.execute("SELECT intensity FROM tb.features").fetchone() == (pytest.approx(1 / 1.1),)
        store.refresh()
        assert reader.execute("SELECT intensity FROM tb.features").fetchone() == (0.5,)


def test_init_rejects_invalid_settings(cli, load_days):
    assert "period_days must be" in cli.run_failing("init", "--period-days", 40)
    assert "got keep_days=10" in cli.run_failing("init", "--keep-days", 10)
    assert "not a time zone" in cli.run_failing("init", "--timezone", "Mars/Olympus")
    load_days(subtract_days(1))
    assert "time zone is fixed" in cli.run_failing("init", "--timezone", "Asia/Tokyo")


def test_unloading_all_loads_empties_published_views(store, load_days):
    summary = load_days(subtract_days(1))
    store.refresh()
    store.unload(summary.load_id)
    assert store.refresh() is None
    assert fetch_rows(store, PUBLISHED_STATE_QUERY) == [(None, None, None, None)]


def test_parallel_refresh_matches_serial(store, load_days):
    for user in range(6):
        load_days(*(subtract_days(age) for age in range(1, 70, user + 2)), user=f"u{user}", add=True)
    store.refresh()
    query = "SELECT * FROM tb.user_interests JOIN tb.user_stats USING (user_id) ORDER BY 1"
    serial_rows = fetch_rows(store, query)
    with store.open_connection() as connection:
        connection.execute("SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0; CALL tb.refresh()")
    assert len(serial_rows) == 6 and fetch_rows(store, query) == serial_rows
