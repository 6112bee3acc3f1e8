"""Compares a nightly model with one that also reads real-time views, on simulated data.

Both are trained before the test days are loaded, and then score the same (user, moment) examples on request.

    python -m benchmarks.realtime_quality
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

import tbstore
from tbstore.db.embedded.server import EmbeddedServer
from tbstore.simulate.shop import Simulation, simulate_days
from tbstore.store import Store
from tbstore.targeting.models.live_scoring import load_current_model, score_past_times

TRAINING_DAYS = 98
TEST_DAYS = 14
SIMULATION = Simulation(users=3000, days=TRAINING_DAYS + TEST_DAYS + 7, keywords=False)
WINDOW_DAYS = (1, 7)
SAMPLE_SIZES = {True: 1000, False: 2000}  # By label. The metrics are corrected for the sampling.
VIEWS_BY_MODEL = {"nightly": "none", "real-time": "live"}
DEFINITIONS = """
[views.live]
realtime = true

[views.live.features]
views = { event_type = "view", function = "count", windows = ["30m", "6h"] }
carts = { event_type = "cart", function = "count", windows = ["30m", "6h"] }
purchases = { event_type = "purchase", function = "count", windows = ["30m", "6h"] }
seconds_since_event = { function = "seconds_since_last" }
seconds_since_cart = { event_type = "cart", function = "seconds_since_last" }
"""


def build_moments(events: pd.DataFrame, start: pd.Timestamp, rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    """Return each kind of moment on the test days, as the columns user_id and time."""
    days = pd.date_range(start, periods=TEST_DAYS)
    active = events.loc[events["time"].dt.floor("D").isin(days), ["user_id", "time"]]
    first_times = events.groupby("user_id")["time"].min()
    midnights = pd.concat(pd.DataFrame({"user_id": first_times.index[first_times < day], "time": day}) for day in days)

    def delay_moments(moments: pd.DataFrame, max_seconds: int) -> pd.DataFrame:
        delays = pd.to_timedelta(rng.integers(1, max_seconds, len(moments)), "s")
        return moments.assign(time=moments["time"] + delays)

    return {
        "within 10 minutes after an event": delay_moments(active, 600),
        "any time of day": delay_moments(midnights, 86_400),
        "midnight": midnights,
    }


def sample_examples(moments: pd.DataFrame, events: pd.DataFrame, window_days: int) -> pd.DataFrame:
    """Return a weighted sample of `moments`, labelled by whether a purchase follows within the window."""
    purchases = events.loc[events["event_type"] == "purchase", ["user_id", "time"]].assign(is_purchase=True)
    moments = moments.astype({"time": purchases["time"].dtype}).sort_values("time", kind="stable")
    window = pd.Timedelta(days=window_days, seconds=-1)
    examples = pd.merge_asof(moments, purchases, on="time", by="user_id", direction="forward", tolerance=window)
    examples["label"] = examples["is_purchase"].notna()
    samples = []
    for label, size in SAMPLE_SIZES.items():
        population = examples[examples["label"] == label]
        sample = population.sample(min(size, len(population)), random_state=0)
        samples.append(sample.assign(weight=len(population) / len(sample)))
    return pd.concat(samples, ignore_index=True)


def evaluate_model(store: Store, campaign: str, examples: pd.DataFrame) -> dict[str, float]:
    model = load_current_model(store.url, campaign)
    with store.database.open_snapshot() as snapshot:
        rows = score_past_times(snapshot, model, examples["user_id"].tolist(), examples["time"])
    scores = [row.score for row in rows if row]
    labels, weights = examples["label"], examples["weight"]
    return {
        "auc": roc_auc_score(labels, scores, sample_weight=weights),
        "average_precision": average_precision_score(labels, scores, sample_weight=weights),
        "mean_score": np.average(scores, weights=weights),
        "conversion_rate": np.average(labels, weights=weights),
    }


def compare_models(store: Store, definitions_path: Path) -> pd.DataFrame:
    events = pd.concat(table.to_pandas() for _, table in simulate_days(SIMULATION))
    events["time"] = events["time"].dt.tz_localize("UTC").dt.as_unit("ns")
    test_start = pd.Timestamp(SIMULATION.start, tz="UTC") + pd.Timedelta(days=TRAINING_DAYS)
    store.load(events[events["time"] < test_start], keep_events=True)
    definitions_path.write_text(DEFINITIONS)
    store.apply_definitions(definitions_path)
    store.refresh(test_start.date())
    for window_days in WINDOW_DAYS:
        for model_name, views in VIEWS_BY_MODEL.items():
            campaign = store.add_campaign(f"{model_name}-{window_days}", event_type="purchase", window_days=window_days)
            store.train(campaign.name, views=views)
    store.load(events[events["time"] >= test_start], keep_events=True)
    store.refresh((test_start + pd.Timedelta(days=TEST_DAYS)).date())

    records = []
    for kind, moments in build_moments(events, test_start, np.random.default_rng(0)).items():
        for window_days in WINDOW_DAYS:
            examples = sample_examples(moments, events, window_days)
            for model_name in VIEWS_BY_MODEL:
                metrics = evaluate_model(store, f"{model_name}-{window_days}", examples)
                records.append({"moments": kind, "window_days": window_days, "model": model_name} | metrics)
    return pd.DataFrame(records)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)  # Under root, the server runs as another user.
        server = EmbeddedServer(Path(directory, "store"))
        try:
            results = compare_models(tbstore.connect(server.directory), Path(directory, "views.toml"))
        finally:
            server.stop()
    print(results.round(3).to_string(index=False))
