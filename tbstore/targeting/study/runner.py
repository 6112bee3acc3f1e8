"""Runs the requested experiments, and aggregates their trials into stored findings."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise

import numpy as np

from tbstore.db.connection import Connection
from tbstore.db.queries.targeting.studies import count_users_by_history_span, insert_study
from tbstore.errors import TrainingError
from tbstore.features.formulas import Parameters
from tbstore.learning.metrics import Estimate, compute_weighted_mean
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.cutoffs import TrainingPeriod, read_training_period
from tbstore.targeting.formatting import format_repr
from tbstore.targeting.models.paper import PaperRecipe
from tbstore.targeting.options import EXPERIMENTS, SplitMethod, validate_split_method
from tbstore.targeting.study.experiments import Comparison, build_comparisons, build_shares_variants
from tbstore.targeting.study.trials import TrialResult, TrialResults, run_trials

CONVERSION_COUNT_RANGES = {
    "under 100 conversions": (0, 100),
    "100 to 999 conversions": (100, 1000),
    "1,000 or more": (1000, np.inf),
}
HISTORY_SPAN_EDGES = (1, 2, 4, 8, 15, 29, 57)


@dataclass(frozen=True, repr=False)
class Finding:
    """One row of a study. `pandas.DataFrame(findings)` makes a table of a list of them.

    The fields from `baseline` on are None in the experiments "shares" and "histories".

    Attributes:
        experiment: The experiment's name.
        campaigns: The campaigns that the row covers: "all", a campaign's name, or a range of conversion counts.
        variant: The techniques and parameters. In "shares" a feature, and in "histories" a range of days.
        normalised: Whether the features were L2-normalized. None in "histories".
        value: The test AUC, weighted over campaigns. In "shares" a share of columns, and in "histories" of users.
        baseline: The baseline's weighted test AUC.
        change: `(value - baseline) / baseline`.
        low: The lower bound of a 95% confidence interval for `change`, Bonferroni-corrected over the experiment.
        high: Its upper bound.
        verdict: "better", "worse", or "no clear difference" if the interval contains 0.
    """

    experiment: str
    campaigns: str
    variant: str
    normalised: bool | None
    value: float
    baseline: float | None = None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: str | None = None

    def __repr__(self) -> str:
        return format_repr(self, "experiment", "campaigns", "variant", "normalised", "value", "change", "verdict")


def run_study(
    connection: Connection,
    campaigns: Sequence[Campaign],
    experiments: str | Sequence[str],
    split_method: SplitMethod,
    seed: int,
) -> list[Finding]:
    """Run `experiments`, or all if it is empty, and store and return the findings."""
    experiments = _parse_experiments(experiments)
    validate_split_method(split_method)
    period = read_training_period(connection, campaigns)
    comparisons_by_experiment = {name: build_comparisons(name, period.parameters) for name in experiments}
    variants = []
    for comparisons in comparisons_by_experiment.values():
        for comparison in comparisons:
            variants += [comparison.baseline, comparison.variant]
    if "shares" in experiments:
        variants += build_shares_variants(period.parameters)
    results = run_trials(connection, campaigns, variants, period, split_method, seed)

    findings: list[Finding] = []
    for name, comparisons in comparisons_by_experiment.items():
        if name == "shares":
            findings += _compute_column_shares(results, period.parameters)
        elif name == "histories":
            findings += _compute_history_shares(connection, period)
        elif comparisons:
            findings += _compare_variants(name, comparisons, results)
    settings = {"split": split_method, "seed": seed, "before": str(period.end), **asdict(period.parameters)}
    insert_study(connection, settings, list(map(asdict, findings)))
    return findings


def _parse_experiments(experiments: str | Sequence[str]) -> list[str]:
    requested = {experiments} if isinstance(experiments, str) else set(experiments)
    unknown = requested - set(EXPERIMENTS)
    if unknown:
        raise TrainingError(f"There is no experiment {min(unknown)!r}. Choose from {', '.join(EXPERIMENTS)}.")
    return [name for name in EXPERIMENTS if name in requested or not requested]


def _group_campaign_names(experiment: str, results: dict[str, TrialResult]) -> dict[str, list[str]]:
    """Return the campaign names that each finding covers, by the finding's `campaigns` label."""
    if experiment == "campaigns":
        return {name: [name] for name in results}
    if experiment != "sparse":
        return {"all": list(results)}
    groups = {
        label: [name for name, result in results.items() if low <= result.conversion_count < high]
        for label, (low, high) in CONVERSION_COUNT_RANGES.items()
    }
    return {label: names for label, names in groups.items() if names}


def _compute_mean_auc(results: dict[str, TrialResult], names: Sequence[str]) -> Estimate:
    selected = [results[name] for name in names]
    return compute_weighted_mean([r.auc for r in selected], [r.test_positive_weight for r in selected])


def _compare_variants(experiment: str, comparisons: Sequence[Comparison], results: TrialResults) -> Iterator[Finding]:
    groups = _group_campaign_names(experiment, results[comparisons[0].baseline])
    for label, names in groups.items():
        for comparison in comparisons:
            baseline_auc = _compute_mean_auc(results[comparison.baseline], names)
            auc = _compute_mean_auc(results[comparison.variant], names)
            difference = auc - baseline_auc
            low, high = difference.compute_interval(comparison_count=len(comparisons) * len(groups))
            denominator = max(baseline_auc.value, 1e-9)
            yield Finding(
                experiment=experiment,
                campaigns=label,
                variant=comparison.name,
                normalised=comparison.variant.normalise,
                value=auc.value,
                baseline=baseline_auc.value,
                change=difference.value / denominator,
                low=float(low / denominator),
                high=float(high / denominator),
                verdict="better" if low > 0 else "worse" if high < 0 else "no clear difference",
            )


def _compute_column_shares(results: TrialResults, parameters: Parameters) -> Iterator[Finding]:
    """Yield each feature's share of the nonzero weights: over all campaigns, and then in each."""
    for variant in build_shares_variants(parameters):
        features = PaperRecipe(techniques=variant.techniques).features
        counts_by_campaign = {
            name: [result.column_counts.get(feature, 0) for feature in features]
            for name, result in results[variant].items()
        }
        overall_counts = np.sum(list(counts_by_campaign.values()), axis=0)  # (n_features,)
        for label, counts in [("all", overall_counts), *counts_by_campaign.items()]:
            total = sum(counts)
            if not total:
                continue
            for feature, count in zip(features, counts, strict=True):
                yield Finding("shares", label, feature, variant.normalise, float(count / total))


def _compute_history_shares(connection: Connection, period: TrainingPeriod) -> Iterator[Finding]:
    """Yield the share of active users by the days from their first to their last event in the history window."""
    history_days = period.parameters.history_days
    user_counts = count_users_by_history_span(connection, period.end, history_days)
    active_count = sum(count for span, count in user_counts.items() if span)
    if not active_count:
        return
    edges = [edge for edge in HISTORY_SPAN_EDGES if edge <= history_days] + [history_days + 1]
    for low, high in pairwise(edges):
        label = "1 day" if high == 2 else f"{low} to {high - 1} days"
        user_count = sum(count for span, count in user_counts.items() if low <= span < high)
        yield Finding("histories", "all", label, None, user_count / active_count)
