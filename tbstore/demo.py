"""An end-to-end example on simulated data, in a separate store."""

import csv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbstore.db.results import QueryResult
from tbstore.errors import TbstoreError
from tbstore.keywords.demo import run_keyword_demo
from tbstore.simulate.output import write_simulation
from tbstore.simulate.shop import PLANTED_CAMPAIGNS, Simulation, build_item_names, count_categories
from tbstore.store import Store
from tbstore.targeting.audiences.audience import Audience
from tbstore.targeting.options import TrainResult

SIMULATION = Simulation(users=1200, items=100, days=98)
EVENTS_FILE_NAME = "simulated-events.csv"
EXAMPLE_CAMPAIGN = PLANTED_CAMPAIGNS[0]  # Also the name of its item.
TOP_VIEWERS = """
SELECT user_id, item, frequency, intensity, recency, rel_short_pos FROM tb.features
WHERE event_type = 'view' AND item = %s ORDER BY intensity DESC LIMIT 3
"""
RFM_DEFINITIONS = """\
[views.rfm.features]
recency = { event_type = "purchase", function = "days_since_last" }
frequency = { event_type = "purchase", function = "active_days", windows = ["90d"] }
spend = { event_type = "purchase", function = "sum", column = "value", windows = ["30d", "90d"] }
"""
TOP_SPENDERS = "SELECT * FROM tb_features.rfm ORDER BY spend_90d DESC, user_id LIMIT 3"
KEYWORD_EVALUATION = """
SELECT method, cache_size, matched_share, of_server_side FROM tb.keyword_evaluation
WHERE headline AND (learner = 'logistic' OR method IN ('cache as profile', 'most frequent'))
"""


@dataclass(frozen=True)
class DemoResult:
    load_summary: str
    sql_features: QueryResult  # Of the users who view the example campaign's item most.
    online_features: dict[str, Any]  # Of the first of those users, through Feast.
    declared_features: QueryResult  # Of the users who spend most.
    train_results: list[TrainResult]
    audience: Audience
    keyword_evaluation: QueryResult


def run_demo(directory: Path) -> DemoResult:
    """Build the demo's store, Feast repo and report in `directory`, which must be empty or from an earlier demo."""
    events_file = directory / EVENTS_FILE_NAME
    items_file = directory / "items.csv"
    definitions_file = directory / "features.toml"
    if any(directory.glob("*")) and not events_file.exists():
        raise TbstoreError(f"{directory} contains other files. Pass a new or empty directory for the demo.")
    write_simulation(events_file, SIMULATION, overwrite=True)
    _write_catalogue(items_file)
    definitions_file.write_text(RFM_DEFINITIONS, "utf-8")
    store = Store(directory / "store")
    try:
        store.apply_definitions(definitions_file)  # First, so that the Feast repo has the view.
        # Importing Feast takes seconds, so apply the repo in the background.
        with ThreadPoolExecutor(1) as executor:
            repo_future = executor.submit(store.feast_init, directory / "feature_repo")
            load_summary = store.load(events_file, replace=True)
            store.load_items(items_file)
            store.refresh(score=False)
            for name in PLANTED_CAMPAIGNS:
                store.add_campaign(name, event_type="purchase", items=[name])
            train_results = store.train(PLANTED_CAMPAIGNS)
            store.study(PLANTED_CAMPAIGNS, experiments=["campaigns"])
            audience = store.audience(EXAMPLE_CAMPAIGN, top=5)
            run_keyword_demo(store.database)
        store.report(directory / "report.html", title="Audience report (simulated data)")
        sql_features = store.fetch_rows(TOP_VIEWERS, [EXAMPLE_CAMPAIGN])
        top_user_id = sql_features.values[0][0]
        return DemoResult(
            load_summary=str(load_summary).splitlines()[0],
            sql_features=sql_features,
            online_features=_fetch_online_features(repo_future.result(), top_user_id),
            declared_features=store.fetch_rows(TOP_SPENDERS),
            train_results=train_results,
            audience=audience,
            keyword_evaluation=store.fetch_rows(KEYWORD_EVALUATION),
        )
    finally:
        store.stop()


def _write_catalogue(path: Path) -> None:
    category_count = count_categories(SIMULATION)
    items = build_item_names(SIMULATION)[: SIMULATION.items]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("item", "name", "category"))
        for index, item in enumerate(items):
            writer.writerow((item, f"Product {index}", f"Aisle {index % category_count + 1}"))


def _fetch_online_features(repo: Path, user_id: str) -> dict[str, Any]:
    from feast import FeatureStore

    features = [
        "user_item:intensity",
        "user_item:recency",
        "user_stats:events",
        "rfm:spend_90d",
        "campaign_score:score",
    ]
    entity_row = {"user_id": user_id, "event_type": "view", "item": EXAMPLE_CAMPAIGN, "campaign": EXAMPLE_CAMPAIGN}
    response = FeatureStore(str(repo)).get_online_features(features, [entity_row]).to_dict()
    return {name: values[0] for name, values in response.items()}
