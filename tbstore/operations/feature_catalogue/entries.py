"""The entries of the catalogue, and their text for tables."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

FeatureKind = Literal["declared", "attribute", "built-in"]
NUMBER_FIELDS = ("min", "p25", "median", "p75", "max", "mean")


@dataclass(frozen=True)
class FeatureVersion:
    """A column's definition in a version of its view that has been replaced or dropped.

    Attributes:
        version: The view's version.
        column: The column's name.
        definition: The feature's keys, with this column's window.
        applied_at: When the version was applied.
        retired_at: When it was replaced or dropped.
    """

    version: int
    column: str
    definition: dict[str, Any]
    applied_at: datetime
    retired_at: datetime


@dataclass(frozen=True)
class FeatureSummary:
    """One column of a view. Its distribution is that of the published day, and is empty before the first refresh.

    Attributes:
        view: The view that owns it.
        column: Its name in the view, such as "spend_30d".
        feature: The feature that gives it, such as "spend".
        kind: "declared", "attribute" or "built-in".
        version: The version of a declared view.
        entities: The view's key columns.
        data_type: Its SQL type.
        definition: The feature's keys, with this column's window.
        description: What it means.
        users: The models, SQL objects, declared views, and Feast services and on-demand views that read it.
        count: The rows that the distribution is computed from, nulls included.
        sample_share: The share of the users, items or keywords that those rows cover. Under 1, they are a sample.
        null_share: The share of those rows that are null.
        min: The smallest number.
        p25: The first quartile.
        median: The median.
        p75: The third quartile.
        max: The largest number.
        mean: The mean.
        top_values: For other types, the share of rows with each frequent value that at least 5 users have.
        earlier_versions: The columns of its feature in the view's earlier versions, newest first.
    """

    view: str
    column: str
    feature: str
    kind: FeatureKind
    version: int | None
    entities: list[str]
    data_type: str
    definition: dict[str, Any]
    description: str
    users: list[str] = field(default_factory=list)
    count: int = 0
    sample_share: float = 1.0
    null_share: float | None = None
    min: float | None = None
    p25: float | None = None
    median: float | None = None
    p75: float | None = None
    max: float | None = None
    mean: float | None = None
    top_values: dict[str, float] = field(default_factory=dict)
    earlier_versions: list[FeatureVersion] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.view}:{self.column}"


def format_definition(definition: dict[str, Any]) -> str:
    """Return one line such as "sum(value) of purchase, window 30d"."""
    options = dict(definition)
    if "attribute" in options:
        return "user attribute"
    if "expression" in options:
        text = options.pop("expression")
    else:
        text = options.pop("function")
        text += f"({options.pop('column')})" if "column" in options else ""
        text += f" of {' or '.join(options.pop('event_type'))}" if "event_type" in options else ""
    return ", ".join([text, *(f"{key} {value}" for key, value in sorted(options.items()))])


def format_number(number: float | None) -> str:
    if number is None:
        return ""
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:.4g}"


def format_share(share: float | None) -> str:
    if share is None:
        return ""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def format_top_values(summary: FeatureSummary, max_count: int | None = None) -> str:
    top_values = list(summary.top_values.items())[:max_count]
    return ", ".join(f"{value} ({format_share(share)})" for value, share in top_values)


def format_sample_note(summaries: list[FeatureSummary]) -> str:
    """Return a sentence that names the sampled views, or "" if there is none."""
    shares = {summary.view: summary.sample_share for summary in summaries if summary.sample_share < 1}
    views = ", ".join(f"{view} ({format_share(share)})" for view, share in shares.items())
    return f"These distributions are from a sample of the users, items or keywords: {views}." if shares else ""
