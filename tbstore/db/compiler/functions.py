"""The formula of each aggregate function. It is the same for every source of events, and for built-in features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tbstore.db.compiler.series import DAY, TIME, Quantity, ReadContext, Series, SeriesWindow
from tbstore.db.compiler.specs import Aggregate
from tbstore.db.compiler.terms import DataType, Term
from tbstore.db.compiler.windows import DayRange

EVENT_COUNTS = Quantity("e.events", "float8", "sum")


@dataclass(frozen=True)
class Function:
    build_sql: Callable[[Aggregate, SeriesWindow], str]
    result_type: DataType | Literal["operand", "operand[]"]
    operand: Literal["number", "value"] | None = None  # The column that it needs. A value is text or a number.
    options: tuple[str, ...] = ()
    needs_each_event: bool = False  # Whether a daily total of its column is not enough.
    needs_each_value: bool = False  # Whether it has an entry for each distinct value of its column.

    def get_result_type(self, aggregate: Aggregate) -> DataType:
        if self.result_type == "operand[]":
            return "text[]" if _get_operand(aggregate).data_type == "text" else "float8[]"
        if self.result_type == "operand":
            return _get_operand(aggregate).data_type
        return "float8" if aggregate.half_life else self.result_type


def _get_operand(aggregate: Aggregate) -> Term:
    assert aggregate.column is not None
    return aggregate.column.term


def _build_operand_quantity(aggregate: Aggregate, merge: Literal["min", "max", "last"]) -> Quantity:
    return Quantity(*_get_operand(aggregate), merge)


def _build_decayed_sum(aggregate: Aggregate, entries: SeriesWindow, amounts: Quantity) -> str:
    """A half-life in days decays by whole days.

    A mean is a ratio of two such sums, so it takes ages from the last event. Those from as_of could underflow.
    """
    half_life = aggregate.half_life
    assert half_life is not None
    context = entries.context
    is_mean = aggregate.function == "mean"
    day = entries.build_endpoint(DAY, "max") if is_mean else context.register_bound(context.time.day)
    if half_life.unit == "d":
        arguments = f"{entries.build_array(DAY)}, {entries.build_array(amounts)}, {day}, {half_life.length}"
    else:
        as_of = entries.build_endpoint(TIME, "max") if is_mean else context.time.as_of
        arguments = f"{entries.build_array(TIME)}, {entries.build_array(amounts)}, {as_of}, {half_life.seconds}"
    return f"coalesce(tb_private.sum_decayed({arguments}), 0)"


def _build_count(aggregate: Aggregate, entries: SeriesWindow) -> str:
    if aggregate.half_life:
        return _build_decayed_sum(aggregate, entries, EVENT_COUNTS)
    return entries.build_total("e.events", "bigint")


def _build_sum(aggregate: Aggregate, entries: SeriesWindow) -> str:
    assert aggregate.column is not None and aggregate.column.total is not None
    if aggregate.half_life:
        return _build_decayed_sum(aggregate, entries, Quantity(aggregate.column.total, "float8", "sum"))
    return entries.build_total(aggregate.column.total, "numeric")


def _build_mean(aggregate: Aggregate, entries: SeriesWindow) -> str:
    return f"({_build_sum(aggregate, entries)} / nullif({_build_count(aggregate, entries)}, 0))"


def _build_active_days(aggregate: Aggregate, entries: SeriesWindow) -> str:
    is_decayed = aggregate.half_life or aggregate.uses_decay
    return entries.build_decayed_day_count(aggregate) if is_decayed else entries.build_day_count()


def _build_extreme(extreme: Literal["min", "max"], aggregate: Aggregate, entries: SeriesWindow) -> str:
    values = entries.build_array(_build_operand_quantity(aggregate, extreme))
    return f"tb_private.find_extreme({values}, {extreme == 'max'})"


def _build_days_since(extreme: Literal["min", "max"], aggregate: Aggregate, entries: SeriesWindow) -> str:
    return entries.build_age(extreme)


def _build_seconds_since_last(aggregate: Aggregate, entries: SeriesWindow) -> str:
    return f"date_part('epoch', {entries.context.time.as_of} - {entries.build_endpoint(TIME, 'max')})"


def _build_last(aggregate: Aggregate, entries: SeriesWindow) -> str:
    return entries.build_last_value(_build_operand_quantity(aggregate, "last"))


def _build_count_distinct(aggregate: Aggregate, entries: SeriesWindow) -> str:
    return entries.build_value_count()


def _build_top_values(entries: SeriesWindow, k: int) -> str:
    return f"tb_private.find_top_values({entries.build_value_array()}, {entries.build_array(EVENT_COUNTS)}, {k})"


def _build_mode(aggregate: Aggregate, entries: SeriesWindow) -> str:
    return f"({_build_top_values(entries, 1)})[1]"


def _build_top_k(aggregate: Aggregate, entries: SeriesWindow) -> str:
    return _build_top_values(entries, aggregate.k)


_ValueFunction = partial(Function, operand="value", needs_each_event=True, needs_each_value=True)
FUNCTIONS: dict[str, Function] = {
    "count": Function(_build_count, "bigint", options=("half_life", "change")),
    "sum": Function(_build_sum, "float8", "number", options=("half_life", "change")),
    "mean": Function(_build_mean, "float8", "number", options=("half_life",)),
    "min": Function(partial(_build_extreme, "min"), "float8", "number", needs_each_event=True),
    "max": Function(partial(_build_extreme, "max"), "float8", "number", needs_each_event=True),
    "count_distinct": _ValueFunction(_build_count_distinct, "bigint"),
    "active_days": Function(_build_active_days, "bigint", options=("half_life", "change")),
    "days_since_last": Function(partial(_build_days_since, "max"), "bigint"),
    "days_since_first": Function(partial(_build_days_since, "min"), "bigint"),
    "seconds_since_last": Function(_build_seconds_since_last, "float8"),
    "last": Function(_build_last, "operand", "value", needs_each_event=True),
    "mode": _ValueFunction(_build_mode, "operand"),
    "top_k": _ValueFunction(_build_top_k, "operand[]", options=("k",)),
}


def build_aggregate_sql(aggregate: Aggregate, context: ReadContext) -> str:
    function = FUNCTIONS[aggregate.function]
    value = _build_operand_quantity(aggregate, "max") if function.needs_each_value else None
    series = Series(aggregate.condition, value)
    if aggregate.change_column is None:
        return function.build_sql(aggregate, context.select_window(series, aggregate))
    # The history, the last period and the one before it.
    _, period_days, history_days = context.settings
    totals = [
        function.build_sql(aggregate, context.select_window(series, replace(aggregate, days=days)))
        for days in (DayRange(history_days), DayRange(period_days), DayRange(period_days, offset=period_days))
    ]
    return f"{context.register_change(totals)}.{aggregate.change_column}"
