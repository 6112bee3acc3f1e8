"""The model variants that each experiment compares."""

from dataclasses import replace
from typing import NamedTuple

from tbstore.features.formulas import Parameters
from tbstore.targeting.models.paper import BEST_MIX

# A mix is a combination of techniques.
Mix = tuple[str, ...]

FREQUENCY = ("frequency",)
LONG_RELATIVE_MIX = ("frequency", "rel_long")
RECENCY_MIX = ("frequency", "recency", "intensity")

MIXES_BY_EXPERIMENT: dict[str, list[Mix]] = {
    "techniques": [
        ("intensity",),
        *(("frequency", technique) for technique in ("recency", "abs_long", "abs_short", "rel_short", "rel_long")),
    ],
    "mixes": [("frequency", "intensity"), RECENCY_MIX, (*RECENCY_MIX, "abs_long", "abs_short"), BEST_MIX],
    "sparse": [LONG_RELATIVE_MIX],
    "campaigns": [("intensity",), LONG_RELATIVE_MIX, BEST_MIX],
}
DECAYS = (1.02, 1.05, 1.1, 1.15, 1.25, 1.5)
PERIOD_DAYS = (7, 14, 28)
SHORTER_HISTORY_DAYS = (7, 14, 28)


class Variant(NamedTuple):
    techniques: Mix
    normalise: bool
    parameters: Parameters


class Comparison(NamedTuple):
    name: str
    variant: Variant
    baseline: Variant


def build_shares_variants(store_parameters: Parameters) -> list[Variant]:
    """Return the variants whose columns the experiment "shares" counts."""
    return [Variant(BEST_MIX, normalise, store_parameters) for normalise in (True, False)]


def build_comparisons(experiment: str, store_parameters: Parameters) -> list[Comparison]:
    """Return the comparisons of `experiment`, with and without L2 normalization.

    The baseline is frequency only, except in "shorter", where it is the same mix with the store's history window.
    """
    comparisons = []
    for normalise in (True, False):
        for name, mix, parameters in _list_trials(experiment, store_parameters):
            baseline = Variant(mix if experiment == "shorter" else FREQUENCY, normalise, store_parameters)
            comparisons.append(Comparison(name, Variant(mix, normalise, parameters), baseline))
    return comparisons


def _list_trials(experiment: str, defaults: Parameters) -> list[tuple[str, Mix, Parameters]]:
    """Return the name, the techniques and the feature parameters of each variant. The report parses the names."""
    if experiment == "decay":
        return [(f"intensity, decay {decay}", ("intensity",), replace(defaults, decay=decay)) for decay in DECAYS]
    if experiment == "period":
        return [
            (f"frequency + {technique}, period {days}", ("frequency", technique), replace(defaults, period_days=days))
            for technique in ("rel_long", "rel_short")
            for days in PERIOD_DAYS
            if 2 * days <= defaults.history_days
        ]
    if experiment == "shorter":
        return [
            (f"{label}, history {days}", mix, Parameters(defaults.decay, min(defaults.period_days, days // 2), days))
            for label, mix in (("frequency", FREQUENCY), ("best mix", BEST_MIX))
            for days in SHORTER_HISTORY_DAYS
            if days < defaults.history_days
        ]
    return [(" + ".join(mix), mix, defaults) for mix in MIXES_BY_EXPERIMENT.get(experiment, [])]
