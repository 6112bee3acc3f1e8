"""Inputs that commonly cause silently wrong features."""

from datetime import UTC, date, datetime, timedelta

import pytest
from reference import Event
from support import DAY, fetch_counts, fetch_rows, subtract_days, write_events

from tbstore.errors import LoadError


@pytest.mark.parametrize("time_format", ["%Y-%m-%dT%H:%M:%SZ", "epoch"])
def test_dst_days_are_independent_of_session_time_zone(store, file, monkeypatch, time_format):
    store.init(timezone="America/New_York")
    monkeypatch.setenv("PGTZ", "Pacific/Kiritimati")
    hour_counts_by_start = {datetime(2024, 3, 9, 5, tzinfo=UTC): 71, datetime(2024, 11, 2, 4, tzinfo=UTC): 73}
    times = [start + timedelta(hours=hour) for start, hours in hour_counts_by_start.items() for hour in range(hours)]
    rows = (int(time.timestamp()) if time_format == "epoch" else time.strftime(time_format) for time in times)
    store.load(file("user,time\n" + "".join(f"ann,{row}\n" for row in rows)))
    assert [row[4] for row in fetch_counts(store)] == [24, 23, 24, 24, 25, 24]
    assert store.refresh() == date(2024, 11, 5)
    assert fetch_rows(store, "SELECT frequency, recency FROM tb.features") == [(3, 1)]


def test_missing_id_placeholders_are_skipped(store, file):
    missing = ["None", "null", "NULL", "NaN", "undefined", " ", "(not set)", "00000000-0000-0000-0000-000000000000"]
    summary = store.load(file("user,day\n" + "".join(f"{user},2024-01-01\n" for user in [*missing, "Nancy"])))
    assert (summary.skipped_rows, [row[0] for row in fetch_counts(store)]) == ({"no user": 8}, ["Nancy"])


def test_long_and_zero_padded_ids_are_preserved(store, file):
    ids = ["0", "007", "07", "123456789012345678901234567890", "9007199254740992", "9007199254740993"]
    json_ids = (f'"{user}"' if user.startswith("0") else user for user in ids)
    store.load(file("".join(f'{{"user": {user}, "day": "2024-01-01"}}\n' for user in json_ids), "events.jsonl"))
    store.refresh()
    assert sorted(user for (user,) in fetch_rows(store, "SELECT user_id FROM tb.user_stats")) == ids


@pytest.mark.parametrize(
    ("outlier_day", "reason"), [("2999-01-01", "in the future"), ("2025-02-20", "long after nearly all")]
)
def test_outlier_date_does_not_move_published_day(store, tmp_path, outlier_day, reason):
    events = [Event(f"u{n}", "view", "a", subtract_days(1 + n % 9)) for n in range(200)]
    path = write_events(tmp_path / "events.csv", [*events, Event("u1", "view", "a", outlier_day)])
    with pytest.raises(LoadError, match=f"line 202, column day: '{outlier_day}' is {reason}"):
        store.load(path)
    assert store.load(path, bad_rows=tmp_path / "bad.csv").events == 200
    assert store.refresh() == DAY


def test_late_event_counts_on_event_day(store, file):
    store.load(file(f"user,day\nann,{subtract_days(1)}\n"))
    store.refresh()
    store.load(file(f"user,day\nann,{subtract_days(40)}\nbob,{subtract_days(1)}\n"), add=True)
    assert store.refresh() == DAY
    assert sorted(fetch_rows(store, "SELECT user_id, active_days, first_day FROM tb.user_stats")) == [
        ("ann", 2, subtract_days(40)),
        ("bob", 1, subtract_days(1)),
    ]


def test_partial_day_is_not_published(store, file):
    now = datetime.now(UTC)
    store.load(file(f"user,time\nann,{now - timedelta(days=1)}\nann,{now}\nbob,{now}\n"))
    assert store.refresh() == now.date()
    assert fetch_rows(store, "SELECT user_id, events FROM tb.user_stats") == [("ann", 1)]


def test_reexport_is_not_double_counted(store, file):
    header = "user,day\n"
    rows = ["ann,2024-01-01\n", "bob,2024-01-01\n"]
    store.load(file(header + "".join(rows)))
    before = fetch_counts(store)
    assert store.load(file(header + "".join(rows), "copy.csv"), add=True).events == 0
    with pytest.raises(LoadError, match="already holds"):
        store.load(file(header + "".join(rows[::-1]), "sorted.csv"))
    appended_file = file(header + "".join(rows) + "ann,2024-01-02\n")
    assert store.load(appended_file, add=True).events == 1
    assert [row for row in fetch_counts(store) if row[3].day == 1] == before


def test_decay_over_twenty_years_does_not_underflow(store, tmp_path):
    store.init(decay=2, history_days=7400)
    store.load(
        write_events(tmp_path / "e.csv", [Event("ann", "view", "a", subtract_days(age)) for age in (1, 1074, 7305)])
    )
    store.refresh()
    query = "SELECT f.frequency, f.intensity, i.intensity FROM tb.features AS f, tb.item_stats AS i"
    assert fetch_rows(store, query) == [(3, 0.5, 0.5)]
