"""Compiles builtin_features.py for the packaged SQL files, which have the FROM clauses.

All arguments are SQL. As in a declared view, `e` is the alias of the events, and `p` that of their aggregates.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tbstore.db.compiler import builtin_features as features
from tbstore.db.compiler.bitmaps import Bitmap, BitmapContext
from tbstore.db.compiler.definitions import FeatureDefinition
from tbstore.db.compiler.functions import build_aggregate_sql
from tbstore.db.compiler.projection import format_columns
from tbstore.db.compiler.series import STORE_SETTINGS, ReadContext, Settings, register_alias
from tbstore.db.compiler.specs import Aggregate, EventColumn
from tbstore.db.compiler.terms import Term
from tbstore.db.compiler.windows import DayRange, ReadTime


class CompiledFeatures(NamedTuple):
    columns: Mapping[str, str]
    source: str  # What the columns read: a FROM clause over bitmaps, or else the select list of `p`.

    @property
    def select_list(self) -> str:
        return ", ".join(f"{sql} AS {name}" for name, sql in self.columns.items())


def _compile_expression(text: str, resolve_column: Callable[[str], Term]) -> str:
    from tbstore.db.compiler.expressions import compile_expression  # The parser is slow to import.

    return compile_expression(text, resolve_column).sql


def _resolve_keyword_kind(name: str) -> Term:
    return Term(f"k.{name}", "boolean")


def _compile_columns(
    definitions: Mapping[str, FeatureDefinition],
    context: ReadContext,
    days_by_window: Mapping[str, str] | None = None,
    resolve_filter_column: Callable[[str], Term] = _resolve_keyword_kind,
    operands: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Return the SQL of each feature. An expression can name earlier features and `operands`, which are counts.

    A window that is not in `days_by_window` has all the days that the query reads.
    """
    columns = dict(operands or {})
    ranges = {window: DayRange(days) for window, days in (days_by_window or {}).items()}
    for name, feature in definitions.items():
        if feature.expression:
            columns[name] = _compile_expression(feature.expression, lambda operand: Term(columns[operand], "bigint"))
            continue
        assert feature.function and feature.windows
        column = f"e.{feature.column}"
        aggregates = [
            Aggregate(
                feature.function,
                _compile_expression(feature.where, resolve_filter_column) if feature.where else "true",
                EventColumn(Term(column, "float8"), column) if feature.column else None,
                change_column=name if feature.change else None,
                days=ranges.get(window),
                uses_decay=feature.half_life == features.DECAY_HALF_LIFE,
            )
            for window in ([feature.windows] if isinstance(feature.windows, str) else feature.windows)
        ]
        values = ", ".join(build_aggregate_sql(aggregate, context) for aggregate in aggregates)
        columns[name] = values if len(aggregates) == 1 else f"ARRAY[{values}]"
    return {name: columns[name] for name in definitions}


def _compile_on_bitmaps(
    definitions: Mapping[str, FeatureDefinition],
    relation: str,
    bitmap: Bitmap,
    user_first_day: str,
    as_of: str,
    settings: Settings,
) -> CompiledFeatures:
    context = BitmapContext(ReadTime(as_of, None), bitmap=bitmap, user_first_day=user_first_day, settings=settings)
    columns = _compile_columns(definitions, context, {features.HISTORY_WINDOW: settings.history_days})
    return CompiledFeatures(columns, context.build_source(relation))


def _compile_on_events(
    definitions: Mapping[str, FeatureDefinition],
    as_of: str,
    days_by_window: Mapping[str, str] | None = None,
    alias: str = "p",
) -> CompiledFeatures:
    context = _create_event_context(as_of)
    context.aggregate_alias = alias
    columns = _compile_columns(definitions, context, days_by_window)
    return CompiledFeatures(columns, format_columns(context.aggregates))


def _create_event_context(as_of: str) -> ReadContext:
    """Each built-in distinct count is over rows that are already grouped by its column."""
    time = ReadTime(as_of, None)
    return ReadContext(time, uses_rollup=False, uses_events=True, has_exact_sums=False, has_distinct_values=True)


def compile_nine_features(
    relation: str, as_of: str, decay: str, period_days: str, history_days: str
) -> CompiledFeatures:
    """`relation` has the alias `a`, with days, last_day and user_first_day. Each row has a day in the window."""
    settings = Settings(decay, period_days, history_days)
    bitmap = Bitmap("a.days", "a.last_day")
    return _compile_on_bitmaps(features.NINE_FEATURES, relation, bitmap, "a.user_first_day", as_of, settings)


class CompiledUserStats(NamedTuple):
    """Each feature has the cheapest source that can give it."""

    days: CompiledFeatures  # From the user's bitmap.
    totals: CompiledFeatures  # From the counts in the history window.
    pairs: CompiledFeatures  # From a row for each active pair. Their aggregates have the alias `packed`.


def compile_user_stats(relation: str, as_of: str) -> CompiledUserStats:
    """`relation` has the alias `u`, with days, last_day and first_day."""

    def select_features(*functions: str) -> dict[str, FeatureDefinition]:
        return {name: feature for name, feature in features.USER_STATS.items() if feature.function in functions}

    day_features = select_features("days_since_first", "days_since_last", "active_days")
    return CompiledUserStats(
        _compile_on_bitmaps(
            day_features, relation, Bitmap("u.days", "u.last_day"), "u.first_day", as_of, STORE_SETTINGS
        ),
        _compile_on_events(select_features("count", "sum"), as_of),
        _compile_on_events(select_features("count_distinct"), as_of, alias="packed"),
    )


def compile_keyword_user_stats(as_of: str) -> CompiledFeatures:
    """Here and below, `k` is the event's row of tb.keyword_pairs."""
    return _compile_on_events(features.KEYWORD_USER_STATS, as_of)


def compile_user_keywords(as_of: str, window_days: str) -> CompiledFeatures:
    """The array `window_days` replaces the default lengths. The query reads only the last, and longest, window."""
    shorter_windows = enumerate(features.KEYWORD_WINDOWS[:-1], start=1)
    days_by_window = {window: f"{window_days}[{subscript}]" for subscript, window in shorter_windows}
    return _compile_on_events(features.USER_KEYWORDS, as_of, days_by_window)


def compile_keyword_stats(as_of: str) -> tuple[CompiledFeatures, CompiledFeatures]:
    """Return the features of each keyword and user, and those of each keyword, whose `e` is the former's rows.

    The latter also read `traffic`, with the searches and clicks of all keywords.
    """
    context = _create_event_context(as_of)
    columns = _compile_columns(
        features.KEYWORD_USER_COUNTS, context, resolve_filter_column=lambda name: Term(f"e.{name}", "bigint")
    )
    for name in features.KEYWORD_COUNTS:
        columns[name] = register_alias(context.aggregates, "p", f"sum(e.{name})::bigint")
    traffic = {"all_searches": "traffic.searches", "all_clicks": "traffic.clicks"}
    columns |= _compile_columns(features.KEYWORD_RATES, context, operands=columns | traffic)
    statistics = {name: columns[name] for name in features.KEYWORD_STATS}
    by_user = _compile_on_events(features.KEYWORD_STATS_BY_USER, as_of)
    return by_user, CompiledFeatures(statistics, format_columns(context.aggregates))
