"""The simulator's determinism, traffic distributions and campaign signals."""

from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest

from tbstore.simulate import searches
from tbstore.simulate.shop import BURST_DAYS, EVENT_TYPES, Simulation, build_item_names, simulate_days

SMALL_SIMULATION = Simulation(users=200, items=50, days=10)


def simulate_events(simulation):
    return pa.concat_tables(table for _, table in simulate_days(simulation)).to_pandas()


@pytest.fixture(scope="module")
def events():
    simulation = Simulation(users=3000, days=98)
    frame = simulate_events(simulation)
    return frame.assign(day=(frame["time"] - pd.Timestamp(simulation.start)).dt.days)


def test_seed_determines_events_and_extra_days_append():
    first = simulate_events(SMALL_SIMULATION)
    assert first.equals(simulate_events(replace(SMALL_SIMULATION, days=15))[: len(first)])
    assert not first[:100].equals(simulate_events(replace(SMALL_SIMULATION, seed=1))[:100])
    assert first["time"].is_monotonic_increasing


def test_shop_events_are_independent_of_keywords():
    all_events = simulate_events(SMALL_SIMULATION)
    shop_events = simulate_events(replace(SMALL_SIMULATION, keywords=False))
    assert set(all_events["event_type"]) == {*EVENT_TYPES, *searches.EVENT_TYPES}
    assert all_events[all_events["event_type"].isin(EVENT_TYPES)].reset_index(drop=True).equals(shop_events)
    assert set(shop_events["item"]) <= set(build_item_names(SMALL_SIMULATION))


def test_minimal_simulation_runs():
    assert set(simulate_events(Simulation(users=1, items=1, days=60))["user_id"]) == {"user-0"}


@pytest.mark.parametrize("event_type", ["view", "search"])
def test_traffic_has_skew_weekly_seasonality_and_new_users(events, event_type):
    rows = events[events["event_type"] == event_type]
    for column, min_fraction in (("user_id", 0.3), ("item", 0.5)):
        counts = rows[column].value_counts()
        assert counts[: len(counts) // 5].sum() > min_fraction * len(rows)
    by_weekday = rows["time"].dt.weekday.value_counts()
    assert by_weekday[5] < 0.8 * by_weekday[0]
    first_days = rows.groupby("user_id")["day"].min()
    assert 0.05 < (first_days > 42).mean() < 0.35


def build_purchase_examples(events, item, day):
    """Return a row per user who viewed `item` in the 56 days before `day`, labelled by a purchase in the next 7."""
    rows = events[events["item"] == item]
    views = rows[(rows["event_type"] == "view") & rows["day"].between(day - 56, day - 1)]
    is_recent = views["day"] >= day - BURST_DAYS
    examples = is_recent.groupby(views["user_id"]).agg(view_count="size", recent_fraction="mean")
    buyers = rows[(rows["event_type"] == "purchase") & rows["day"].between(day, day + 6)]["user_id"]
    return examples.assign(label=examples.index.isin(buyers))


def test_timing_predicts_burst_and_frequency_predicts_steady(events):
    burst, steady = (
        pd.concat(build_purchase_examples(events, item, day) for day in range(56, 92, 7))
        for item in ("burst-travel", "steady-coffee")
    )
    burst = burst[burst["view_count"] >= 3]
    assert (
        burst["label"][burst["recent_fraction"] > 0.6].mean()
        > 10 * burst["label"][burst["recent_fraction"] < 0.4].mean()
    )
    assert steady["label"][steady["view_count"] >= 8].mean() > 2 * steady["label"][steady["view_count"] <= 3].mean()
    assert abs(steady["label"].corr(steady["recent_fraction"])) < 0.05


def test_search_funnel_and_recency_lift(events):
    rows = events[events["event_type"].isin(searches.EVENT_TYPES)]
    days = rows.groupby(["user_id", "item", "day", "event_type"]).size().unstack(fill_value=0)
    assert (days[list(searches.EVENT_TYPES)].diff(axis=1).iloc[:, 1:] <= 0).all(axis=None)
    days = days.reset_index()
    clicked = days.assign(gap=days.groupby(["user_id", "item"])["day"].diff()).query("click > 0")
    assert clicked.query("gap <= 3")["conversion"].mean() > 1.5 * clicked.query("gap > 14")["conversion"].mean()


def test_simulate_command_writes_events_and_graph(cli, store, tmp_path):
    sizes = ["--users", 50, "--days", 3]
    graph = tmp_path / "graph.csv"
    cli.run("simulate", tmp_path / "days", *sizes, "--graph", graph)
    assert sorted(path.name for path in (tmp_path / "days").iterdir()) == [f"2024-01-0{day}.csv" for day in "123"]
    assert store.load_keyword_graph(graph) == len(searches.build_keyword_graph())
    assert set(pd.read_csv(graph).stack()) == set(searches.KEYWORDS)

    shop = tmp_path / "shop.parquet"
    cli.run("simulate", shop, *sizes, "--no-keywords")
    assert set(pd.read_parquet(shop)["event_type"]) <= set(EVENT_TYPES)
    assert "--overwrite" in cli.run_failing("simulate", shop)
    assert "must end in" in cli.run_failing("simulate", tmp_path / "shop.txt")
    assert "at least one" in cli.run_failing("simulate", tmp_path / "none.csv", "--users", 0)
