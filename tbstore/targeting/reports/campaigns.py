"""The report's sections on campaigns."""

from collections.abc import Sequence
from typing import Any

from tbstore.db.connection import Connection
from tbstore.db.queries.targeting.campaigns import read_active_model_summaries, read_untrained_names
from tbstore.learning.metrics import CURVE_SHARES
from tbstore.reports.charts import Bar, BarChart, LineChart, Section, Series, Table
from tbstore.targeting.datasets.input_ids import find_input_item, format_input_label
from tbstore.utils.progress import format_count

# The name and version of a stored model, merged with its settings and metrics. It has no "auc" if it is untested.
ModelSummary = dict[str, Any]

MAX_EXPANDED_SECTIONS = 6
MAX_LISTED_ITEMS = 3
BASELINE_LABEL = "Recency and frequency"
TOP_DECILE_INDEX = int(abs(CURVE_SHARES - 0.1).argmin())
FIRST_LIFT_INDEX = 2  # Lift is undefined at a share of 0, and noisy below 1%.
RECIPE_LABELS = {
    "blend": "Pooled trees and regression",
    "pooled": "Pooled trees",
    "logistic": "Logistic regression",
    "paper": "Linear SVM",
    "paper-frequency": "Linear SVM on frequency",
    "recency-frequency": BASELINE_LABEL,
}
METHOD_DESCRIPTION = (
    "Every figure comes from examples that the model had not seen. AUC is the chance that a user who converts "
    "is ranked above one who does not: 0.5 is a coin toss. Lift is the conversion rate of the top users over that "
    "of all users. The baseline ranks users by how recently and how often they converted and visited."
)


def read_trained_campaigns(connection: Connection) -> list[ModelSummary]:
    """Return a summary of each campaign's active model, by descending conversion count."""
    return [row | row["settings"] | row["metrics"] for row in read_active_model_summaries(connection)]


def build_highlights(models: Sequence[ModelSummary]) -> dict[str, str]:
    """Return the headline metrics by label, each a mean weighted by test conversions."""
    tested = [model for model in models if "auc" in model]
    if not tested:
        return {}
    weights = [model["test_conversions"] for model in tested]

    def compute_mean(values: Sequence[float]) -> float:
        return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)

    return {
        "Campaigns": f"{len(models):,}",
        "Conversions from the top 10%": f"{compute_mean([_get_top_decile_gain(model) for model in tested]):.0%}",
        "Weighted AUC": f"{compute_mean([model['auc'] for model in tested]):.3f}",
        "AUC of recency and frequency": f"{compute_mean([model['baseline_auc'] for model in tested]):.3f}",
    }


def build_campaign_sections(connection: Connection, models: Sequence[ModelSummary]) -> list[Section]:
    """Return an overview, followed by a section for each of `models`."""
    if not models:
        return []
    item_labels = _read_item_labels(connection, models)
    table = Table(
        ["Campaign", "Model", "Test conversions", "AUC", "95% interval", "Baseline AUC", "Lift in the top 10%"],
        [_build_overview_row(model, item_labels) for model in models],
        text_columns=2,
    )
    untrained_names = read_untrained_names(connection)
    notes = [f"Not trained: {', '.join(untrained_names)}."] if untrained_names else []
    sections = [Section("Overview", [table, *notes, METHOD_DESCRIPTION])]
    for index, model in enumerate(models):
        sections.append(_build_model_section(model, item_labels, is_collapsed=index >= MAX_EXPANDED_SECTIONS))
    return sections


def _read_item_labels(connection: Connection, models: Sequence[ModelSummary]) -> dict[str, str]:
    """Return a label for each item that the report mentions, with the item's name if the catalogue has one."""
    items: set[str] = set()
    for model in models:
        items.update(model["campaign"]["items"][:MAX_LISTED_ITEMS], model.get("related_items", []))
        items.update(filter(None, (find_input_item(input_id) for input_id, _ in model["strongest"])))
    labels = {item: item for item in items}
    for item, name in connection.execute("SELECT item, name FROM tb.items WHERE item = ANY(%s)", [list(items)]):
        if name and name != item:
            labels[item] = f"{name} ({item})"
    return labels


def _get_top_decile_gain(model: ModelSummary) -> float:
    return model["curves"]["gains"][TOP_DECILE_INDEX]


def _format_title(model: ModelSummary, item_labels: dict[str, str]) -> str:
    is_named_after_item = model["campaign"]["items"] == [model["name"]]
    return item_labels[model["name"]] if is_named_after_item else model["name"]


def _build_overview_row(model: ModelSummary, item_labels: dict[str, str]) -> list[str]:
    cells = [_format_title(model, item_labels), RECIPE_LABELS[model["recipe"]], f"{model['test_conversions']:,}"]
    if "auc" not in model:
        return cells + ["-"] * 4
    interval = "{:.3f} to {:.3f}".format(*model["auc_interval"])
    lift = _get_top_decile_gain(model) / CURVE_SHARES[TOP_DECILE_INDEX]
    return [*cells, f"{model['auc']:.3f}", interval, f"{model['baseline_auc']:.3f}", f"{lift:.1f}x"]


def _describe_model(model: ModelSummary, item_labels: dict[str, str]) -> str:
    campaign = model["campaign"]
    items = campaign["items"]
    target = ", ".join(item_labels[item] for item in items[:MAX_LISTED_ITEMS]) or campaign["category"] or "any item"
    if len(items) > MAX_LISTED_ITEMS:
        target += f" or {len(items) - MAX_LISTED_ITEMS:,} others"
    exposure = f" of the event “{campaign['exposure_type']}”" if campaign["exposure_type"] else ""
    window = format_count(campaign["window_days"], "day")
    return (
        f"Predicts the event “{campaign['event_type']}” on {target} within {window}{exposure}. "
        f"{RECIPE_LABELS[model['recipe']]}, version {model['version']}, from the days before {model['trained_before']}."
    )


def _describe_test(model: ModelSummary) -> str:
    if "auc" not in model:
        return f"{model['caveat'].capitalize()}."
    test_set = f"the days from {model['first_test_cutoff']}" if model["split"] == "time" else "a random 34% of users"
    low, high = model["gain_interval"]
    comparison = "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
    return (
        f"Tested on {test_set}, its top 10% of users made {_get_top_decile_gain(model):.0%} of "
        f"{format_count(model['test_conversions'], 'conversion')}. Its AUC of {model['auc']:.3f} is {comparison} the "
        f"baseline's {model['baseline_auc']:.3f} (difference {low:+.3f} to {high:+.3f}, at 95%)."
    )


def _build_curve_charts(model: ModelSummary) -> list[LineChart]:
    shares = CURVE_SHARES.tolist()
    gain_series = []
    lift_series = []
    roc_series = []
    calibration_series = []
    for name, curves in [("Model", model["curves"]), (BASELINE_LABEL, model["baseline_curves"])]:
        lifts = [curves["gains"][index] / shares[index] for index in range(FIRST_LIFT_INDEX, len(shares))]
        gain_series.append(Series(name, shares, curves["gains"]))
        lift_series.append(Series(name, shares[FIRST_LIFT_INDEX:], lifts))
        roc_series.append(Series(name, shares, curves["roc"]))
        calibration_series.append(Series(name, curves["predicted"], curves["observed"]))

    max_rate = max(max(*series.x, *series.y) for series in calibration_series)
    diagonal = Series("Random", [0, 1], [0, 1], is_reference=True)
    gain_series.append(diagonal)
    lift_series.append(Series("Random", [0, 1], [1, 1], is_reference=True))
    roc_series.append(diagonal)
    calibration_series.append(Series("Exact", [0, max_rate], [0, max_rate], is_reference=True))
    return [
        LineChart("Gains", "Users targeted", "Conversions reached", gain_series, x_percent=True, y_percent=True),
        LineChart("Lift", "Users targeted", "Times the average rate", lift_series, x_percent=True),
        LineChart("ROC", "Non-converters targeted", "Converters targeted", roc_series, x_percent=True, y_percent=True),
        LineChart("Calibration", "Predicted rate", "Observed rate", calibration_series, x_percent=True, y_percent=True),
    ]


def _build_model_section(model: ModelSummary, item_labels: dict[str, str], *, is_collapsed: bool) -> Section:
    parts: list[str | LineChart | BarChart | Table] = [f"{_describe_model(model, item_labels)} {_describe_test(model)}"]
    if "auc" in model:
        parts += _build_curve_charts(model)
    if model["strongest"]:
        bars = [
            Bar(format_input_label(input_id, item_labels.__getitem__), importance)
            for input_id, importance in model["strongest"]
        ]
        parts.append(BarChart("Strongest features: how far each sets converters apart, in log-odds", bars, ".2f"))
    if model.get("related_items"):
        parts.append(f"Most closely related items: {', '.join(item_labels[item] for item in model['related_items'])}.")
    return Section(_format_title(model, item_labels), parts, is_collapsed)
