"""The Python interface as a notebook user sees it, and the rules for the package's structure."""

import ast
import graphlib
import inspect
from dataclasses import fields
from datetime import date
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import Event
from support import DAY, subtract_days, write_events

import tbstore
from tbstore.events.options import LoadOptions
from tbstore.targeting.options import AudienceOptions, TrainOptions

PACKAGE_DIRECTORY = Path(tbstore.__file__).parent
SOURCES = {path.relative_to(PACKAGE_DIRECTORY.parent): path.read_text() for path in PACKAGE_DIRECTORY.rglob("*.py")}
TYPED_VALUES = """
SELECT 1.5::numeric(4, 2) AS price, date '2024-03-01' AS day, timestamptz '2024-03-01 12:00Z' AS event_time,
    interval '1 day' AS age, 9007199254740993 AS key, true AS flag, 'a' AS name, ARRAY[1.5]::numeric(4, 2)[] AS prices
"""
EXPECTED_DTYPES = ["float64", "datetime64[ns]", "datetime64[ns, UTC]", "timedelta64[us]", "int64", "bool"]


def test_package_exports_store_and_version(store):
    assert type(store) is tbstore.Store
    assert tbstore.Store.__bases__ == (object,)
    assert tbstore.__version__ == version("tbstore")


def test_repr_omits_password(store, monkeypatch):
    monkeypatch.setattr(store.database, "_server", "postgresql://ann:secret@host/shop")
    assert repr(store) == "Store('postgresql://ann@host/shop')"


@pytest.mark.parametrize("condition", ["true", "false"])
def test_sql_returns_pandas_dtypes(store, condition):
    frame = store.sql(f"{TYPED_VALUES} WHERE {condition}")
    assert list(map(str, frame.dtypes)) == [*EXPECTED_DTYPES, "object", "object"]
    assert len(frame) == (condition == "true")


def test_sql_keeps_values_beside_nulls(store):
    frame = store.sql(f"{TYPED_VALUES} UNION ALL SELECT {', '.join(['null'] * 8)}")
    assert frame.iloc[1].isna().all()
    assert frame.to_dict("records")[0] == {
        "price": 1.5,
        "day": pd.Timestamp("2024-03-01"),
        "event_time": pd.Timestamp("2024-03-01 12:00Z"),
        "age": pd.Timedelta(days=1),
        "key": 9007199254740993,
        "flag": True,
        "name": "a",
        "prices": [1.5],
    }
    assert type(frame["prices"][0][0]) is float


def test_sql_uses_store_zone_and_keeps_distant_days_and_repeated_names(store):
    store.init(timezone="Asia/Tokyo")
    frame = store.sql("SELECT timestamptz '2024-03-01 20:00Z' AS x, date '9999-12-31' AS x")
    assert list(frame.columns) == ["x", "x"]
    assert (frame.iloc[0, 0].day, frame.iloc[0, 1].year) == (2, 9999)


def test_fetch_rows_returns_exact_objects(store):
    assert store.fetch_rows("SELECT 0.1, date '2024-03-01'").values == [(Decimal("0.1"), date(2024, 3, 1))]


def test_numpy_and_pandas_arguments_are_accepted(store, tmp_path):
    events = [
        Event(f"u{n}", "buy", str(n * age % 3), subtract_days(age))
        for n in range(60)
        for age in range(1, 70, 2 + n % 9)
    ]
    store.load(write_events(tmp_path / "events.csv", events))
    assert store.refresh(np.datetime64(f"{DAY}T12:00")) == DAY
    campaign = store.add_campaign("buyers", event_type="buy", items=pd.Series([2, 1]))
    assert campaign.items == ("1", "2")
    assert store.train(campaign, techniques="frequency", seed=np.int64(1))[0].version == 1
    audience = store.audience("buyers", top=np.int64(5), exclude_recent=np.int64(1))
    assert len(audience.to_frame()) == 5
    with pytest.raises(tbstore.TbstoreError, match="needs complete days"):
        store.lift(audience)
    with pytest.raises(tbstore.TbstoreError, match=r"top must be a whole number; got 5\.5"):
        store.audience("buyers", top=5.5)
    with pytest.raises(tbstore.TbstoreError, match="users must be a SQL query"):
        store.audience("buyers", users=["u1"])
    assert store.load_keywords(pl.DataFrame({"keyword": ["tea"]})) == 1


def test_unsuitable_tables_give_clear_errors(store):
    frame = pd.DataFrame({"user": ["ann", "bob"], "day": "2024-03-01", "extra": [{"a": 1}, [1]]})
    assert store.load(frame, item="NULL", dry_run=True).events == 2
    with pytest.raises(tbstore.TbstoreError, match="Put records in a DataFrame"):
        store.load(frame.to_dict("records"))
    with pytest.raises(tbstore.TbstoreError, match="path of a file; got DataFrame"):
        store.load_items(frame)


def test_store_methods_have_full_signatures():
    for name, method in inspect.getmembers(tbstore.Store, inspect.isfunction):
        kinds = {parameter.kind for parameter in inspect.signature(method).parameters.values()}
        assert inspect.Parameter.VAR_KEYWORD not in kinds, name


@pytest.mark.parametrize(
    ("method", "options"), [("load", LoadOptions), ("train", TrainOptions), ("audience", AudienceOptions)]
)
def test_store_method_takes_every_option_with_its_default(method, options):
    parameters = inspect.signature(getattr(tbstore.Store, method)).parameters
    expected = {field.name: field.default for field in fields(options) if field.name != "is_timezone_explicit"}
    assert {name: parameters[name].default for name in expected} == expected


def test_only_database_layer_names_private_schema():
    assert [path for path, source in SOURCES.items() if "tb_private" in source and path.parts[1] != "db"] == []


def list_imports(source):
    """Return the dotted names that `source` imports anywhere: in functions and under TYPE_CHECKING too."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    return {name for node in nodes for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")}


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_imports_have_no_cycle(depth):
    """At depth 2 the nodes are the top packages, at 3 their modules and sub-packages, and at 4 the rest."""
    sources = {".".join(path.with_suffix("").parts): source for path, source in SOURCES.items()}
    dependencies = {}
    for module, source in sources.items():
        node, *imported_nodes = (
            tuple(name.split(".")[:depth]) for name in [module, *list_imports(source) & sources.keys()]
        )
        dependencies.setdefault(node, set()).update(set(imported_nodes) - {node})
    assert any(dependencies.values())
    graphlib.TopologicalSorter(dependencies).prepare()
