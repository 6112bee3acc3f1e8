"""The data classes of a report. They hold unescaped text and numbers, which the templates escape and render."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None  # With `high`, a confidence interval at each point.
    high: Sequence[float] | None = None
    is_reference: bool = False  # A dashed reference line, such as a baseline.


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    x_percent: bool = False  # Shows 0.25 as 25%.
    y_percent: bool = False
    wide: bool = False  # Spans two columns of the page's grid.


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    low: float | None = None  # With `high`, a confidence interval.
    high: float | None = None


@dataclass(frozen=True)
class BarChart:
    title: str
    bars: Sequence[Bar]
    number_format: str = ".3g"


@dataclass(frozen=True)
class Table:
    """Cells are formatted strings. The first `text_columns` columns are left-aligned, and the rest right-aligned."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    text_columns: int = 1


@dataclass(frozen=True)
class Section:
    """A string in `parts` is rendered as a paragraph. Consecutive line charts share a row."""

    title: str
    parts: Sequence[str | LineChart | BarChart | Table] = field(default_factory=list)
    is_collapsed: bool = False
