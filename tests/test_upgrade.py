"""A store that release 0.1.0 wrote gives the results of that release after `tbstore db upgrade`.

Use only the documented interface here, and never record the expected results again with later code.
"""

import gzip
import json
import lzma
import math
import re
import runpy

import psycopg
import pytest
import upgrade_support as support
from feast import FeatureStore, FeatureView
from scipy.special import logit
from servers import Server
from support import Cli
from upgrade_support import ERASED_USER, INPUT_DIRECTORY, SEARCH_OPTIONS

import tbstore

pytestmark = pytest.mark.xdist_group("upgrade")

MODEL_TOLERANCE = 1e-5  # Models compute in float32, whose rounding depends on the CPU and the library versions.
INPUT_ID = re.compile(r"[a-z][a-z0-9_]*(:[\w.~%-]*)*", re.ASCII)


def assert_matches(actual, expected, tolerance=1e-9, path="result"):
    """Compare JSON values recursively: floats within the relative `tolerance`, and all other values exactly."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key, value in expected.items():
            assert_matches(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list):
        for index, (actual_value, value) in enumerate(zip(actual, expected, strict=False)):
            if actual_value != value:
                assert_matches(actual_value, value, tolerance, f"{path}[{index}]")
        assert len(actual) == len(expected), path
    elif isinstance(expected, float) and actual is not None:
        assert math.isclose(actual, expected, rel_tol=tolerance, abs_tol=1e-12), f"{path}: {actual} != {expected}"
    else:
        assert actual == expected, path


@pytest.fixture(scope="module")
def expected():
    return json.loads(lzma.decompress((support.FIXTURE_DIRECTORY / "expected.json.xz").read_bytes()))


@pytest.fixture(scope="module")
def database_server(spare_server):
    url = spare_server.start()
    support.create_roles(url)
    yield Server(url)
    support.execute_as_superuser(url, f"DROP ROLE {support.ANALYST_ROLE}, {support.READER_ROLE}")


@pytest.fixture(scope="module")
def upgraded_store(database_server):
    """Shared between tests, which must not write to it."""
    with database_server.database() as url:
        support.restore_dump(url)
        Cli(url).run("db", "upgrade")
        yield tbstore.connect(url)


@pytest.fixture
def writable_store(database_server, upgraded_store):
    with database_server.database(upgraded_store.url) as url:
        yield tbstore.connect(url)


@pytest.fixture(scope="module")
def feast_environment(database_server, upgraded_store, tmp_path_factory):
    """Uses a copy of the database, because Feast's pooled connections would block copying the shared one."""
    repo = support.copy_feast_repo(tmp_path_factory.mktemp("upgrade") / "repo")
    with database_server.database(upgraded_store.url) as url:
        yield repo, url


@pytest.fixture
def feature_store(feast_environment, monkeypatch):
    repo, url = feast_environment
    monkeypatch.setenv("TBSTORE_DB", url)
    return FeatureStore(str(repo))


@pytest.mark.parametrize("name", support.QUERIES)
def test_query_result_is_unchanged(upgraded_store, expected, name):
    assert_matches(support.fetch_rows(upgraded_store, support.QUERIES[name]), expected["queries"][name])


@pytest.mark.parametrize(("name", "as_of"), [("predictions", None), ("past_predictions", "2024-03-01")])
def test_stored_model_predictions_are_unchanged(upgraded_store, expected, name, as_of):
    assert_matches(support.predict_scores(upgraded_store, as_of), expected[name], MODEL_TOLERANCE)


@pytest.mark.parametrize("campaign", ["blend", "paper"])
def test_released_model_is_explained_with_labels(upgraded_store, expected, campaign):
    scores = expected["predictions"][campaign]
    user_id = max(scores, key=scores.get)
    frame = upgraded_store.explain(campaign, user_id, top=1000).to_frame()
    assert frame["effect"].sum() == pytest.approx(logit(scores[user_id]), abs=1e-4)
    assert len(frame) > 2
    assert not any(map(INPUT_ID.fullmatch, frame["input"]))


def test_stored_models_reference_inputs_by_id(upgraded_store, tmp_path):
    models = upgraded_store.fetch_rows(
        "SELECT jsonb_path_query_array(parameters::jsonb, '$.**.names[*]'), "
        "jsonb_path_query_array(figures, '$.strongest[*][0]') FROM tb.models WHERE kind IN ('campaign', 'pooled')"
    ).values
    input_ids = {input_id for model_ids, _ in models for input_id in model_ids}
    reported_ids = {input_id for _, model_ids in models for input_id in model_ids}
    assert "campaign_items_days_since_last:purchase" in input_ids
    assert any(input_id.startswith("item_frequency:") for input_id in reported_ids)
    assert [input_id for input_id in input_ids | reported_ids if not INPUT_ID.fullmatch(input_id)] == []
    page = upgraded_store.report(tmp_path / "report.html").read_text()
    assert "Strongest features" in page
    assert [input_id for input_id in reported_ids if input_id in page] == []


def test_refreshed_scores_and_statistics_are_unchanged(writable_store, expected):
    assert_matches(support.refresh_and_score(writable_store), expected["rescore"], MODEL_TOLERANCE)


def test_new_audience_and_holdout_are_unchanged(writable_store, expected):
    assert_matches(support.select_audience(writable_store), expected["new_audience"], MODEL_TOLERANCE)
    assert support.fetch_rows(writable_store, "SELECT count(*) FROM tb.audiences") == [[2]]


def test_rebuilt_keyword_profiles_are_unchanged(writable_store, expected):
    assert_matches(support.rebuild_keyword_profiles(writable_store), expected["rebuilt_profiles"], MODEL_TOLERANCE)


def test_released_cookie_is_decoded_and_updated(upgraded_store, expected):
    actual = support.update_cookie(upgraded_store, expected["cookie"])
    assert_matches(actual, expected["cookie_update"], MODEL_TOLERANCE)


def mask_lapsed_stats(columns):
    """Replace the user_stats of lapsed users with None, as release 0.1.0 served them."""
    is_lapsed = [count == 0 for count in columns["user_stats__active_days"]]
    assert any(is_lapsed)
    return columns | {
        name: [None if lapsed else value for lapsed, value in zip(is_lapsed, values, strict=True)]
        for name, values in columns.items()
        if name.startswith("user_stats__")
    }


def test_feast_online_read_uses_stored_registry(feature_store, expected):
    assert_matches(mask_lapsed_stats(support.read_feast_features(feature_store)), expected["feast_online"])


def test_feast_historical_read_uses_stored_registry(feature_store, expected):
    assert_matches(mask_lapsed_stats(support.read_historical_features(feature_store)), expected["feast_historical"])


def test_released_feast_definitions_are_importable(feature_store):
    definitions = runpy.run_path(str(feature_store.repo_path / "features.py"))
    view_names = {value.name for value in definitions.values() if isinstance(value, FeatureView)}
    assert view_names >= {*support.FEAST_FEATURES, "pushed_events"}


@pytest.mark.parametrize("view", support.ANALYST_VIEW_COLUMNS)
def test_analyst_view_is_unchanged(upgraded_store, expected, view):
    assert_matches(support.read_analyst_view(upgraded_store.url, view), expected["analyst_views"][view])


def test_analyst_can_refresh_materialized_view(writable_store, expected):
    assert_matches(support.refresh_materialized_view(writable_store), expected["refreshed_materialized_view"])


def test_analyst_can_read_only_public_views(upgraded_store):
    privileges = upgraded_store.fetch_rows(
        "SELECT relnamespace::regnamespace::text, relname, has_table_privilege(%s, oid, 'SELECT') FROM pg_class "
        "WHERE relkind IN ('r', 'p', 'v', 'm') AND relnamespace::regnamespace::text IN ('tb', 'tb_private') "
        "AND NOT has_table_privilege('public', oid, 'SELECT')",
        [support.ANALYST_ROLE],
    ).values
    assert ("tb", "features", True) in privileges
    assert [(schema, name) for schema, name, is_readable in privileges if is_readable != (schema == "tb")] == []


def test_analyst_view_grant_is_preserved(upgraded_store, expected):
    actual = support.read_analyst_view(upgraded_store.url, "march_snapshot", support.READER_ROLE)
    assert_matches(actual, expected["analyst_views"]["march_snapshot"])
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        support.read_analyst_view(upgraded_store.url, "load_history", support.READER_ROLE)


def test_new_load_excludes_erased_user(writable_store, expected):
    assert ERASED_USER in (INPUT_DIRECTORY / "web-next-day.csv").read_text()
    actual = support.load_next_day(writable_store)
    assert [user_id for user_id, _, _, day, *_ in actual["daily_counts"] if day == "2024-03-25"] == ["u001", "u900"]
    assert_matches(actual, expected["next_day"])


def test_reloading_released_file_adds_no_events(writable_store, expected):
    for file_name in ("search-1.csv.gz", "search-3.csv.gz", "search-late.csv"):
        # Without the duplicate check, add=True would double the file's counts.
        assert writable_store.load(INPUT_DIRECTORY / file_name, add=True, **SEARCH_OPTIONS).events == 0
    assert writable_store.load(INPUT_DIRECTORY / "web-1.csv.gz", source="web").events == 0
    # A later load replaced the last day of this file.
    with pytest.raises(tbstore.TbstoreError, match="--replace"):
        writable_store.load(INPUT_DIRECTORY / "search-2.csv.gz", add=True, **SEARCH_OPTIONS)
    for name, rows in support.run_queries(writable_store, "daily_counts", "loads").items():
        assert_matches(rows, expected["queries"][name], path=name)


def test_scheduled_run_skips_loaded_files(writable_store, expected, tmp_path):
    config_path = support.write_run_config(tmp_path, ["web-1.csv.gz", "web-2.csv.gz", "web-3.csv.gz"])
    Cli(writable_store.url).run("run", config_path)
    runs = writable_store.fetch_rows("SELECT outcome, events FROM tb.runs ORDER BY run_id").values
    assert runs[len(expected["queries"]["runs"]) :] == [("succeeded", 4)]  # The pushes that were pending.
    assert_matches(support.run_queries(writable_store, *expected["refresh"]), expected["refresh"])


def test_replacing_released_day_with_one_row_requires_force(writable_store, expected):
    with pytest.raises(tbstore.TbstoreError, match="--replace --force"):
        support.replace_shared_day(writable_store)
    assert_matches(support.replace_shared_day(writable_store, force=True), expected["replace"])


@pytest.mark.parametrize("option", ["add", "replace"])
def test_reexport_of_released_file_counts_once(writable_store, expected, tmp_path, option):
    header, *rows = gzip.decompress((INPUT_DIRECTORY / "search-1.csv.gz").read_bytes()).decode().splitlines()
    (tmp_path / "export.csv").write_text("\n".join([header, *reversed(rows)]))
    summary = writable_store.load(tmp_path / "export.csv", **{option: True}, **SEARCH_OPTIONS)
    assert summary.duplicate_events > 0
    assert_matches(
        support.run_queries(writable_store, "daily_counts")["daily_counts"], expected["queries"]["daily_counts"]
    )


@pytest.mark.parametrize("push_again", [False, True])
def test_pending_pushes_count_exactly_once(writable_store, expected, push_again):
    if push_again:
        support.push_pending_events(writable_store)
    assert_matches(support.refresh_and_query(writable_store), expected["refresh"], path="first refresh")
    assert_matches(support.refresh_and_query(writable_store), expected["refresh"], path="second refresh")


@pytest.mark.parametrize("name", ["scheduled", "shared_day", "replacing", "added", "pushed"])
def test_released_load_can_be_unloaded(writable_store, expected, name):
    assert_matches(support.unload_and_refresh(writable_store, expected["load_ids"][name]), expected["unload"][name])
