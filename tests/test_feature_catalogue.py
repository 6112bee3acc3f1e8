"""`tbstore features list` and `describe`, and the report's section on features."""

import csv

import numpy as np
import pandas as pd
import pytest
from declared_support import define_view, fetch_view
from programs import create_role
from support import DAY, Cli, fetch_rows, subtract_days

from tbstore import FeatureDefinition, TbstoreError, ViewDefinition
from tbstore.features.views.builtin import VIEWS
from tbstore.operations.feature_catalogue import distributions
from tbstore.operations.feature_catalogue.definitions import BUILTIN_VIEWS

MARKUP = "<b>100%</b>"
USER_IDS = [f"u{number}" for number in range(12)]
SPENDING = {
    "spend": {"event_type": "buy", "function": "sum", "windows": ["7d", "30d"], "description": MARKUP},
    "recency": {"event_type": "buy", "function": "days_since_last", "where": "tier is not null or true"},
    "top_store": {"function": "mode", "column": "store"},
}
LAST_STORE = {"last_store": {"function": "last", "column": "store"}}


def load_shop(store):
    """Ten users buy once. u11 views six items, in a store that no other user has."""
    rows = [(f"u{n}", "buy", "a", subtract_days(n + 1), n * n, MARKUP if n < 6 else f"s{n}") for n in range(10)]
    rows += [("u10", "search", "a", subtract_days(40), 0, None), ("u10", "click", "a", subtract_days(2), 0, None)]
    rows += [("u11", "view", item, subtract_days(1), 0, "private") for item in "bcdefg"]
    events = pd.DataFrame(rows, columns=["user_id", "event_type", "item", "time", "value", "store"])
    store.load(events, time="time", properties=["store"])
    store.load_users(pd.DataFrame({"user_id": USER_IDS, "tier": ["gold"] * 9 + ["private", None, None], "age": 30}))
    store.apply_definitions(define_view("spending", {"spend": SPENDING["spend"] | {"windows": ["1d"]}}))
    store.apply_definitions(
        [
            define_view("spending", SPENDING),
            define_view("by_item", LAST_STORE, ["item"]),
            define_view("by_pair", LAST_STORE, ["user_id", "item"]),
            define_view("live", {"total": {"function": "count"}}, realtime=True),
        ]
    )


@pytest.fixture(scope="module")
def shop_store(new_store):
    with new_store() as store:
        load_shop(store)
        store.refresh(DAY)
        store.set_keyword_events("search", "click")
        yield store


def index_features(store):
    return {summary.name: summary for summary in store.list_features()}


def test_distributions_and_private_values(shop_store):
    features = index_features(shop_store)
    spend = features["spending:spend_30d"]
    expected_spend = [n * n for n in range(10)] + [0, 0]
    assert (spend.version, spend.count, spend.null_share, spend.sample_share) == (2, 12, 0, 1)
    assert [spend.min, spend.p25, spend.median, spend.p75, spend.max] == [0, 0.75, 12.5, 39.25, 81]
    assert spend.mean == np.mean(expected_spend)
    assert features["spending:recency"].null_share == 2 / 12
    assert features["spending:top_store"].top_values == {MARKUP: 0.5}
    assert features["user_attributes:tier"].top_values == {"gold": 0.75}
    assert features["user_item:frequency"].count == 18
    assert features["user_keywords:searches"].max == 1
    assert features["live:total"].max == 6
    assert "private" not in repr(features)


def test_sample_is_marked(shop_store, monkeypatch):
    monkeypatch.setattr(distributions, "MAX_SAMPLE_SIZE", 6)
    features = index_features(shop_store)
    for name in ("spending:recency", "live:total", "user_attributes:age", "user_stats:events"):
        assert (features[name].count, features[name].sample_share) == (6, 0.5)
    assert features["by_item:last_store"].count == 6
    assert "spending (50.0%)" in Cli(shop_store.url).run("features", "list").stderr


def test_describe_selects_by_name_and_lists_versions(shop_store):
    cli = Cli(shop_store.url)
    for name, expected_columns in [
        ("spending", ["spend_7d", "spend_30d", "recency", "top_store"]),
        ("spend", ["spend_7d", "spend_30d"]),
        ("spend_7d", ["spend_7d"]),
        ("spending.recency", ["recency"]),
        ("user_interests:recency", ["recency"]),
    ]:
        assert [summary.column for summary in shop_store.describe_features(name)] == expected_columns
    with pytest.raises(TbstoreError, match="spending:recency, user_item:recency"):
        shop_store.describe_features("recency")
    assert "Did you mean 'spending'" in cli.run_failing("features", "describe", "spendin")
    [record] = cli.run_json("features", "describe", "spending:spend_7d")
    assert record["definition"] == {"event_type": ["buy"], "function": "sum", "window": "7d"}
    assert [(earlier["version"], earlier["column"]) for earlier in record["earlier_versions"]] == [(1, "spend_1d")]
    assert "spend_1d = sum of buy, window 1d" in cli.run("features", "describe", "spend_7d").stdout
    rows = list(csv.DictReader(cli.run("features", "list", "--format", "csv").stdout.splitlines()))
    assert {row["kind"] for row in rows} == {"declared", "attribute", "built-in"}


def test_builtin_definitions_give_builtin_values(new_store, shop_store):
    for name, documentation in BUILTIN_VIEWS.items():
        assert [*documentation.features, "as_of"] == list(VIEWS[name].fields)
    definitions = {}
    for summary in shop_store.describe_features("user_stats"):
        if summary.column not in ("first_day", "interests"):  # A declared view cannot express these.
            keys = dict(summary.definition)
            definitions[summary.column] = FeatureDefinition(windows=keys.pop("window"), **keys)
    with new_store(shop_store) as store:
        store.apply_definitions(ViewDefinition("totals", definitions))
        expected_rows = fetch_rows(store, f"SELECT user_id, {', '.join(definitions)} FROM tb.user_stats")
        assert {(*key, *row.values()) for key, row in fetch_view(store, "totals").items()} == set(expected_rows)


def test_users_are_models_sql_objects_and_feast_objects(new_store, shop_store, tmp_path):
    with new_store(shop_store) as store:
        store.add_campaign("buyers", event_type="buy")
        store.add_campaign("viewers", event_type="view")
        store.fetch_rows("""
            CREATE VIEW public.big AS SELECT spend_30d, value FROM tb_features.spending, tb.user_stats;
            CREATE VIEW public.past AS SELECT 1 FROM tb.features_at('2024-01-01');
            INSERT INTO tb_private.models (kind, name, version, settings, figures, parameters)
            VALUES ('campaign', 'buyers', 1, '{"declared_features": {"spending": {"recency": ""}}}', '{}', '{}'),
                ('campaign', 'viewers', 1, '{"setting": {"techniques": ["rel_long"]}}', '{}', '{}');
            UPDATE tb_private.campaigns AS c SET model_id = m.model_id FROM tb_private.models AS m WHERE m.name = c.name
        """)
        repo = store.feast_init(tmp_path / "repo")
        apply_feast_objects(repo)
        users = {name: summary.users for name, summary in index_features(store).items()}
    assert users["spending:spend_7d"] == ["feature service checkout", "on-demand view doubled"]
    assert users["spending:spend_30d"] == users["user_stats:value"] == ["sql big"]
    assert users["spending:recency"] == ["model buyers"]
    assert users["user_item:recency"] == ["feature service checkout", "sql past"]
    assert users["user_category:rel_long_neg"] == ["model viewers"]
    assert users["user_attributes:tier"] == ["view spending"]
    assert users["user_stats:events"] == users["user_attributes:age"] == []


def apply_feast_objects(repo):
    from feast import FeatureService, FeatureStore, Field
    from feast.on_demand_feature_view import on_demand_feature_view
    from feast.types import Float64

    feature_store = FeatureStore(str(repo))
    sources = [feature_store.get_feature_view("spending")[["spend_7d"]]]

    @on_demand_feature_view(sources=sources, schema=[Field(name="doubled", dtype=Float64)])
    def doubled(inputs):
        return (inputs[["spend_7d"]] * 2.0).set_axis(["doubled"], axis=1)

    interests = feature_store.get_feature_view("user_interests")[["recency"]]
    feature_store.apply([doubled, FeatureService(name="checkout", features=[doubled, interests])])


def test_analyst_lists_before_and_after_refresh(spare_store):
    _, analyst_store = create_role(spare_store, "analyst")
    assert {summary.count for summary in analyst_store.list_features()} == {0}
    load_shop(spare_store)
    spare_store.fetch_rows(
        "CREATE TABLE tb_feast.feature_services (); CREATE TABLE tb_feast.on_demand_feature_views ()"
    )
    assert analyst_store.describe_features("spend_7d")[0].null_share is None
    spare_store.refresh(DAY)
    assert index_features(analyst_store)["spending:spend_30d"].max == 81


def test_report_without_campaigns_escapes_text(shop_store, tmp_path):
    page = shop_store.report(tmp_path / "report.html").read_text()
    assert "spending (version 2): 12 rows by user_id" in page
    assert "&lt;b&gt;100%&lt;/b&gt; (50.0%)" in page
    assert MARKUP not in page
    assert "private" not in page
