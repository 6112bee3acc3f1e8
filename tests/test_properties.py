"""SQL and Feast against the independent implementation in reference.py, on seeded random histories."""

import pytest
import reference
from feast_support import apply_repo, assert_views_match, make_offline_reader, make_online_reader
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DAY,
    assert_close,
    build_history_strategy,
    draw_parameters,
    fetch_rows,
    fetch_sql_features,
    subtract_days,
    write_events,
)


@pytest.fixture(scope="module")
def shared_store(new_store):
    """One store for all examples, emptied by unloading."""
    with new_store() as store:
        yield store


@pytest.fixture(scope="module")
def feast(shared_store):
    return apply_repo(shared_store)


def replace_events(store, directory, events):
    for (load_id,) in fetch_rows(store, "SELECT load_id FROM tb.loads"):
        store.unload(load_id)
    assert fetch_rows(store, "SELECT (SELECT count(*) FROM tb.activity), (SELECT count(*) FROM tb.users)") == [(0, 0)]
    if events:
        store.load(write_events(directory / "start.csv", events))


def fetch_features_at(store, day, decay=1.1, period=28, history=56):
    call = "tb.features_at(%s, decay => %s, period_days => %s, history_days => %s)"
    return fetch_sql_features(store, call, [day, decay, period, history])


@given(st.data())
def test_sql_and_feast_match_reference(shared_store, feast, tmp_path, data):
    parameters = data.draw(draw_parameters())
    events = data.draw(build_history_strategy(parameters["period"], parameters["history"]))
    replace_events(shared_store, tmp_path, events)
    shared_store.init(decay=parameters["decay"], period_days=parameters["period"], history_days=parameters["history"])
    shared_store.refresh(DAY)

    assert_close(fetch_sql_features(shared_store, "tb.features"), reference.compute_features(events, DAY, **parameters))
    assert_views_match(make_online_reader(feast), events, DAY, **parameters)
    assert_views_match(make_offline_reader(feast, DAY), events, DAY, **parameters)
    past_day = subtract_days(data.draw(st.integers(1, 70)))
    assert_views_match(make_offline_reader(feast, past_day), events, past_day, **parameters)

    other_parameters = data.draw(draw_parameters())
    for day in (subtract_days(1), DAY, subtract_days(-1), past_day, subtract_days(-100)):
        expected = reference.compute_features(events, day, **other_parameters)
        assert_close(fetch_features_at(shared_store, day, **other_parameters), expected)


@settings(max_examples=10)
@given(build_history_strategy(), build_history_strategy())
def test_future_events_do_not_leak_into_features(shared_store, tmp_path, earlier_events, shifted_events):
    def refresh_and_read():
        shared_store.refresh(DAY)
        views = ["tb.features", "tb.user_stats", "tb.user_interests", "tb.item_stats"]
        *user_rows, item_rows = (fetch_rows(shared_store, f"SELECT * FROM {view} ORDER BY 1, 2, 3") for view in views)
        return user_rows, item_rows

    replace_events(shared_store, tmp_path, [event for event in earlier_events if event.day < DAY])
    user_rows, item_rows = refresh_and_read()
    later_events = [event._replace(day=DAY + abs(DAY - event.day)) for event in shifted_events]
    shared_store.load(
        write_events(tmp_path / "later.csv", [*later_events, later_events[0]._replace(day=DAY, user="newcomer")])
    )
    # An item's intensity is a floating-point sum over its users in unspecified order, so its last bit can differ.
    approximate_item_rows = [
        tuple(pytest.approx(v, rel=1e-14, abs=0) if isinstance(v, float) else v for v in row) for row in item_rows
    ]
    assert refresh_and_read() == (user_rows, approximate_item_rows)
