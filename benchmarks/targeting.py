"""The targeting protocol of docs/results.md on Online Retail: python -m benchmarks.targeting [--study]."""

import argparse
import os
import tempfile
from pathlib import Path

import tbstore
from tbstore.cli.output import print_records
from tbstore.store import Store
from tbstore.targeting.options import RECIPES, compute_weighted_auc

CUTOFF_COUNT = 30
TRAINING_CUTOFF_COUNT = 19
MIN_CONVERSIONS_PER_SPLIT = 10

# For each item, its training and test conversions: the (user, week) pairs with a purchase by a user who was active in
# the 56 days before that week.
CONVERSION_COUNTS_QUERY = f"""
WITH cutoffs AS (
    SELECT week, published_day - 7 * ({CUTOFF_COUNT} - week) AS day
    FROM tb.settings, generate_series(0, {CUTOFF_COUNT - 1}) AS week
), active AS (
    SELECT DISTINCT cutoffs.*, user_id
    FROM cutoffs JOIN (SELECT DISTINCT user_id, day FROM tb.daily_counts) AS c ON cutoffs.day - c.day BETWEEN 1 AND 56
), converted AS (
    SELECT DISTINCT item, week, user_id
    FROM active JOIN tb.daily_counts AS c USING (user_id) WHERE c.day - active.day BETWEEN 0 AND 6
)
SELECT item,
    count(*) FILTER (WHERE week < {TRAINING_CUTOFF_COUNT}), count(*) FILTER (WHERE week >= {TRAINING_CUTOFF_COUNT})
FROM converted GROUP BY item ORDER BY count(*) DESC, item COLLATE "C"
"""


def prepare_store(store: Store, data_directory: Path) -> dict[str, list[str]]:
    """Load the purchases, add the head and sparse campaigns, and return their names by group."""
    store.load(
        data_directory / "online_retail" / "by-day",
        user="CustomerID",
        time="InvoiceDate",
        item="StockCode",
        event_type="purchase",
        value="Quantity * UnitPrice",
        where="Quantity > 0",
    )
    store.refresh()
    ranking = store.fetch_rows(CONVERSION_COUNTS_QUERY).values
    groups = {
        "head": [item for item, *_ in ranking[:20]],
        "sparse": [item for item, *counts in ranking[300:700:20] if min(counts) >= MIN_CONVERSIONS_PER_SPLIT],
    }
    for item in groups["head"] + groups["sparse"]:
        store.add_campaign(item, event_type="purchase", items=[item])
    return groups


def compare_recipes(store: Store, groups: dict[str, list[str]], recipes: list[str], shuffle_labels: bool) -> None:
    rows = []
    for recipe in recipes:
        results = store.train(recipe=recipe, dry_run=True, shuffle_labels=shuffle_labels)
        row: dict[str, object] = {"recipe": recipe}
        for name, items in groups.items():
            group_results = [result for result in results if result.campaign in items]
            row[f"{name} ({len(group_results)})"] = compute_weighted_auc(group_results, "auc_active")
            row[f"{name}, lapsed users too"] = compute_weighted_auc(group_results)
        rows.append(row)
    print_records(rows, "table")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", action="append", choices=RECIPES, help="default: all")
    parser.add_argument("--shuffle-labels", action="store_true")
    parser.add_argument("--study", action="store_true", help="run the paper's experiments instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        store = tbstore.connect(Path(directory) / "store")
        try:
            groups = prepare_store(store, Path(os.environ.get("TBSTORE_DATA", "../shared/data")))
            if arguments.study:
                print_records(list(map(vars, store.study())), "table")
            else:
                compare_recipes(store, groups, arguments.recipe or list(RECIPES), arguments.shuffle_labels)
        finally:
            store.stop()


if __name__ == "__main__":
    main()
