"""The report's section on the study."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tbstore.db.connection import Connection
from tbstore.db.queries.targeting.studies import read_study_findings
from tbstore.reports.charts import Bar, BarChart, LineChart, Section, Series, Table

# The fields of a `Finding`.
StoredFinding = dict[str, Any]

NORMALIZATION_LABELS = {True: "L2 norm", False: "raw values"}
BAR_CHART_TITLES = {
    "techniques": "Each technique",
    "mixes": "Mixes of techniques",
    "sparse": "Long-term relative change, by the campaign's size",
}
# The title, x label and y label of each parameter sweep.
SWEEP_LABELS = {
    "decay": ("The decay factor", "Decay", "Change from frequency"),
    "period": ("The length of a period", "Days in a period", "Change from frequency"),
    "shorter": ("What a shorter history costs", "Days of history", "Change from the full history"),
}
INTRODUCTION = (
    "The experiments of Aly, Pandey, Josifovski and Punera, repeated on this store with their linear SVM. A change is "
    "in weighted AUC, relative to a model of frequency alone. Intervals hold at 95% for a whole experiment at once. "
    "Each is run on values scaled to an L2 norm of 1 for each user, as in the paper, and on raw values."
)


def build_study_sections(connection: Connection) -> list[Section]:
    """Return a section with the latest run of each experiment, or no section if there has been no study."""
    latest: dict[str, list[StoredFinding]] = {}
    for findings in read_study_findings(connection):
        latest |= _group_findings(findings, "experiment")
    if not latest:
        return []
    parts: list[str | LineChart | BarChart | Table] = [INTRODUCTION]
    for experiment, title in BAR_CHART_TITLES.items():
        label_field = "campaigns" if experiment == "sparse" else "variant"
        for normalization, findings in _group_by_normalization(latest.get(experiment, [])).items():
            bars = [Bar(row[label_field], row["change"], row["low"], row["high"]) for row in findings]
            parts.append(BarChart(f"{title}: change in AUC ({normalization})", bars, "+.1%"))
    for experiment, labels in SWEEP_LABELS.items():
        if experiment in latest:
            parts.append(_build_sweep_chart(latest[experiment], *labels))
    for normalization, findings in _group_by_normalization(latest.get("campaigns", [])).items():
        parts.append(_build_campaign_table(findings, normalization))
    overall_shares = [finding for finding in latest.get("shares", []) if finding["campaigns"] == "all"]
    for normalization, findings in _group_by_normalization(overall_shares).items():
        parts.append(_build_share_chart(f"Each feature's share of the models' columns ({normalization})", findings))
    if "histories" in latest:
        parts.append(_build_share_chart("Active users by the span of their history", latest["histories"]))
    return [Section("Study: does time matter?", parts)]


def _group_findings(findings: Sequence[StoredFinding], field: str) -> dict[Any, list[StoredFinding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[finding[field]].append(finding)
    return groups


def _group_by_normalization(findings: Sequence[StoredFinding]) -> dict[str, list[StoredFinding]]:
    return {NORMALIZATION_LABELS[key]: group for key, group in _group_findings(findings, "normalised").items()}


def _build_share_chart(title: str, findings: Sequence[StoredFinding]) -> BarChart:
    return BarChart(title, [Bar(finding["variant"], finding["value"]) for finding in findings], ".0%")


def _build_sweep_chart(findings: Sequence[StoredFinding], title: str, x_label: str, y_label: str) -> LineChart:
    """Plot variants with names such as "intensity, decay 1.1": the series before the comma, and x at the end."""
    points_by_series = defaultdict(list)
    for finding in findings:
        techniques = finding["variant"].split(",")[0]
        points_by_series[f"{techniques} ({NORMALIZATION_LABELS[finding['normalised']]})"].append(finding)
    series = []
    for name, points in points_by_series.items():
        x_values = [float(point["variant"].split()[-1]) for point in points]
        change, low, high = ([point[field] for point in points] for field in ("change", "low", "high"))
        series.append(Series(name, x_values, change, low, high))
    series.append(Series("No change", [min(series[0].x), max(series[0].x)], [0, 0], is_reference=True))
    return LineChart(title, x_label, y_label, series, y_percent=True, wide=True)


def _build_campaign_table(findings: Sequence[StoredFinding], normalization: str) -> Table:
    rows = []
    for name, group in _group_findings(findings, "campaigns").items():
        changes = [f"{row['change']:+.1%} ({row['low']:+.1%} to {row['high']:+.1%})" for row in group]
        rows.append([name, f"{group[0]['baseline']:.3f}", *changes])
    columns = ["Campaign", "AUC of frequency", *_group_findings(findings, "variant")]
    return Table(columns, rows, f"Campaign by campaign: change in AUC ({normalization})")
