"""The objects of schema tb."""

import pytest
import reference
from reference import Event
from support import DAY, assert_close, fetch_rows, fetch_sql_features, subtract_days, write_events

from tbstore.errors import QueryError


@pytest.fixture
def loaded_store(store, tmp_path):
    events = [Event("ann", "view", "a", subtract_days(age), 2.0) for age in (1, 1, 3, 30, 90)]
    events += [
        Event("bob", "view", "a", subtract_days(40)),
        Event("bob", "buy", "a", subtract_days(2), 9.5),
        Event("old", "view", "b", subtract_days(57)),
    ]
    store.load(write_events(tmp_path / "events.csv", events))
    store.refresh()
    return store


def test_features_match_worked_example(loaded_store):
    [actual] = fetch_sql_features(loaded_store, "tb.features WHERE user_id = 'ann'").values()
    assert list(actual.values()) == pytest.approx(
        [3, 1.717714, 1, -1, 1, 1.331126, 0.751244, 1.990099, 0.502488], abs=1e-6
    )


def test_counts_between_is_inclusive(loaded_store):
    rows = fetch_rows(
        loaded_store, "SELECT * FROM tb.counts_between(%s, %s) ORDER BY 1, 2", [subtract_days(30), subtract_days(2)]
    )
    assert rows == [("ann", "view", "a", 2, 4.0), ("bob", "buy", "a", 1, 9.5)]


def test_user_stats_include_lapsed_users(loaded_store):
    rows = fetch_rows(
        loaded_store, "SELECT user_id, days_since_last, active_days, events, value FROM tb.user_stats ORDER BY 1"
    )
    assert rows == [("ann", 1, 3, 4, 8.0), ("bob", 2, 2, 2, 9.5), ("old", 57, 0, 0, 0.0)]


def test_item_stats_aggregate_all_users(loaded_store):
    assert fetch_rows(loaded_store, "SELECT matviewname FROM pg_matviews WHERE matviewname = 'item_stats'")
    [(reach, *values)] = fetch_rows(
        loaded_store, f"SELECT reach, {', '.join(reference.NINE)} FROM tb.item_stats WHERE event_type = 'view'"
    )
    assert reach == 2
    assert values == pytest.approx(list(reference.compute_nine_features([1, 3, 30, 40], 90).values()))


def test_decay_does_not_underflow_on_long_history(store, tmp_path):
    events = [Event("ann", "view", item, subtract_days(age)) for item, age in [("a", 1), ("a", 7000), ("b", 7300)]]
    store.load(write_events(tmp_path / "events.csv", events))
    actual = fetch_sql_features(store, "tb.features_at(%s, decay => 2, history_days => 7300)", [DAY])
    assert_close(actual, reference.compute_features(events, DAY, decay=2.0, history=7300))
    assert actual["ann", "view", "b"]["intensity"] == 0


def test_features_at_accepts_lateral_parameters(loaded_store):
    query = """
        SELECT d, f.intensity FROM unnest('{1, 2}'::float8[]) AS d, tb.features_at(%s, decay => d) AS f
        WHERE f.user_id = 'ann' ORDER BY d
    """
    assert fetch_rows(loaded_store, query, [DAY]) == [(1, 3), (2, pytest.approx(0.625))]


@pytest.mark.parametrize(
    ("arguments", "error_message"),
    [
        ("decay => 0.9", "decay must be 1 or more"),
        ("decay => 0", "decay must be 1 or more"),
        ("decay => 'NaN'", "decay must be 1 or more"),
        ("period_days => 0", "period_days must be from 1 to 28"),
        ("history_days => 14", "period_days must be from 1 to 7"),
        ("history_days => -1", "history_days must be"),
    ],
)
def test_features_at_rejects_invalid_parameters(loaded_store, arguments, error_message):
    with pytest.raises(QueryError, match=error_message):
        loaded_store.fetch_rows(f"SELECT * FROM tb.features_at('{DAY}', {arguments})")


def test_public_objects_and_columns_have_comments(store):
    uncommented_query = """
        SELECT c.relname || coalesce('.' || a.attname, '')
        FROM pg_class AS c LEFT JOIN pg_attribute AS a ON a.attrelid = c.oid AND a.attnum > 0
        WHERE c.relnamespace = 'tb'::regnamespace AND c.relkind IN ('v', 'm')
            AND (obj_description(c.oid) IS NULL OR col_description(c.oid, a.attnum) IS NULL)
        UNION ALL
        SELECT proname FROM pg_proc WHERE pronamespace = 'tb'::regnamespace AND obj_description(oid) IS NULL
    """
    assert fetch_rows(store, uncommented_query) == []
