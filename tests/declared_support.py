"""A seeded log with properties and measures, and views that use every function."""

import math

import numpy as np
import pandas as pd
from support import DAY

from tbstore import FeatureDefinition, ViewDefinition

CATEGORIES_BY_ITEM = {"a": ["Home", "Home > Light"], "B": ["Home", "Home > Wall"], "c": ["Toys"]}
LOAD_OPTIONS = {"time": "time", "properties": ["device", "store"], "measures": ["discount"]}
FILTERS = {
    "device = 'app'": lambda events: events["device"] == "app",
    "value > 2 and item <> 'a'": lambda events: (events["value"] > 2) & (events["item"] != "a"),
    "category like 'Home%'": lambda events: events["category"].fillna("").astype(str).str.startswith("Home"),
}
FEATURES = {
    "views": {"event_type": "view", "function": "count", "windows": ["1d", "7d", "all"], "change": True},
    "app": {"function": "count", "where": "device = 'app'", "windows": ["30d"], "offset": "7d"},
    "large": {"function": "count", "where": "value > 2 and item <> 'a'"},
    "home": {"function": "active_days", "where": "category like 'Home%'", "windows": ["30d"], "change": True},
    "spend": {"event_type": "buy", "function": "sum", "column": "value", "windows": ["7d", "all"], "change": True},
    "decayed": {"event_type": ["buy", "view"], "function": "sum", "column": "value", "half_life": "14d"},
    "warm": {"function": "count", "half_life": "3d", "windows": ["30d"], "offset": "1d"},
    "visits": {"function": "active_days", "half_life": "10d"},
    "saving": {"function": "mean", "column": "discount", "windows": ["30d"]},
    "trend": {"function": "mean", "column": "value", "half_life": "7d"},
    "lowest": {"event_type": "buy", "function": "min", "column": "value", "windows": ["30d"]},
    "highest": {"function": "max", "column": "discount", "windows": ["7d", "all"]},
    "stores": {"function": "count_distinct", "column": "store", "windows": ["7d", "all"]},
    "prices": {"function": "count_distinct", "column": "value"},
    "recency": {"event_type": "buy", "function": "days_since_last"},
    "tenure": {"function": "days_since_first", "windows": ["30d", "all"]},
    "last_store": {"function": "last", "column": "store", "where": "device = 'app'", "windows": ["30d"]},
    "last_value": {"event_type": "buy", "function": "last", "column": "value"},
    "top_store": {"function": "mode", "column": "store", "windows": ["30d"]},
    "top_category": {"function": "mode", "column": "category"},
    "top_items": {"function": "top_k", "column": "item", "k": 2, "windows": ["30d"]},
}
KEYS_BY_VIEW = {
    "by_user": ("user_id",),
    "by_item": ("item",),
    "by_pair": ("user_id", "item"),
    "by_category": ("user_id", "category"),
    "by_store": ("user_id", "store"),
}


def define_view(name, features, keys=("user_id",), **options):
    entities = [key.removesuffix("_id") for key in keys]
    definitions = {feature: FeatureDefinition(**table) for feature, table in features.items()}
    return ViewDefinition(name, definitions, entities, **options)


def generate_events(seed, event_count=160, ages=(0, 1, 2, 7, 8, 9, 28, 29, 30, 31, 37, 38, 56, 57, 70)):
    """Return events on the days `ages` before DAY, which lie on both sides of each window's start."""
    random = np.random.default_rng(seed)

    def draw_values(choices):
        return random.choice(np.array(choices, object), event_count)

    seconds = draw_values(ages).astype(int) * 86_400 - draw_values([0, 1, 3600, 40_000, 43_200, 86_399]).astype(int)
    events = pd.DataFrame(
        {
            "user_id": draw_values(["007", "7", "u1", "u2"]),
            "event_type": draw_values(["view", "buy", "cart"]),
            "item": draw_values(["a", "B", "c", "d"]),
            "time": pd.Timestamp(DAY) - pd.to_timedelta(seconds, "s"),
            "value": draw_values([0, 0.1, 2.5, -2.5, 19.99]).astype(float),
            "device": draw_values(["app", "web", None]),
            "store": draw_values(["Zed", "east", "ünter", None]),
            "discount": draw_values([0.2, 1, None]).astype(float),
        }
    )
    return events.drop_duplicates(["user_id", "event_type", "item", "time"], ignore_index=True)


def add_categories(events):
    categories = events["item"].map(CATEGORIES_BY_ITEM)
    return events.assign(categories=categories, category=categories.map(lambda path: path[-1], na_action="ignore"))


def load_categories(store, directory):
    lines = ["item,category", *(f"{item},{path[-1]}" for item, path in CATEGORIES_BY_ITEM.items())]
    (directory / "items.csv").write_text("\n".join(lines))
    store.load_items(directory / "items.csv")


def fetch_view(store, relation, keys=("user_id",), params=None):
    """Return the feature columns of each key."""
    result = store.fetch_rows(f"SELECT * FROM tb_features.{relation}", params)
    records = [dict(zip(result.columns, row, strict=True)) for row in result.values]
    rows = {tuple(record.pop(key) for key in keys): record for record in records}
    assert len(rows) == len(records)
    return {key: {name: value for name, value in row.items() if name != "as_of"} for key, row in rows.items()}


def assert_equal_rows(actual, expected):
    assert actual.keys() == expected.keys()
    for key, expected_row in expected.items():
        assert actual[key].keys() == expected_row.keys()
        for name, expected_value in expected_row.items():
            value = actual[key][name]
            is_float = isinstance(value, float) and expected_value is not None
            is_equal = math.isclose(value, expected_value, abs_tol=1e-9) if is_float else value == expected_value
            assert is_equal, (key, name, value, expected_value)
