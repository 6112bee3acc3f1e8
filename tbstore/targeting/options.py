"""The options of training and audience selection, and the result of training. It imports no heavy library."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tbstore.errors import TbstoreError, TrainingError
from tbstore.targeting.formatting import format_repr
from tbstore.utils.arguments import convert_scalar_fields

RECIPES = ("auto", "blend", "pooled", "logistic", "paper", "paper-frequency", "recency-frequency")
EXPERIMENTS = ("techniques", "mixes", "sparse", "decay", "period", "campaigns", "shares", "histories", "shorter")

SplitMethod = Literal["time", "users"]


def validate_split_method(split: str) -> None:
    if split not in ("time", "users"):
        raise TrainingError(f"split must be 'time' or 'users'; got {split!r}.")


@dataclass(frozen=True)
class TrainOptions:
    """The keyword parameters of `Store.train`, which are also the keys of [train] in tbstore.toml."""

    recipe: str = "auto"
    techniques: Sequence[str] | None = None
    normalise: bool | None = None
    top_k: int | None = None
    split: SplitMethod = "time"
    seed: int = 0
    shuffle_labels: bool = False
    dry_run: bool = False
    views: Sequence[str] | None = None

    def __post_init__(self) -> None:
        convert_scalar_fields(self, "top_k", "seed")
        if isinstance(self.techniques, str):
            object.__setattr__(self, "techniques", self.techniques.replace(",", " ").split())
        if self.views is not None:
            names = self.views.replace(",", " ").split() if isinstance(self.views, str) else list(self.views)
            object.__setattr__(self, "views", [] if names == ["none"] else names)

    @property
    def saves_models(self) -> bool:
        return not (self.dry_run or self.shuffle_labels)


@dataclass(frozen=True)
class AudienceOptions:
    """The keyword parameters of `Store.audience`."""

    top: int | None = None
    share: float | None = None
    threshold: float | None = None
    by: Literal["probability", "value"] = "probability"
    exclude_recent: int | None = None
    users: str | None = None
    holdout: float = 0.0
    where: str | None = None

    def __post_init__(self) -> None:
        convert_scalar_fields(self, "top", "exclude_recent")
        if not isinstance(self.users, str | None):
            raise TbstoreError(f"users must be a SQL query that has a user_id column; got {type(self.users).__name__}.")
        if not isinstance(self.where, str | None):
            raise TbstoreError(f"where must be a condition on user attributes; got {type(self.where).__name__}.")


@dataclass(frozen=True, repr=False)
class TrainResult:
    """The result of training one campaign. `pandas.DataFrame(results)` makes a table of a list of them.

    Each AUC is measured on the test examples with a model that was not fitted to them, and is None if the campaign
    was not trained or could not be tested.

    Attributes:
        campaign: The campaign's name.
        recipe: The recipe of the model. With "auto", the one that was selected.
        version: The version of the stored model. None in a dry run, or if the campaign was not trained.
        auc: The ROC AUC over all known users.
        auc_active: The ROC AUC over users with an event in the history window.
        baseline_auc: The ROC AUC of the "recency-frequency" recipe over all known users.
        conversions: Converting users, counted once for each window.
        test_conversions: Those in the test examples.
        active_test_conversions: Those in the test examples of users with an event in the history window.
        problem: Why the campaign was not trained, or None.
        caveat: Why the trained model may be unreliable, or None.
    """

    campaign: str
    recipe: str | None = None
    version: int | None = None
    auc: float | None = None
    auc_active: float | None = None
    baseline_auc: float | None = None
    conversions: int = 0
    test_conversions: int = 0
    active_test_conversions: int = 0
    problem: str | None = None
    caveat: str | None = None

    def __repr__(self) -> str:
        return format_repr(
            self, "campaign", "recipe", "version", "auc", "baseline_auc", "conversions", "problem", "caveat"
        )


def compute_weighted_auc(
    results: Sequence[TrainResult], metric: Literal["auc", "auc_active", "baseline_auc"] = "auc"
) -> float | None:
    """Return the mean of `metric` weighted by test conversions, as in Aly et al., or None if no result has it."""
    tested = [result for result in results if getattr(result, metric) is not None]
    if not tested:
        return None
    weights = [r.active_test_conversions if metric == "auc_active" else r.test_conversions for r in tested]
    return sum(getattr(result, metric) * weight for result, weight in zip(tested, weights, strict=True)) / sum(weights)
