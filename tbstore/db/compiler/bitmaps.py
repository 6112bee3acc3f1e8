"""The activity bitmaps as a source of the window operations on days. A window of any length is a slice of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tbstore.db.compiler.projection import join_columns
from tbstore.db.compiler.series import ReadContext, Series, SeriesWindow, register_alias
from tbstore.db.compiler.specs import Aggregate
from tbstore.db.compiler.windows import MAX_DURATION_DAYS, DayRange

WORD_DAYS = 56  # The ages that tb_private.compute_intensity looks up by byte.


class Bitmap(NamedTuple):
    """SQL for a bit string, and for the day of its first bit. If that is before as_of, it must be an active day."""

    days: str
    last_day: str


@dataclass(kw_only=True)
class BitmapContext(ReadContext):
    bitmap: Bitmap
    uses_rollup: bool = False
    uses_events: bool = False
    uses_weights: bool = False

    def select_window(self, series: Series, aggregate: Aggregate) -> SeriesWindow:
        assert series == Series("true"), "A bitmap has neither conditions nor values."
        days = aggregate.days or DayRange(str(MAX_DURATION_DAYS))
        return BitmapWindow(self, series, self.time.build_day_window(days), days)

    def register_change(self, totals: Sequence[str]) -> str:
        # Where two periods fill the history, as by default, the planner then skips counting the second one's bits.
        n, n1, n2 = totals
        is_filled = f"{self.settings.history_days} = 2 * ({self.settings.period_days})::bigint"
        arguments = f"{n}, {n1}, CASE WHEN {is_filled} THEN {n} - {n1} ELSE {n2} END"
        return self.changes.setdefault(arguments, f"change{len(self.changes)}")

    def build_source(self, relation: str) -> str:
        """Return the FROM clause for the columns that have been compiled. `relation` has the bitmaps."""
        source = f"{relation} {join_columns('w', self.subscripts)}"
        days_seen = f"{self.time.as_of} - {self.user_first_day}"
        decay, period_days, history_days = self.settings
        for totals, alias in self.changes.items():
            # The rates are computed once. The ratios are left until after any sort and limit.
            source += f"""
                LEFT JOIN LATERAL tb_private.compute_rates({totals}, {days_seen}, {period_days}, {history_days})
                    AS {alias}_rates ON true
                CROSS JOIN LATERAL tb_private.compute_interest_change(
                    {totals}, {alias}_rates.r1, {alias}_rates.r2, {alias}_rates.rh
                ) AS {alias}
            """
        if self.uses_weights:
            return f"tb_private.compute_byte_weights({decay}) AS weights CROSS JOIN ({source})"
        return source


@dataclass(frozen=True)
class BitmapWindow(SeriesWindow):
    """The bits of the ages in `days`. An age is defined only if one of them is set."""

    context: BitmapContext
    days: DayRange

    def build_day_count(self) -> str:
        return self._register_column(f"bit_count({self._build_slice()})::integer")

    def build_age(self, extreme: Literal["min", "max"]) -> str:
        as_of = self.context.time.as_of
        if extreme == "min":  # Only of a user over all history, whose first day is stored.
            return f"({as_of} - {self.context.user_first_day})"
        days, last_day = self.context.bitmap
        return self._register_column(f"tb_private.compute_recency({days}, {last_day}, {as_of}, {self.days.length})")

    def build_decayed_day_count(self, aggregate: Aggregate) -> str:
        """Sum the newest WORD_DAYS as one word. Most bitmaps have one active day, and need only its age."""
        context = self.context
        context.uses_weights = True
        days, last_day = context.bitmap
        decay = context.settings.decay
        length = self.days.length
        shift = f"least({WORD_DAYS}, greatest(0, {context.time.as_of} - 1 - {last_day}))"
        word = f"CASE WHEN length({days}) > 1 THEN {self._build_slice()}::bit({WORD_DAYS})::bigint >> {shift} END"
        older_days = f"substring({days}, {self._build_start()} + {WORD_DAYS}, {length} - {WORD_DAYS})"
        older_age = f"greatest({WORD_DAYS + 1}, 2 - {self._build_start()})"
        older = (f"CASE WHEN {length} > {WORD_DAYS} THEN {value} END" for value in (older_days, older_age))
        arguments = ", ".join(map(self._register_column, (word, *older)))
        single_weight = f"tb_private.compute_day_weight({decay}, {self.build_age('max')})"
        total_weight = f"tb_private.compute_intensity({arguments}, weights, {decay}, {length})"
        return f"CASE WHEN {self.build_day_count()} = 1 THEN {single_weight} ELSE {total_weight} END"

    def _build_start(self) -> str:
        """Return the newest day's position. substring allows one below 1, where the string ends earlier."""
        age_one = f"{self.context.bitmap.last_day} - ({self.context.time.as_of} - 2)"
        return f"({age_one})" if self.days.offset is None else f"({age_one} + {self.days.offset})"

    def _build_slice(self) -> str:
        return f"substring({self.context.bitmap.days}, {self._build_start()}, {self.days.length})"

    def _register_column(self, expression: str) -> str:
        return register_alias(self.context.subscripts, "w", expression)
