"""Watermarks, and the refreshes, labels and audiences that depend on them."""

from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from event_support import generate_events, write_event_log
from reference import Event
from support import DAY, fetch_rows, subtract_days, write_events

from tbstore.errors import RunError, TbstoreError

VIEWS = [Event(f"u{n}", "view", "a", subtract_days(age)) for n in range(300) for age in range(1 + n % 7, 90, 7 + n % 5)]
ORDERS = [event._replace(event_type="buy") for event in VIEWS if int(event.user[1:]) % 3 == 0]
TODAY = datetime.now(UTC).date()


@pytest.fixture
def load_log(store, tmp_path):
    return lambda name, events, **options: store.load(write_events(tmp_path / name, events), **options)


@pytest.fixture(scope="module")
def trained_store(new_store, tmp_path_factory):
    """Views are complete through DAY - 1, and orders, from a separate file, through DAY - 8."""
    directory = tmp_path_factory.mktemp("trained")
    with new_store() as store:
        store.load(write_events(directory / "web.csv", VIEWS))
        store.load(write_events(directory / "orders.csv", [event for event in ORDERS if event.day <= subtract_days(8)]))
        store.refresh()
        store.add_campaign("buyers", event_type="buy", window_days=7)
        store.train(recipe="paper")
        yield store


def test_labels_lift_and_exclusions_wait_for_event_type_watermark(trained_store, new_store, tmp_path):
    with new_store(trained_store) as store:
        assert fetch_rows(store, "SELECT event_type, complete_through FROM tb.watermarks ORDER BY 1") == [
            ("buy", subtract_days(8)),
            ("view", subtract_days(1)),
        ]
        assert fetch_rows(store, "SELECT (settings ->> 'trained_before')::date FROM tb.models") == [(subtract_days(7),)]
        with pytest.raises(TbstoreError, match="'buy' events are complete only through 2024-02-22"):
            store.audience("buyers", exclude_recent=3)
        store.refresh(subtract_days(7))
        audience = store.audience("buyers", holdout=0.5)
        with pytest.raises(TbstoreError, match="'buy' events through 2024-02-22"):
            store.lift(audience.audience_id)
        late_orders = [event for event in ORDERS if event.day > subtract_days(8)]
        store.load(write_events(tmp_path / "late.csv", late_orders))
        lift = store.lift(audience.audience_id)
        assert lift.converted + lift.holdout_converted == len({event.user for event in late_orders})


def test_exclusions_include_pending_pushes_and_reject_pruned_days(trained_store, new_store):
    with new_store(trained_store) as store:
        store.complete(subtract_days(1))
        store.push([{"user_id": "u1", "event_type": "buy", "event_timestamp": datetime.now(UTC)}])
        members = set(store.audience("buyers", exclude_recent=1).to_frame()["user_id"])
        assert "u1" not in members
        assert "u2" in members
        store.init(keep_days=56)
        store.prune()
        with pytest.raises(TbstoreError, match="before 2024-01-01 have been pruned"):
            store.audience("buyers", exclude_recent=80)


def test_scores_include_pushes_loaded_by_refresh(trained_store, new_store):
    with new_store(trained_store) as store:
        query = "SELECT user_id, score FROM tb.scores WHERE user_id IN ('u1', 'new') ORDER BY 1"
        initial_scores = fetch_rows(store, query)
        store.push(
            {"user_id": user, "event_type": "buy", "item": "a", "event_timestamp": subtract_days(age)}
            for user in ("u1", "new")
            for age in (1, 9, 17)
        )
        store.refresh()
        expected = store.predict("buyers")["buyers"][["new", "u1"]]
        assert fetch_rows(store, query) == list(expected.items())
        assert expected["u1"] > 2 * initial_scores[0][1]


def test_rare_event_type_shares_file_watermark(store, load_log):
    load_log("1.csv", [Event("ann", "view", "a", subtract_days(5)), Event("ann", "buy", "a", subtract_days(5))])
    load_log("2.csv", [Event("ann", "view", "a", subtract_days(4))])
    assert fetch_rows(store, "SELECT tb.watermark('{buy}')") == [(subtract_days(4),)]


@pytest.mark.parametrize(
    "outlier_days",
    [[TODAY - timedelta(days=1)], [subtract_days(-20)], [subtract_days(-3), subtract_days(-4), subtract_days(-200)]],
)
@pytest.mark.parametrize("input_kind", ["push", "file", "source"])
def test_outliers_do_not_advance_published_day_or_retention(store, load_log, input_kind, outlier_days):
    store.init(keep_days=90)
    load_log("web.csv", VIEWS)
    outliers = [Event("outlier", "view", "a", day) for day in outlier_days]
    if input_kind == "push":
        store.push(pd.DataFrame(outliers, columns=["user_id", "event_type", "item", "event_timestamp", "value"]))
    else:
        load_log("outlier.csv", outliers, source="other" if input_kind == "source" else "default")
    assert store.refresh() == DAY
    store.refresh(TODAY)
    store.prune()
    assert store.status()["events"] == len(VIEWS) + len(outliers)


def test_normal_day_after_gap_advances_published_day(store, load_log):
    load_log("web.csv", VIEWS)
    load_log("later.csv", [event._replace(day=subtract_days(-100)) for event in VIEWS if event.day == subtract_days(1)])
    assert store.refresh() == subtract_days(-101)


def test_idle_table_completes_days(store, file):
    store.fetch_rows("CREATE TABLE log AS SELECT 'ann' AS user_id, %s::date AS day", [TODAY - timedelta(days=5)])
    assert store.run(file('[sources.db]\ntable = "log"', "tbstore.toml"))["published_day"] == TODAY


def test_idle_table_with_old_log_follows_other_sources(store, file, tmp_path):
    store.fetch_rows("CREATE TABLE log AS SELECT 'ann' AS user_id, %s::date AS day", [subtract_days(5)])
    config = '[sources.db]\ntable = "log"\n'
    assert store.run(file(config, "tbstore.toml"))["published_day"] == subtract_days(4)
    write_event_log(tmp_path / "web.csv", generate_events(subtract_days(1), 5))
    assert store.run(file(config + '[sources.web]\nfiles = "web.csv"', "tbstore.toml"))["published_day"] == DAY


@pytest.mark.parametrize(
    ("runs", "published_day"),
    [
        ([["1.csv"], ["2.csv"], ["3.csv"]], DAY),
        ([["20240227.csv", "20240228.csv", "20240229.csv"]], DAY),
        ([["part-0.csv", "part-1.csv", "part-2.csv"]], subtract_days(2)),
        ([["1.csv"], ["2-part-0.csv", "2-part-1.csv"]], subtract_days(1)),
        ([["1.csv"], [f"{TODAY - timedelta(days=1)}.csv"]], subtract_days(2)),
    ],
)
def test_header_only_file_completes_one_day(store, file, tmp_path, runs, published_day):
    config = file('[sources.web]\nfiles = "web"', "tbstore.toml")
    for names in runs:
        for name in names:
            write_event_log(tmp_path / "web" / name, generate_events(subtract_days(3), 5) if name == runs[0][0] else [])
        assert store.run(config)["errors"] == []
    store.load(tmp_path / "web" / runs[-1][-1], source="web")
    assert store.refresh() == published_day


@pytest.mark.parametrize(("day_count", "daily_count", "pushed_count"), [(90, 40, 25), (60, 5, 7), (5, 8, 1), (9, 8, 8)])
def test_late_event_does_not_prune_small_log(store, tmp_path, day_count, daily_count, pushed_count):
    store.init(keep_days=400)
    store.load(
        write_event_log(tmp_path / "1.csv", generate_events(subtract_days(day_count), daily_count, day_count=day_count))
    )
    store.push(pd.DataFrame(generate_events(TODAY - timedelta(days=1), pushed_count)))
    if pushed_count == 8:  # Even if that day is declared complete, the log is not pruned.
        store.complete(TODAY - timedelta(days=1))
    assert store.refresh() == (TODAY if pushed_count == 8 else DAY)
    store.prune()
    assert store.status()["events"] == day_count * daily_count + pushed_count


def test_single_push_does_not_advance_lagging_watermark(trained_store, new_store):
    with new_store(trained_store) as store:
        store.push([{"user_id": "u1", "event_type": "buy", "event_timestamp": subtract_days(1)}])
        store.refresh()
        assert fetch_rows(store, "SELECT tb.watermark('{buy}')") == [(subtract_days(8),)]


def test_bad_file_in_new_source_blocks_publication_only(store, file, tmp_path):
    web = '[sources.web]\nfiles = "web"\n'
    write_event_log(tmp_path / "web/1.csv", generate_events(subtract_days(2), 5))
    store.run(file(web, "tbstore.toml"))
    write_event_log(tmp_path / "web/2.csv", generate_events(subtract_days(1), 5))
    orders = generate_events(subtract_days(1), 5)
    write_event_log(tmp_path / "orders.csv", [orders[0]._replace(event_timestamp="never")])
    config = file('[sources.orders]\nfiles = "orders.csv"\n' + web, "tbstore.toml")
    with pytest.raises(RunError, match="'never' is not a time") as failure:
        store.run(config)
    assert (failure.value.record["events"], failure.value.record["published_day"]) == (5, subtract_days(1))
    assert store.status()["lagging_source"] == "orders"
    write_event_log(tmp_path / "orders.csv", orders)
    assert store.run(config)["published_day"] == DAY


def test_open_day_of_unscheduled_source_expires_after_week(store, load_log):
    load_log("import.csv", [Event("ann", "view", "a", subtract_days(10))], source="import")
    store.fetch_rows("UPDATE tb_private.loads SET loaded_on = %s", [subtract_days(10)])
    load_log("1.csv", [Event("ann", "view", "a", subtract_days(8))])
    assert store.refresh() == subtract_days(10)
    load_log("2.csv", [Event("ann", "view", "a", subtract_days(1))])
    assert store.refresh() == DAY


def test_table_filled_late_loses_no_rows(store, file):
    store.fetch_rows("CREATE TABLE log AS SELECT 'ann' AS user_id, %s::date AS day", [TODAY - timedelta(days=9)])
    config = file('[sources.db]\nquery = "select * from log where day >= {since}"', "tbstore.toml")
    store.run(config)
    store.fetch_rows("INSERT INTO log VALUES ('ann', %s)", [TODAY - timedelta(days=8)])
    assert store.run(config)["events"] == 1
