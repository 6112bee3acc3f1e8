"""Chart axes: tick values, and the linear scale from data values to SVG coordinates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tbstore.reports.charts import BarChart, LineChart

MAX_TICK_INTERVALS = 5
STEP_MULTIPLES = (1, 2, 2.5, 5, 10)  # Of a power of ten.
EPSILON = 1e-9  # Absorbs floating-point error when a value lies on a tick.


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float  # The coordinate of the first tick.
    end: float  # The coordinate of the last tick.
    is_percent: bool = False

    def to_coordinate(self, value: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + fraction * (self.end - self.start), 1)

    def format_tick(self, value: float) -> str:
        return f"{100 * value:,.6g}%" if self.is_percent else f"{value:,.8g}"


def _compute_ticks(values: Iterable[float]) -> list[float]:
    """Return at least two evenly spaced round numbers that span the finite `values`."""
    finite_values = [value for value in values if math.isfinite(value)] or [0.0]
    low = min(finite_values)
    high = max(finite_values)
    span = (high - low) or abs(high) or 1.0
    magnitude = 10 ** math.floor(math.log10(span / MAX_TICK_INTERVALS))
    candidate_steps = (magnitude * multiple for multiple in STEP_MULTIPLES)
    step = next(step for step in candidate_steps if span / step <= MAX_TICK_INTERVALS + EPSILON)
    first_index = math.floor(low / step + EPSILON)
    last_index = max(first_index + 1, math.ceil(high / step - EPSILON))
    return [index * step for index in range(first_index, last_index + 1)]


def build_line_axes(chart: LineChart, left: float, right: float, bottom: float, top: float) -> tuple[Axis, Axis]:
    """Return the x and y axes for the plot area between the four coordinates."""
    x_values: list[float] = []
    y_values: list[float] = []
    for series in chart.series:
        x_values.extend(series.x)
        for values in (series.y, series.low, series.high):
            if values is not None:
                y_values.extend(values)
    x_axis = Axis(_compute_ticks(x_values), left, right, chart.x_percent)
    y_axis = Axis(_compute_ticks(y_values), bottom, top, chart.y_percent)
    return x_axis, y_axis


def build_bar_axis(chart: BarChart) -> Axis:
    """Return an axis that includes zero, with coordinates in percent of the available width."""
    values = [0.0, *(value for bar in chart.bars for value in (bar.value, bar.low, bar.high) if value is not None)]
    low = min(values)
    high = max(values)
    return Axis([low, high if high > low else 1.0], start=1, end=99)
