"""The keyword statistics in SQL and Feast, compared with reference implementations in Python."""

import random
from collections import defaultdict
from datetime import datetime, time, timedelta

import numpy as np
import pandas as pd
import pytest
from feast_support import apply_repo
from keyword_support import load_rows
from support import DAY, assert_close, fetch_rows, subtract_days

from tbstore.db.compiler import builtin_features
from tbstore.db.compiler.definitions import FeatureDefinition
from tbstore.db.connection import fetch_records
from tbstore.db.schema import upgrade_schema
from tbstore.errors import QueryError
from tbstore.keywords.statistics.history import MAX_KEYWORD_EVENTS, compute_bin_starts
from tbstore.keywords.statistics.source import open_keyword_source
from tbstore.utils.days import to_day_number

pytestmark = pytest.mark.xdist_group("keyword_sql")
COLUMNS_BY_KIND = {"search": "searches", "impression": "impressions", "click": "clicks"}
KEYWORDS = ["lamp", "007", 'it\'s "50%", {a}\\b', "null", "<b>é</b>", "rare"]
WINDOWS = (1, 2, 4, 8, 16, 32, 64)


@pytest.fixture(scope="module")
def event_log():
    rng = random.Random(0)
    ages = [1, 1, 2, 3, 7, 8, 55, 56, 57, 64, 65, *range(1, 300, 9)]
    return [
        (
            f"u{rng.randrange(12)}",
            rng.choice([*COLUMNS_BY_KIND, "search", "view"]),
            rng.choice(KEYWORDS[:5]),
            subtract_days(rng.choice(ages)),
        )
        for _ in range(900)
    ] + [("u0", "click", "rare", subtract_days(20)), ("viewer", "view", "lamp", subtract_days(1))]


@pytest.fixture(scope="module")
def loaded_store(new_store, event_log, tmp_path_factory):
    with new_store() as store:
        load_rows(store, tmp_path_factory.mktemp("web"), event_log[::2], source="web")
        load_rows(store, tmp_path_factory.mktemp("app"), event_log[1::2], source="app")
        store.train_keywords("search", "click", "impression", cutoffs=2)
        store.build_keyword_profiles(5)
        yield store


def group_events(event_log, day, days, key):
    """Return the (user, kind, age) events of the `days` days before `day`, grouped by `key(user, keyword)`."""
    groups = defaultdict(list)
    for user, kind, keyword, event_day in event_log:
        age = (day - event_day).days
        if kind in COLUMNS_BY_KIND and 1 <= age <= days:
            groups[key(user, keyword)].append((user, kind, age))
    return groups


def count_by_kind(events, days=999):
    kinds = [kind for _, kind, age in events if age <= days]
    return {column: kinds.count(kind) for kind, column in COLUMNS_BY_KIND.items()}


def compute_keyword_stats(event_log, day):
    [totals] = map(count_by_kind, group_events(event_log, day, 56, lambda *_: 0).values())
    overall_click_rate = (totals["clicks"] + 0.5) / (max(totals["searches"], totals["clicks"]) + 1)
    expected = {}
    for key, events in group_events(event_log, day, 56, lambda _, keyword: (keyword,)).items():
        counts = count_by_kind(events)
        ages_by_user = defaultdict(set)
        for user, _, age in events:
            ages_by_user[user].add(age)
        ages = list(ages_by_user.values())
        expected[key] = counts | {
            "users": len(ages),
            "search_chance": (counts["searches"] + 0.5) / (totals["searches"] + 1),
            "click_chance": (counts["clicks"] + 10 * overall_click_rate)
            / (max(counts["searches"], counts["clicks"]) + 10),
            "repeat_chance": (sum(len(days) > 1 for days in ages) + 1) / (len(ages) + 10),
            "trend": (sum(min(days) <= 7 for days in ages) + 1) / (len(ages) + 4),
        }
    return expected


def compute_keyword_user_stats(event_log, day):
    expected = {}
    for key, events in group_events(event_log, day, 56, lambda user, _: (user,)).items():
        counts = count_by_kind(events)
        expected[key] = counts | {"click_rate": min(1.0, counts["clicks"] / (counts["searches"] or 1))}
    return expected


def compute_user_keywords(event_log, day):
    return {
        key: {"recency": min(age for *_, age in events)}
        | {name: [count_by_kind(events, days)[name] for days in WINDOWS] for name in COLUMNS_BY_KIND.values()}
        for key, events in group_events(event_log, day, 64, lambda *pair: pair).items()
    }


KEYS_BY_VIEW = {
    "keyword_stats": ["keyword"],
    "keyword_user_stats": ["user_id"],
    "user_keywords": ["user_id", "keyword"],
}
REFERENCE_BY_VIEW = {
    "keyword_stats": compute_keyword_stats,
    "keyword_user_stats": compute_keyword_user_stats,
    "user_keywords": compute_user_keywords,
}


def index_by_key(rows, keys):
    ignored = {*keys, "as_of", "user_key", "event_timestamp"}
    return {
        tuple(row[key] for key in keys): {column: value for column, value in row.items() if column not in ignored}
        for row in rows
    }


def assert_views_match_reference(store, event_log, day):
    with store.open_connection() as connection:
        for view, keys in KEYS_BY_VIEW.items():
            rows = fetch_records(connection, f"SELECT * FROM tb.{view}")
            assert_close(index_by_key(rows, keys), REFERENCE_BY_VIEW[view](event_log, day))


@pytest.mark.parametrize("view", KEYS_BY_VIEW)
def test_view_matches_reference(loaded_store, event_log, view):
    with loaded_store.open_connection() as connection:
        for relation, day in ((view, DAY), (f"{view}_at('{subtract_days(7)}')", subtract_days(7))):
            rows = fetch_records(connection, f"SELECT * FROM tb.{relation}")
            assert_close(index_by_key(rows, KEYS_BY_VIEW[view]), REFERENCE_BY_VIEW[view](event_log, day))


@pytest.fixture
def store_copy(new_store, loaded_store):
    with new_store(loaded_store) as store:
        yield store


def test_feast_serves_views_online_and_offline(store_copy, loaded_store, event_log):
    feast = apply_repo(store_copy)

    def read_features(name, fields, entities, day):
        refs = [f"{name}:{field}" for field in [*fields, "as_of"]]
        if day is None:
            columns = feast.get_online_features(refs, entities).to_dict()
        else:
            frame = pd.DataFrame(entities).assign(event_timestamp=datetime.combine(day, time(9)))
            columns = feast.get_historical_features(frame, refs).to_arrow().to_pydict()
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        assert {row["as_of"] for row in rows} <= {None, (day or DAY).isoformat()}
        return [row for row in rows if row["as_of"]]

    for view, keys in KEYS_BY_VIEW.items():
        for day in (None, DAY, subtract_days(30)):
            expected = REFERENCE_BY_VIEW[view](event_log, day or DAY)
            unknown_key = ("no",) * len(keys)
            entity_keys = {*REFERENCE_BY_VIEW[view](event_log, DAY), *expected, unknown_key}
            entities = [dict(zip(keys, key, strict=True)) for key in entity_keys]
            fields = next(iter(expected.values()))
            assert_close(index_by_key(read_features(view, fields, entities, day), keys), expected)

    profile = fetch_rows(
        loaded_store, "SELECT keyword, gain FROM tb.keyword_profiles WHERE user_id = 'u3' ORDER BY rank"
    )
    assert {keyword for keyword, _ in profile} == set(KEYWORDS[:5])
    users = [{"user_id": "u3"}, {"user_id": "viewer"}]
    for day in (None, DAY):
        [row] = read_features("keyword_profiles", ["keyword", "gain"], users, day)
        assert list(zip(row["keyword"], row["gain"], strict=True)) == profile
    assert read_features("keyword_profiles", ["keyword"], users, subtract_days(1)) == []


def test_history_bins_match_sql_windows(loaded_store):
    day = to_day_number(subtract_days(3))
    with open_keyword_source(loaded_store.database) as source:
        events = source.sample_events(source.first_day, source.end_day)
        histories = events.build_histories(day)
        names = source.vocabulary.names
    actual = {
        (events.user_keys[user], names[keyword]): bins.tolist()
        for user, keyword, bins in zip(histories.user, histories.keyword, histories.counts, strict=True)
    }
    query = "SELECT user_key, keyword, searches, impressions, clicks FROM tb.user_keywords_at(%s, %s::integer[])"
    windows = (day - compute_bin_starts(day)).tolist()
    assert actual == {
        (user, keyword): np.diff(cumulative_counts, prepend=0).clip(max=MAX_KEYWORD_EVENTS).tolist()
        for user, keyword, *cumulative_counts in fetch_rows(loaded_store, query, [subtract_days(3), windows])
    }


def test_refresh_republishes_views_and_keeps_profiles(store_copy, event_log):
    store_copy.refresh(subtract_days(10))
    assert_views_match_reference(store_copy, event_log, subtract_days(10))
    assert fetch_rows(store_copy, "SELECT DISTINCT as_of FROM tb.keyword_profiles") == [(DAY,)]


def test_conversion_lift_and_min_lift(store, cli, tmp_path):
    noon = datetime.combine(subtract_days(2), time(12))
    rows = []
    for number in range(20):
        # Both groups click on the lamp. Only the group that searched the day before orders within 24 hours.
        for user, search_age in ((f"recent{number}", timedelta(hours=30)), (f"lapsed{number}", timedelta(days=20))):
            rows += [(user, "search", "lamp", noon - search_age), (user, "click", "lamp", noon)]
        rows += [(f"recent{number}", "order", "sku-1", noon + timedelta(hours=13))]
        rows += [(f"lapsed{number}", "order", "sku-1", noon + timedelta(hours=25))]
    rows += [("new", "click", "rug", noon), ("new", "search", "mat", noon - timedelta(days=20))]
    rows += [("new", "search", "fan", noon + timedelta(days=1))]
    load_rows(store, tmp_path, rows)
    store.train_keywords("search", "click")
    assert "--conversion-event" in cli.run_failing("keywords", "build", "--min-lift", 0)

    cli.run("keywords", "events", "--conversion-event", "order")
    assert fetch_rows(
        store, "SELECT from_hours, clicks, conversions, expected, lift FROM tb.keyword_lift ORDER BY 1"
    ) == [
        (24, 20, 20, 10, pytest.approx(25 / 15 - 1)),
        (384, 20, 0, 10, pytest.approx(5 / 15 - 1)),
        (None, 1, 0, 0, 0),
    ]
    profile_query = "SELECT keyword FROM tb.keyword_profiles WHERE user_id = 'new' ORDER BY 1"
    cli.run("keywords", "build")
    assert fetch_rows(store, profile_query) == [("fan",), ("mat",), ("rug",)]
    cli.run("keywords", "build", "--min-lift", 0)
    assert fetch_rows(store, profile_query) == [("fan",), ("rug",)]


def test_erasure_updates_keyword_views(store_copy, event_log):
    assert fetch_rows(store_copy, "SELECT count(*) > 0 FROM tb.keyword_profiles WHERE user_id = 'u0'") == [(True,)]
    store_copy.fetch_rows("CALL tb.erase('{u0}')")
    remaining_log = [event for event in event_log if event[0] != "u0"]
    assert_views_match_reference(store_copy, remaining_log, DAY)
    count_query = "SELECT count(*) FROM tb_private.keyword_profiles"
    assert fetch_rows(store_copy, count_query) == [
        (len({user for user, kind, *_ in remaining_log if kind in COLUMNS_BY_KIND}),)
    ]


def test_pruning_limits_windows_and_allows_training(store, event_log, tmp_path):
    load_rows(store, tmp_path, event_log)
    store.refresh()
    store.init(keep_days=56)
    store.fetch_rows("CALL tb_private.prune_history()")
    store.set_keyword_events("search", "click")  # Set after pruning, which would otherwise keep 64 days.
    for function in ("keyword_stats", "keyword_user_stats", "user_keywords"):
        with pytest.raises(QueryError, match="pruned"):
            store.fetch_rows(f"SELECT * FROM tb.{function}_at(%s)", [subtract_days(10)])
    store.refresh()
    assert fetch_rows(store, "SELECT DISTINCT cardinality(clicks) FROM tb.user_keywords") == [(6,)]  # 60 days are kept.
    assert store.train_keywords()["cutoffs"] == 8


def test_upgrade_applies_changed_definition_and_keeps_user_views(new_store, loaded_store, monkeypatch):
    with new_store(loaded_store) as store:
        store.fetch_rows(f"CREATE VIEW public.rates AS SELECT * FROM tb.keyword_user_stats_at('{DAY}')")
        store.fetch_rows("UPDATE tb_private.sql_files SET digest = 'older' WHERE name = 'compiler'")
        monkeypatch.setitem(builtin_features.KEYWORD_USER_STATS, "click_rate", FeatureDefinition(expression="-clicks"))
        upgrade_schema(store.url)
        query = "SELECT bool_and(click_rate = -clicks), sum(clicks) > 0 FROM public.rates"
        assert fetch_rows(store, query) == [(True, True)]
