"""The events that one feature aggregates, and the operations that the functions are built from.

A value comes from a rollup `s`, from a direct aggregate `p` over events, or from both. In a rollup, a series is a
sorted array of days or times, with parallel arrays of quantities, so a window is a range of subscripts. The module
bitmaps adds a third source.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tbstore.db.compiler.specs import Aggregate, compute_digest
from tbstore.db.compiler.windows import ReadTime, Window


class Settings(NamedTuple):
    """SQL expressions."""

    decay: str
    period_days: str
    history_days: str


STORE_SETTINGS = Settings("tb_private.decay()", "tb_private.period_days()", "tb_private.history_days()")


class Quantity(NamedTuple):
    event_sql: str  # Its value for a row of `e`.
    data_type: str
    # Combines the rows of one entry of a series.
    merge: Literal["sum", "running_total", "min", "max", "last"]


DAY = Quantity("e.day", "date", "max")
TIME = Quantity("e.event_time", "timestamptz", "max")


class Series(NamedTuple):
    condition: str
    value: Quantity | None = None  # If set, there is an entry for each value of this, within a day or time.

    def get_array_name(self, quantity: Quantity) -> str:
        """It depends on nothing else, so that a new version of a view can reuse its rollup."""
        return f"{quantity.merge}_{compute_digest(self, quantity)}"


def get_axis(zone: str | None) -> Quantity:
    return DAY if zone is None else TIME


def build_merge_sql(quantity: Quantity, condition: str) -> str:
    """Return the aggregate that merges the rows of `e` that meet `condition`."""
    value = quantity.event_sql
    row_filter = _build_filter(condition)
    if quantity.merge == "last":
        ordered_value = _collate_bytewise(value, quantity.data_type)
        return f"(array_agg({value} ORDER BY e.event_time DESC, {ordered_value} DESC){row_filter})[1]"
    if quantity.merge in ("min", "max"):
        return f"{quantity.merge}({value}){row_filter}"
    # A sum of numeric is exact, so it does not depend on the order of the rows, and a running total loses nothing.
    exact_value = value if quantity.data_type == "bigint" else f"{value}::numeric"
    return f"(sum({exact_value}){row_filter})::{quantity.data_type}"


def _build_filter(condition: str) -> str:
    return "" if condition == "true" else f" FILTER (WHERE {condition})"


def _collate_bytewise(value: str, data_type: str) -> str:
    return f'{value} COLLATE "C"' if data_type == "text" else value


@dataclass
class ReadContext:
    """Collects what the features of one query need. Each dictionary has the aliases of SQL expressions."""

    time: ReadTime
    uses_rollup: bool
    uses_events: bool
    user_first_day: str = ""
    settings: Settings = STORE_SETTINGS
    aggregate_alias: str = "p"
    has_exact_sums: bool = True  # If not, `p` sums float8, which is faster and depends on the order of the rows.
    has_distinct_values: bool = False  # Whether the rows of `e` differ in the column of a distinct count.
    quantities_by_series: dict[Series, set[Quantity]] = field(default_factory=lambda: defaultdict(set))
    bounds: dict[str, str] = field(default_factory=dict)  # The columns of `b`.
    subscripts: dict[str, str] = field(default_factory=dict)  # The columns of `w`.
    aggregates: dict[str, str] = field(default_factory=dict)  # The columns of `p`.
    changes: dict[str, str] = field(default_factory=dict)  # The relations of interest change, by their arguments.

    def select_window(self, series: Series, aggregate: Aggregate) -> "SeriesWindow":
        if aggregate.days:
            return SeriesWindow(self, series, self.time.build_day_window(aggregate.days))
        return SeriesWindow(self, series, self.time.build_window(aggregate.length, aggregate.offset))

    def register_change(self, totals: Sequence[str]) -> str:
        """Return the alias of the interest change for `totals`, which are n, n1 and n2."""
        days_seen = f"greatest({self.register_bound(self.time.day)} - {self.user_first_day}, 1)"
        return self.changes.setdefault(", ".join([*totals, days_seen]), f"change{len(self.changes)}")

    def register_bound(self, bound: str) -> str:
        """Converting between zones is too slow to repeat for each event. Subtracting days is not."""
        return bound if self.time.zone is None else register_alias(self.bounds, "b", bound)


def register_alias(aliases: dict[str, str], relation: str, expression: str) -> str:
    return f"{relation}.{aliases.setdefault(expression, f'{relation}{len(aliases)}')}"


@dataclass(frozen=True)
class SeriesWindow:
    """The entries of `series` in `window`. Each method returns SQL."""

    context: ReadContext
    series: Series
    window: Window

    def build_total(self, event_sql: str, data_type: Literal["bigint", "numeric"]) -> str:
        quantity = Quantity(event_sql, data_type, "running_total")
        terms = []
        if self.context.uses_rollup:
            totals = self._register_array(quantity)
            start, end = self._register_subscripts()
            subtrahend = "" if self.window.start is None else f" - coalesce({totals}[{start}], 0)"
            terms.append(f"CASE WHEN {end} > {start} THEN {totals}[{end}]{subtrahend} END")
        if self.context.uses_events:
            condition = self._build_event_condition()
            is_exact = self.context.has_exact_sums
            total = build_merge_sql(quantity, condition) if is_exact else f"sum({event_sql}){_build_filter(condition)}"
            terms.append(self._register_aggregate(total))
        result_type = "bigint" if data_type == "bigint" else "float8"
        if len(terms) == 1:
            return f"coalesce(({terms[0]})::{result_type}, 0)"
        return f"(coalesce({terms[0]}, 0) + coalesce({terms[1]}, 0))::{result_type}"

    def build_array(self, quantity: Quantity) -> str:
        """Return the array of `quantity`, or null if it is empty. The arrays of one window are parallel."""
        arrays = []
        if self.context.uses_rollup:
            start, end = self._register_subscripts()
            arrays.append(f"CASE WHEN {end} > {start} THEN {self._register_array(quantity)}[{start} + 1:{end}] END")
        if self.context.uses_events:
            element = f"{quantity.event_sql}::{quantity.data_type}"
            arrays.append(
                self._register_aggregate(f"array_agg({element}) FILTER (WHERE {self._build_event_condition()})")
            )
        return f"({' || '.join(arrays)})"

    def build_day_array(self) -> str:
        """Return the distinct days."""
        days = self.build_array(DAY)
        return days if self._has_distinct_days() else f"tb_private.find_distinct_values({days})"

    def build_day_count(self) -> str:
        if not self._has_distinct_days():
            return f"coalesce(cardinality({self.build_day_array()}), 0)::bigint"
        start, end = self._register_subscripts()
        return f"({end} - {start})::bigint"

    def build_decayed_day_count(self, aggregate: Aggregate) -> str:
        assert aggregate.half_life is not None
        day = self.context.register_bound(self.context.time.day)
        arguments = f"{self.build_day_array()}, '{{}}', {day}, {aggregate.half_life.seconds / 86_400}"
        return f"coalesce(tb_private.sum_decayed({arguments}), 0)"

    def build_value_array(self) -> str:
        assert self.series.value is not None
        return self.build_array(self.series.value)

    def build_value_count(self) -> str:
        """Return the number of distinct values."""
        if self.context.has_distinct_values:
            row_count = self._register_aggregate(f"count(*){_build_filter(self._build_event_condition())}")
            return f"coalesce({row_count}, 0)"
        return f"coalesce(cardinality(tb_private.find_distinct_values({self.build_value_array()})), 0)::bigint"

    def build_age(self, extreme: Literal["min", "max"]) -> str:
        """Return the days since the first or the last day."""
        return f"({self.context.register_bound(self.context.time.day)} - {self.build_endpoint(DAY, extreme)})"

    def build_endpoint(self, quantity: Quantity, extreme: Literal["min", "max"]) -> str:
        """Return the first or the last value of `quantity`, which is DAY or TIME."""
        return f"{'least' if extreme == 'min' else 'greatest'}({', '.join(self._list_endpoints(quantity, extreme))})"

    def build_last_value(self, quantity: Quantity) -> str:
        values = self._list_endpoints(quantity, "last")
        if len(values) == 1:
            return values[0]
        stored_time, direct_time = self._list_endpoints(TIME, "max")
        larger_value = f"greatest({_collate_bytewise(values[0], quantity.data_type)}, {values[1]})"
        last_value = (
            f"CASE WHEN {stored_time} > {direct_time} THEN {values[0]} "
            f"WHEN {stored_time} < {direct_time} THEN {values[1]} ELSE {larger_value} END"
        )
        return f'{last_value} COLLATE "default"' if quantity.data_type == "text" else last_value

    def _list_endpoints(self, quantity: Quantity, merge: Literal["min", "max", "last"]) -> list[str]:
        values = []
        if self.context.uses_rollup:
            start, end = self._register_subscripts()
            subscript = f"{start} + 1" if merge == "min" else end
            values.append(f"CASE WHEN {end} > {start} THEN {self._register_array(quantity)}[{subscript}] END")
        if self.context.uses_events:
            aggregate = build_merge_sql(quantity._replace(merge=merge), self._build_event_condition())
            values.append(self._register_aggregate(aggregate))
        return values

    def _has_distinct_days(self) -> bool:
        return not self.context.uses_events and self.context.time.zone is None

    def _register_array(self, quantity: Quantity) -> str:
        self.context.quantities_by_series[self.series].add(quantity)
        return f"s.{self.series.get_array_name(quantity)}"

    def _register_aggregate(self, aggregate: str) -> str:
        return register_alias(self.context.aggregates, self.context.aggregate_alias, aggregate)

    def _register_subscripts(self) -> tuple[str, str]:
        """Return the number of entries before the window's start, and before its end."""
        zone = self.context.time.zone
        axis = self._register_array(get_axis(zone))
        step = "1" if zone is None else "interval '1 microsecond'"

        def register_subscript(bound: str) -> str:
            entry_count = f"coalesce(width_bucket({self.context.register_bound(f'{bound} - {step}')}, {axis}), 0)"
            return register_alias(self.context.subscripts, "w", entry_count)

        start, end = self.window
        return "0" if start is None else register_subscript(start), register_subscript(end)

    def _build_event_condition(self) -> str:
        axis = get_axis(self.context.time.zone).event_sql
        conditions = []
        if self.window.start is not None:
            conditions.append(f"{axis} >= {self.context.register_bound(self.window.start)}")
        if self.window.end != self.context.time.as_of:  # The query reads no later event.
            conditions.append(f"{axis} < {self.context.register_bound(self.window.end)}")
        return " AND ".join([*conditions, self.series.condition])
