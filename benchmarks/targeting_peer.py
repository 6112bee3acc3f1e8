"""Compare the default propensity model with window features and LightGBM: python -m benchmarks.targeting_peer.

Both sides use the cut-offs, campaigns and test days of docs/results.md, on Online Retail. The peer's hyperparameters
are selected on the validation cut-offs only.
"""

import argparse
import os
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import ParameterSampler

import tbstore

CUTOFF_COUNT = 30
FIRST_VALIDATION_CUTOFF = 13
FIRST_TEST_CUTOFF = 19
LABEL_WINDOW_DAYS = 7
ACTIVE_WINDOW_DAYS = 56
MIN_CONVERSIONS_PER_SPLIT = 10

FEATURE_WINDOW_DAYS = (7, 14, 28, 56, 112, 365)
NON_FEATURE_COLUMNS = ["user_id", "cutoff_index", "label", "weight"]
NEGATIVE_SAMPLE_RATE = 0.05
TRIAL_COUNT = 20
MAX_TREE_COUNT = 1000
EARLY_STOPPING_ROUNDS = 30
FIXED_PARAMETERS = {"objective": "binary", "learning_rate": 0.05, "bagging_freq": 1, "max_bin": 63, "verbosity": -1}
SEARCH_SPACE = {
    "num_leaves": [4, 8, 16, 32],
    "min_data_in_leaf": [20, 100, 300, 1000],
    "lambda_l2": [1, 30, 300],
    "feature_fraction": [0.2, 0.4, 0.8],
    "bagging_fraction": [0.7, 1.0],
    "extra_trees": [False, True],
}
# Whether the model sees the item id as a categorical feature. The search selects this too.
ITEM_ID_OPTION = "use_item_id"


def load_purchases(store: tbstore.Store, data_directory: Path) -> pd.DataFrame:
    """Load and publish the purchases. Return a row for each user, item and day."""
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
    return store.sql("SELECT user_id, item, day, events, value FROM tb.daily_counts ORDER BY 1, 2, 3")


def select_history(purchases: pd.DataFrame, cutoff: pd.Timestamp) -> pd.DataFrame:
    """Return the purchases before `cutoff`, with their `age` in days."""
    history = purchases[purchases["day"] < cutoff]
    return history.assign(age=(cutoff - history["day"]).dt.days)


def select_conversions(purchases: pd.DataFrame, cutoff: pd.Timestamp) -> pd.DataFrame:
    """Return the distinct (user_id, item) rows with a purchase in the label window that starts on `cutoff`."""
    in_window = (purchases["day"] - cutoff).dt.days.between(0, LABEL_WINDOW_DAYS - 1)
    return purchases.loc[in_window, ["user_id", "item"]].drop_duplicates()


def select_campaigns(purchases: pd.DataFrame, cutoffs: pd.DatetimeIndex) -> dict[str, list[str]]:
    """Return the items of the head and sparse campaigns, ranked by the conversions of active users."""
    parts = []
    for cutoff_index, cutoff in enumerate(cutoffs):
        history = select_history(purchases, cutoff)
        active_users = history.loc[history["age"] <= ACTIVE_WINDOW_DAYS, "user_id"]
        conversions = select_conversions(purchases, cutoff)
        conversions = conversions[conversions["user_id"].isin(active_users)]
        parts.append(conversions.assign(is_test=cutoff_index >= FIRST_TEST_CUTOFF))
    counts = pd.concat(parts).groupby(["item", "is_test"]).size().unstack(fill_value=0)
    ranked_items = counts.sum(axis="columns").sort_values(ascending=False, kind="stable").index
    return {
        "head": list(ranked_items[:20]),
        "sparse": [item for item in ranked_items[300:700:20] if counts.loc[item].min() >= MIN_CONVERSIONS_PER_SPLIT],
    }


def compute_window_features(history: pd.DataFrame, keys: list[str], prefix: str) -> pd.DataFrame:
    """Return counts, spend and recency for each value of `keys`. A visit is one user's purchases on one day."""
    visit_keys = list(dict.fromkeys([*keys, "user_id", "age"]))
    visits = history.groupby(visit_keys, as_index=False)[["events", "value"]].sum()
    features = visits.groupby(keys)["age"].agg(days_since_last="min", days_since_first="max", visits_all="size")
    for window_days in FEATURE_WINDOW_DAYS:
        in_window = visits[visits["age"] <= window_days].groupby(keys)
        totals = in_window.agg(visits=("age", "size"), lines=("events", "sum"), spend=("value", "sum"))
        features = features.join(totals.add_suffix(f"_{window_days}d").reindex(features.index, fill_value=0))
    active_span = features["days_since_first"] - features["days_since_last"]
    features["mean_gap"] = active_span / (features["visits_all"] - 1)
    features["recency_over_gap"] = features["days_since_last"] / features["mean_gap"].clip(lower=1)
    features["visits_per_day"] = features["visits_all"] / features["days_since_first"]
    features["spend_per_visit"] = features["spend_365d"] / features["visits_365d"]
    features["trend"] = (features["visits_28d"] + 1) / (features["visits_112d"] + 4)
    return features.add_prefix(f"{prefix}_").astype("float32")


def build_examples(purchases: pd.DataFrame, items: list[str], cutoff: pd.Timestamp) -> pd.DataFrame:
    """Return a labelled row for each of `items` and each user seen before `cutoff`, with features as of `cutoff`."""
    history = select_history(purchases, cutoff)
    item_history = history[history["item"].isin(items)]
    user_features = compute_window_features(history, ["user_id"], "user")
    user_features["user_distinct_items"] = history.groupby("user_id")["item"].nunique()
    user_features["user_lines_per_visit"] = user_features["user_lines_365d"] / user_features["user_visits_365d"]
    item_features = compute_window_features(item_history, ["item"], "item")
    item_features["item_repeat_rate"] = (
        item_features["item_visits_all"] / item_history.groupby("item")["user_id"].nunique()
    )
    pair_features = compute_window_features(item_history, ["user_id", "item"], "pair")

    pairs = pd.MultiIndex.from_product([user_features.index, items], names=["user_id", "item"])
    examples = pair_features.reindex(pairs).reset_index().join(user_features, "user_id").join(item_features, "item")
    examples["pair_share_of_visits"] = examples["pair_visits_all"] / examples["user_visits_all"]
    examples["pair_share_of_spend"] = examples["pair_spend_365d"] / examples["user_spend_365d"].clip(lower=1)
    examples["item"] = pd.Categorical(examples["item"], items)
    examples["label"] = pairs.isin(pd.MultiIndex.from_frame(select_conversions(purchases, cutoff)))
    return examples


def downsample_negatives(examples: pd.DataFrame, generator: np.random.Generator) -> pd.DataFrame:
    """Return all positives and a sample of the negatives, each with its inverse sampling rate as `weight`."""
    sample_rates = np.where(examples["label"], 1, NEGATIVE_SAMPLE_RATE)  # (n_examples,)
    return examples.assign(weight=1 / sample_rates)[generator.random(len(examples)) < sample_rates]


def compute_campaign_aucs(scored: pd.DataFrame) -> pd.DataFrame:
    """Return each item's `auc` and `conversions`, from rows with `item`, `label`, `score` and `weight`."""
    records = {}
    for item, rows in scored.groupby("item", observed=True):
        if rows["label"].any():
            auc = roc_auc_score(rows["label"], rows["score"], sample_weight=rows["weight"])
            records[item] = {"auc": auc, "conversions": rows["label"].sum()}
    return pd.DataFrame.from_dict(records, orient="index")


def compute_weighted_auc(campaign_aucs: pd.DataFrame) -> float:
    return float(np.average(campaign_aucs["auc"], weights=campaign_aucs["conversions"]))


def train_peer(examples: pd.DataFrame, seed: int) -> lightgbm.Booster:
    """Select hyperparameters by random search on the validation cut-offs, then fit all of `examples`."""
    is_validation = examples["cutoff_index"] >= FIRST_VALIDATION_CUTOFF
    training = examples[~is_validation]
    validation = examples[is_validation]
    trials = []
    for parameters in ParameterSampler(SEARCH_SPACE | {ITEM_ID_OPTION: [False, True]}, TRIAL_COUNT, random_state=seed):
        excluded_columns = NON_FEATURE_COLUMNS if parameters.pop(ITEM_ID_OPTION) else [*NON_FEATURE_COLUMNS, "item"]
        columns = examples.columns.drop(excluded_columns)
        parameters |= FIXED_PARAMETERS | {"seed": seed}
        booster = lightgbm.train(
            parameters,
            lightgbm.Dataset(training[columns], training["label"]),
            MAX_TREE_COUNT,
            valid_sets=[lightgbm.Dataset(validation[columns], validation["label"])],
            callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
        )
        scored = validation.assign(score=booster.predict(validation[columns]))
        trials.append(
            (compute_weighted_auc(compute_campaign_aucs(scored)), parameters, columns, booster.best_iteration)
        )
    validation_auc, parameters, columns, tree_count = max(trials, key=lambda trial: trial[0])
    print(f"Peer: validation AUC {validation_auc:.3f} with {len(columns)} features, {tree_count} trees, {parameters}")
    return lightgbm.train(parameters, lightgbm.Dataset(examples[columns], examples["label"]), tree_count)


def evaluate_peer(
    purchases: pd.DataFrame, items: list[str], cutoffs: pd.DatetimeIndex, seed: int
) -> dict[str, pd.DataFrame]:
    """Return each campaign's test AUC and conversions, over active users and over all users."""
    generator = np.random.default_rng(seed)
    training_parts = [
        downsample_negatives(build_examples(purchases, items, cutoff), generator).assign(cutoff_index=cutoff_index)
        for cutoff_index, cutoff in enumerate(cutoffs[:FIRST_TEST_CUTOFF])
    ]
    booster = train_peer(pd.concat(training_parts), seed)
    test_parts = []
    for cutoff in cutoffs[FIRST_TEST_CUTOFF:]:
        examples = build_examples(purchases, items, cutoff)
        scores = booster.predict(examples[booster.feature_name()])  # (n_examples,)
        test_parts.append(examples[["item", "label", "user_days_since_last"]].assign(score=scores, weight=1))
    scored = pd.concat(test_parts)
    return {
        "active": compute_campaign_aucs(scored[scored["user_days_since_last"] <= ACTIVE_WINDOW_DAYS]),
        "all": compute_campaign_aucs(scored),
    }


def evaluate_default_model(store: tbstore.Store, items: list[str], seed: int) -> dict[str, pd.DataFrame]:
    """Return the same tables as `evaluate_peer`, for the default recipe."""
    for item in items:
        store.add_campaign(item, event_type="purchase", items=[item])
    results = store.train(items, seed=seed, dry_run=True)
    names = [result.campaign for result in results]
    columns = ["auc", "conversions"]
    return {
        "active": pd.DataFrame([(r.auc_active, r.active_test_conversions) for r in results], names, columns),
        "all": pd.DataFrame([(r.auc, r.test_conversions) for r in results], names, columns),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for both sides' sampling, and for the peer's search")
    seed = parser.parse_args().seed
    with tempfile.TemporaryDirectory() as directory:
        store = tbstore.connect(Path(directory) / "store")
        try:
            purchases = load_purchases(store, Path(os.environ.get("TBSTORE_DATA", "../shared/data")))
            last_cutoff = purchases["day"].max() - pd.Timedelta(days=LABEL_WINDOW_DAYS - 1)
            cutoffs = pd.date_range(end=last_cutoff, periods=CUTOFF_COUNT, freq=f"{LABEL_WINDOW_DAYS}D")
            items_by_group = select_campaigns(purchases, cutoffs)
            items = items_by_group["head"] + items_by_group["sparse"]
            default_aucs = evaluate_default_model(store, items, seed)
        finally:
            store.stop()
    peer_aucs = evaluate_peer(purchases, items, cutoffs, seed)

    rows = []
    for users in ("active", "all"):
        for group, group_items in items_by_group.items():
            default = default_aucs[users].loc[group_items]
            peer = peer_aucs[users].loc[group_items]
            if (default["conversions"] != peer["conversions"]).any():
                raise SystemExit(f"The two sides count different test conversions for group={group}, users={users}.")
            rows.append(
                {
                    "users": users,
                    "group": group,
                    "campaigns": len(group_items),
                    "tbstore": compute_weighted_auc(default),
                    "lightgbm": compute_weighted_auc(peer),
                    "tbstore_wins": (default["auc"] > peer["auc"]).sum(),
                }
            )
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4f}".format))


if __name__ == "__main__":
    main()
