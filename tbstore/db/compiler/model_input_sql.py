"""Compiles model_inputs.py for the templates of tb.campaign_inputs_at and tb.campaign_event_inputs_at.

Those have the FROM clauses, with the aliases: `e` for events, `p` for their aggregates, `scope` for the campaign,
`statistics` for its item statistics, and `interests` for the user's interests as parallel arrays.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from tbstore.db.compiler import model_inputs as inputs
from tbstore.db.compiler.expressions import compile_expression
from tbstore.db.compiler.functions import build_aggregate_sql
from tbstore.db.compiler.series import ReadContext
from tbstore.db.compiler.specs import Aggregate, EventColumn
from tbstore.db.compiler.terms import Term, quote_literal
from tbstore.db.compiler.windows import ReadTime, parse_duration

LOOKBACK_DAYS = inputs.LOOKBACK_DAYS
INPUT_LABELS = inputs.INPUT_LABELS
EVENT_INPUT_LABELS = inputs.EVENT_INPUT_LABELS

_VALUE = EventColumn(Term("e.value", "float8"), "e.value")
_IS_CAMPAIGN_ITEM = """
    CASE WHEN scope.category IS NOT null THEN membership.item IS NOT null
    ELSE cardinality(scope.items) = 0 OR e.item = ANY(scope.items) END
"""
_IS_CONVERSION_TYPE = "e.event_type = scope.conversion_type"


class CompiledSelect(NamedTuple):
    columns: str  # A select list over `p`.
    aggregates: str  # The select list of `p`, over `e`.


def _create_context(as_of: str) -> ReadContext:
    return ReadContext(ReadTime(as_of, None), uses_rollup=False, uses_events=True)


def _compile_feature(name: str, condition: str, context: ReadContext) -> str:
    feature = inputs.SUMMARY_FEATURES[name]
    assert feature.function is not None and isinstance(feature.windows, str)
    length = parse_duration(feature.windows, is_realtime=False)
    half_life = parse_duration(feature.half_life, is_realtime=False) if feature.half_life else None
    aggregate = Aggregate(feature.function, condition, _VALUE, length, half_life=half_life)
    return f"coalesce({build_aggregate_sql(aggregate, context)}, {inputs.EMPTY_VALUES[name]})"


def _compile_summaries(conditions_by_scope: Mapping[str, str], context: ReadContext) -> dict[str, str]:
    return {
        f"{scope}_{name}": _compile_feature(name, condition, context)
        for scope, condition in conditions_by_scope.items()
        for name in inputs.SUMMARY_FEATURES
    }


def _build_select(columns: Iterable[str], context: ReadContext) -> CompiledSelect:
    aggregates = (f"{sql} AS {alias}" for sql, alias in context.aggregates.items())
    return CompiledSelect(",\n".join(columns), ",\n".join(aggregates))


def compile_interests(as_of: str) -> CompiledSelect:
    """Return the columns long_term and recent, for events that are grouped by pair."""
    context = _create_context(as_of)
    features = {"long_term": inputs.LONG_TERM_INTEREST, "recent": inputs.RECENT_INTEREST}
    columns = [f"sqrt({_compile_feature(name, 'true', context)}) AS {alias}" for alias, name in features.items()]
    return _build_select(columns, context)


def compile_event_inputs(as_of: str) -> CompiledSelect:
    """Return the columns of EVENT_INPUT_LABELS, for the events of one type."""
    context = _create_context(as_of)
    columns = _compile_summaries({inputs.ANY_ITEM: "true", inputs.CAMPAIGN_ITEMS: _IS_CAMPAIGN_ITEM}, context)
    return _build_select((f"{columns[name]}::float8" for name in EVENT_INPUT_LABELS), context)


def compile_inputs(as_of: str) -> CompiledSelect:
    """Return the columns of INPUT_LABELS."""
    context = _create_context(as_of)
    conditions_by_scope = {
        inputs.ANY_ITEM: "true",
        inputs.CAMPAIGN_CATEGORY: "parent_membership.item IS NOT null",
        inputs.ANY_CONVERSION: _IS_CONVERSION_TYPE,
        inputs.CONVERSION: f"{_IS_CONVERSION_TYPE} AND {_IS_CAMPAIGN_ITEM}",
    }
    columns = _compile_summaries(conditions_by_scope, context)
    columns["interest_breadth"] = "coalesce(interests.breadth, 0)"
    columns["interest_count"] = "interests.pair_count"
    columns["is_exposed"] = "scope.is_exposed::integer"
    for index, name in enumerate(inputs.WEEKDAY_LABELS):
        columns[name] = f"(({as_of} - date '1970-01-01') % 7 = {index})::integer"
    for subscript, name in enumerate(inputs.STATISTIC_LABELS, start=1):
        columns[name] = f"statistics.item_statistics[{subscript}]"
    for relation in inputs.RELATION_LABELS:
        for horizon in ("long_term", "recent"):
            user_vector = f"coalesce(interests.pair_keys, '{{}}'), coalesce(interests.{horizon}, '{{}}')"
            columns[f"{relation}_interest_{horizon}"] = (
                f"tb_private.compute_dot_product({user_vector}, statistics.pair_keys, statistics.{relation}_weights)"
            )

    @cache
    def resolve_input(name: str) -> Term:
        if name in inputs.EXPRESSIONS:
            return compile_expression(inputs.EXPRESSIONS[name].expression, resolve_input)
        return Term(f"({columns[name]})::float8", "float8")

    return _build_select([resolve_input(name).sql for name in INPUT_LABELS], context)


def build_comments(view: str, labels: Mapping[str, str], prefix: str) -> str:
    """Return the statements that describe each column of `view` by its label in `tbstore explain`."""
    comments = {name: quote_literal(f"{prefix}{label}.") for name, label in labels.items()}
    return "\n".join(f"COMMENT ON COLUMN {view}.{name} IS {comment};" for name, comment in comments.items())
