"""Applies the bundled Feast repo, and compares its views with reference.py."""

import importlib.util
import shutil
import sys
from datetime import UTC, datetime, time
from pathlib import Path

import pandas as pd
import pytest
import reference
import yaml
from feast import Entity, FeatureStore, FeatureView, RepoConfig
from feast.cli.cli import cli as feast_cli
from reference import NINE
from support import assert_close

from tbstore.utils.bundled import get_bundled_directory

RELEASED_REPO = Path(__file__).parent / "fixtures" / "format_1" / "feature_repo"
KEYS = ["user_id", "event_type", "item"]
USER_STATS_FIELDS = ["first_day", "days_since_first", "days_since_last", "active_days", "events", "value", "interests"]
FIELDS_BY_VIEW = {"user_item": NINE, "user_interests": ["event_type", "item", *NINE], "user_stats": USER_STATS_FIELDS}


def apply_repo(store, *extra_definitions, online_store=None, directory=None):
    """Apply the bundled repo in this process, which is seconds faster than `feast apply`. Copy it to `directory`."""
    bundled_repo = get_bundled_directory("feature_repo")
    settings = yaml.safe_load(
        (bundled_repo / "feature_store.yaml").read_text().replace("env:TBSTORE_DB", store.location)
    )
    settings["online_store"] = online_store or settings["online_store"]
    if directory:
        shutil.copytree(bundled_repo, directory, dirs_exist_ok=True)
        (directory / "feature_store.yaml").write_text(yaml.safe_dump(settings))
    spec = importlib.util.spec_from_file_location("features", (directory or bundled_repo) / "features.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    feast = FeatureStore(str(directory)) if directory else FeatureStore(config=RepoConfig(**settings))
    names = dir(module) if directory else vars(module)  # dir() has the declared views of the directory's store.
    values = [getattr(module, name) for name in names]
    bundled_definitions = [value for value in values if isinstance(value, Entity | FeatureView)]
    feast.apply([*bundled_definitions, *extra_definitions])
    return feast


def write_repo(store, directory, online_store=None):
    """Write the repo that release 0.1.0 wrote. With no `store`, it reads TBSTORE_DB."""
    directory.mkdir(exist_ok=True)
    text = (RELEASED_REPO / "feature_store.yaml").read_text()
    settings = yaml.safe_load(text.replace("env:TBSTORE_DB", store.location) if store else text)
    settings["online_store"] = online_store or settings["online_store"]
    (directory / "feature_store.yaml").write_text(yaml.safe_dump(settings))
    shutil.copy(RELEASED_REPO / "features.py.txt", directory / "features.py")
    return directory


def run_apply(directory):
    """Run `feast -c DIRECTORY apply` in this process, and return a client with the new registry."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory.parent)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            feast_cli.main(["-c", str(directory), "apply"], standalone_mode=False)
        finally:
            for path in directory.glob("*.py"):
                sys.modules.pop(path.stem, None)
    return FeatureStore(str(directory))


def build_feature_refs(view):
    return [f"{view}:{field}" for field in [*FIELDS_BY_VIEW[view], "as_of"]]


def make_online_reader(feast):
    return lambda view, rows: feast.get_online_features(build_feature_refs(view), rows).to_dict()


def make_offline_reader(feast, day):
    def read_view(view, rows):
        entities = pd.DataFrame(rows).assign(event_timestamp=datetime.combine(day, time(13, 30), UTC))
        return feast.get_historical_features(entities, build_feature_refs(view)).to_arrow().to_pydict()

    return read_view


def _read_existing_rows(read_view, view, keys, as_of):
    """Return the rows by key, and assert that every other key has only nulls."""
    columns = read_view(view, [dict(zip(KEYS, key, strict=False)) for key in keys])
    rows_by_key = {}
    for index, key in enumerate(keys):
        row = {field: columns[field][index] for field in FIELDS_BY_VIEW[view]}
        if columns["as_of"][index] is None:
            assert set(row.values()) == {None}
        else:
            assert columns["as_of"][index] == as_of.isoformat()
            rows_by_key[key] = row
    return rows_by_key


def assert_views_match(read_view, events, as_of, **parameters):
    expected = reference.compute_features(events, as_of, **parameters)
    pairs = sorted({event[:3] for event in events} | {("nobody", "view", "a")})
    users = sorted({key[:1] for key in pairs})
    assert_close(_read_existing_rows(read_view, "user_item", pairs, as_of), expected)

    unpacked_rows = {}
    for (user,), arrays in _read_existing_rows(read_view, "user_interests", users, as_of).items():
        assert arrays["intensity"] == sorted(arrays["intensity"], reverse=True)
        for event_type, item, *values in zip(*arrays.values(), strict=True):
            unpacked_rows[user, event_type, item] = dict(zip(NINE, values, strict=True))
    assert_close(unpacked_rows, expected)

    stats = reference.compute_user_stats(events, as_of, parameters.get("history", 56))
    assert_close(
        _read_existing_rows(read_view, "user_stats", users, as_of), {(user,): row for user, row in stats.items()}
    )
