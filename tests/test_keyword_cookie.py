"""`ProfileClient` and the cookie format, without a database."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keyword_support import KEY, NOW, OTHER_KEY, list_cookie_keywords, make_client, record_searches

from tbstore.errors import TbstoreError
from tbstore.keywords.client import Event
from tbstore.keywords.cookie.encryption import KeyRing
from tbstore.keywords.cookie.state import (
    MAX_COOKIE_KEYWORDS,
    MAX_COOKIE_LENGTH,
    MAX_REMOVED_KEYWORDS,
    CookieState,
    compute_capacity,
)
from tbstore.keywords.defaults import KEYS_VARIABLE
from tbstore.keywords.evaluation.replay import CookieReplay
from tbstore.keywords.models.inputs import INPUT_NAMES
from tbstore.keywords.settings import EventTypes
from tbstore.keywords.statistics.events import KeywordEvents
from tbstore.keywords.statistics.history import CLICK, KINDS, SEARCH
from tbstore.utils.days import to_day_number

LETTERS = list("abcdefgh")
LONG_KEYWORDS = [f"a rather long keyword, as people really type them, number {number}" for number in range(700)]


@pytest.fixture(scope="module")
def client():
    return make_client(LETTERS, size=2, cache_size=2)


def test_update_is_deterministic(client):
    cookie = record_searches(client, "a", "b")
    assert client.update(cookie, Event("click", "a"), NOW) == client.update(cookie, Event("click", "a"), NOW)


def test_released_cookie_decodes(client):
    released_cookie = (
        "2.xNa9turVXWEj-HTyr31FuFBAsNxGMlXKjrf4XPg5FNJdfcCkXB10s_ay7cl3a4M_zddhD48hkSWV-mHP5wG"
        "q3Ooq_71qpbhi_89bn7LgKh89G-xiI484AVz9mrS8Ul19COXexri2NPKKktghTBe-ceF63DSrGw"
    )
    contents = client.contents(released_cookie, NOW)
    rows = [(row.keyword, row.pinned, row.searches) for row in contents.keywords]
    assert (rows, contents.removed) == ([("d", True, 0), ("b", False, 1), ("a", False, 2)], ["c"])


def test_lru_eviction_retains_profile(client):
    cookie = record_searches(client, *"aaabbbcdec")
    update = client.update(cookie, Event("search", "f"), NOW)
    assert (sorted(update.profile), list_cookie_keywords(client, update.cookie)) == (["a", "b"], ["f", "c", "b", "a"])


def test_increments_use_profile_before_search():
    bids = [("bank", "loans", 0.5), ("bank", "mortgage", 0.25), ("thrifty", "loans", -0.125), ("shop", "fins", 1)]
    client = make_client(["mortgage", "loans", "fins"], [("mortgage", "loans")], bids)

    def get_increments(cookie, keyword, kind="search"):
        return client.update(cookie, Event(kind, keyword), NOW).increments

    assert get_increments(None, "loans") == {}
    assert get_increments(record_searches(client, "loans", "fins"), "mortgage") == {"bank": 0.5, "thrifty": -0.125}
    assert get_increments(record_searches(client, "mortgage"), "mortgage") == {"bank": 0.25}
    assert get_increments(record_searches(client, "mortgage"), "loans") == {}  # Edges are directed.
    assert get_increments(record_searches(client, "loans"), "loans", "click") == {}


def test_default_increment_without_ads(client):
    assert client.update(record_searches(client, "a"), Event("search", " a "), NOW).increments == {"a": 1.0}


def test_shared_event_type_counts_as_search_and_click():
    client = make_client(LETTERS, event_types=EventTypes("purchase", "purchase"))
    cookie = client.update(record_searches(client, "a"), Event("impression", "b"), NOW).cookie
    assert [(row.keyword, row.searches, row.clicks) for row in client.contents(cookie, NOW).keywords] == [("a", 1, 1)]


def test_cookie_fits_200_saturated_keywords():
    client = make_client(LONG_KEYWORDS, size=100)
    cookie = None
    for days in (500, 250, 120, 60, 30, 12, 6, 0):
        for kind in KINDS * 8:
            cookie = client.update(cookie, Event(kind, LONG_KEYWORDS[:205]), NOW - timedelta(days)).cookie
    rows = client.contents(cookie, NOW).keywords
    assert {row.keyword for row in rows} == set(LONG_KEYWORDS[:205])
    assert min(min(row.searches, row.impressions, row.clicks) for row in rows) >= 35

    cookie = record_searches(client, LONG_KEYWORDS[205:], cookie=cookie)
    assert len(list_cookie_keywords(client, cookie)) == MAX_COOKIE_KEYWORDS > 200
    assert len(f"__Host-tb_profile={cookie}; HttpOnly; Max-Age=31536000; Path=/; SameSite=lax; Secure") <= 4096


def test_removed_keywords_reduce_cache_capacity():
    client = make_client(LONG_KEYWORDS, size=100)
    cookie = record_searches(client, LONG_KEYWORDS[450:])
    for keyword in LONG_KEYWORDS[:MAX_REMOVED_KEYWORDS]:
        cookie = client.remove(cookie, keyword, NOW)
        assert len(cookie) <= MAX_COOKIE_LENGTH
    with pytest.raises(TbstoreError, match="opt out"):
        client.remove(cookie, LONG_KEYWORDS[-1], NOW)
    retained = list_cookie_keywords(client, record_searches(client, LONG_KEYWORDS, cookie=cookie))
    assert len(retained) == compute_capacity(MAX_REMOVED_KEYWORDS) > 50
    assert not set(retained) & set(LONG_KEYWORDS[:MAX_REMOVED_KEYWORDS])


def test_removed_keyword_is_ignored_until_allowed(client):
    cookie = client.remove(record_searches(client, "a", "b"), "a", NOW)
    assert list_cookie_keywords(client, record_searches(client, "a", "a", cookie=cookie)) == ["b"]
    cookie = client.purge(client.purge(client.purge(cookie, NOW), NOW, opt_out=True), NOW, opt_out=False)
    cookie = record_searches(make_client(["b"]), "b", cookie=cookie)  # This vocabulary lacks "a".
    assert list_cookie_keywords(client, record_searches(client, "a", cookie=cookie)) == ["b"]
    assert list_cookie_keywords(client, record_searches(client, "a", cookie=client.allow(cookie, "a", NOW))) == [
        "a",
        "b",
    ]


def test_pinned_keyword_stays_in_profile(client):
    cookie = record_searches(client, *"bbbcccdefg", cookie=client.add(None, "a", NOW))
    assert client.update(cookie, Event("search", "b"), NOW + timedelta(300)).profile == ["a", "b"]
    with pytest.raises(TbstoreError, match="holds 2 keywords"):
        client.add(client.add(cookie, "b", NOW), "c", NOW)
    with pytest.raises(TbstoreError, match="not a known keyword"):
        client.add(cookie, "z", NOW)


def test_opt_out_survives_key_change_and_expiry(client):
    cookie = client.purge(record_searches(client, "a"), NOW, opt_out=True)
    later = NOW + timedelta(999)
    other_key_client = make_client(LETTERS, keys=OTHER_KEY)
    update = other_key_client.update(cookie, Event("search", "a"), later)
    assert (update.profile, update.increments) == ([], {})
    assert other_key_client.contents(update.cookie, later)[:2] == (True, [])


def test_modified_cookie_gives_empty_profile(client):
    cookie = record_searches(client, "a", "b")
    assert list_cookie_keywords(client, cookie) == ["b", "a"]
    for index, character in enumerate(cookie):
        for damaged in (cookie[:index] + "AB"[character == "A"] + cookie[index + 1 :], cookie[:index]):
            assert list_cookie_keywords(client, damaged) == []
    for damaged in (cookie + "A", cookie + "=", cookie + "é", "1" + cookie[1:], cookie * 99, "2.", "2.\0", "\ud800"):
        assert client.update(damaged, Event("search", "c"), NOW).profile == ["c"]


def test_id_lookup_ignores_unaligned_bytes():
    state = CookieState(0)
    state.record_events([1 << 8], [SEARCH])  # The record's bytes from offset 1 equal the id 1.
    state.record_events([1], [SEARCH])
    state.record_events([1 << 8], [SEARCH])
    state.record_events([1], [CLICK])
    assert state.ids.tolist() == [1, 1 << 8]
    assert state.counts[:, :, 0].tolist() == [[1, 0, 1], [2, 0, 0]]


def test_cookie_expiry_and_clock_skew(client):
    cookie = record_searches(client, "a")
    assert (
        list_cookie_keywords(client, cookie, NOW + timedelta(200))
        == list_cookie_keywords(client, cookie, NOW - timedelta(9))
        == ["a"]
    )
    assert list_cookie_keywords(client, client.add(cookie, "a", NOW), NOW + timedelta(364)) == ["a"]
    assert list_cookie_keywords(client, client.add(cookie, "a", NOW), NOW + timedelta(366)) == []


def test_key_rotation(client):
    both_keys_client = make_client(LETTERS, keys=f"{OTHER_KEY}, {KEY}")
    new_key_client = make_client(LETTERS, keys=[OTHER_KEY])
    cookie = record_searches(client, "a")
    assert list_cookie_keywords(new_key_client, cookie) == []
    assert list_cookie_keywords(new_key_client, record_searches(both_keys_client, "b", cookie=cookie)) == ["b", "a"]


@pytest.mark.parametrize("keys", ["", " , ", "secret"])
def test_missing_or_short_key_is_rejected(monkeypatch, keys):
    monkeypatch.setenv(KEYS_VARIABLE, keys)
    with pytest.raises(TbstoreError, match="keywords new-key"):
        KeyRing()


def test_cookie_survives_model_and_vocabulary_change(client):
    cookie = record_searches(client, *"aaabbc")
    rarest_first = {"weights": [-1.0 * (name == "search_in_7") for name in INPUT_NAMES], "intercept": 0}
    new_client = make_client(["0", "1", "a", "c", "z"], fitted=rarest_first)
    update = new_client.update(cookie, Event("search", "unknown"), NOW)
    assert update.profile == ["c", "a"]
    assert [(row.keyword, row.searches) for row in new_client.contents(update.cookie, NOW).keywords] == [
        ("c", 1),
        ("a", 3),
    ]


event_logs = st.lists(
    st.tuples(
        st.sampled_from([1, 1, 1, 3600, 86_400, 5 * 86_400, 23 * 86_400]),
        st.sampled_from(KINDS),
        st.sets(st.sampled_from(LETTERS), min_size=1, max_size=3),
    ),
    min_size=10,
    max_size=60,
)


def apply_event_log(client, log):
    """Return the cookie's state on the day after `log`, and the same log as `KeywordEvents`."""
    cookie = None
    timestamp = int(NOW.timestamp())
    rows = []
    for delay_seconds, kind, keywords in log:
        timestamp += delay_seconds
        cookie = client.update(cookie, Event(kind, sorted(keywords)), datetime.fromtimestamp(timestamp, UTC)).cookie
        counts = [kind == other_kind for other_kind in KINDS]
        rows += [(0, LETTERS.index(keyword), timestamp // 86_400, timestamp, *counts) for keyword in keywords]
    table = np.array(rows)
    state, _ = client._decode_state(cookie, datetime.fromtimestamp(timestamp + 86_400, UTC))
    return state, KeywordEvents.from_unsorted(*table.T[:4], table[:, 4:])


def assert_state_equals_histories(client, state, histories):
    histories = histories.select_rows(np.flatnonzero(histories.counts.any(axis=(1, 2))))
    assert client.vocabulary.resolve_ids(state.ids).tolist() == histories.keyword.tolist()
    assert state.age.tolist() == histories.age.tolist()
    assert state.counts.tolist() == histories.counts.tolist()
    assert state.totals.tolist() == histories.totals[0].tolist()


@given(event_logs)
def test_cookie_equals_server_histories_without_eviction(log):
    client = make_client(LETTERS)
    state, events = apply_event_log(client, log)
    assert state.day > to_day_number(NOW.date())
    assert_state_equals_histories(client, state, events.build_histories(state.day))


@given(event_logs, st.integers(0, 3))
def test_replay_equals_client_updates(log, cache_size):
    client = make_client(LETTERS, [("a", "b"), ("c", "b"), ("c", "d")], size=2, cache_size=cache_size)
    state, events = apply_event_log(client, log)
    _, histories = CookieReplay(events, lambda day: client.profiler, 2, [5, cache_size]).replay_until(state.day)
    assert_state_equals_histories(client, state, histories)
