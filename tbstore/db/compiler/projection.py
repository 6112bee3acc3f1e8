"""The parts that all of a view's queries share: its columns, and the joins that compute them."""

from collections.abc import Mapping
from functools import cache

from tbstore.db.compiler.events import build_attribute_join
from tbstore.db.compiler.functions import build_aggregate_sql
from tbstore.db.compiler.names import ATTRIBUTE_PREFIX
from tbstore.db.compiler.series import STORE_SETTINGS, ReadContext
from tbstore.db.compiler.specs import ViewSpec
from tbstore.db.compiler.terms import Term, extract_json_field, quote_identifier


def format_columns(aliases_by_sql: Mapping[str, str]) -> str:
    return ", ".join(f"{sql} AS {alias}" for sql, alias in aliases_by_sql.items())


def join_columns(alias: str, aliases_by_sql: Mapping[str, str]) -> str:
    """Postgres computes the columns of such a join once, where a plain subquery would repeat each at every use."""
    return f"LEFT JOIN LATERAL (SELECT {format_columns(aliases_by_sql)}) AS {alias} ON true" if aliases_by_sql else ""


class Projection:
    """Selects user_key, if the view has users, and then its keys, as_of and columns.

    Creating it fills `context` with what the columns need. The other arguments are SQL expressions.
    """

    def __init__(self, spec: ViewSpec, context: ReadContext, *, user_key: str, user_id: str, dimension: str) -> None:
        self._spec = spec
        self._context = context
        self._user_key = user_key
        key_sql = {key: user_id if key == "user_id" else dimension for key in spec.keys}

        @cache
        def resolve_operand(name: str) -> Term:
            column = spec.columns.get(name)
            if column and column.aggregate:
                return Term(f"({build_aggregate_sql(column.aggregate, context)})::{column.data_type}", column.data_type)
            if column:
                from tbstore.db.compiler.expressions import compile_expression  # The parser is slow to import.

                return compile_expression(column.parameters["expression"], resolve_operand)
            if name in key_sql:
                return Term(key_sql[name], "text")
            if name == "as_of":
                return Term(context.time.day, "date")
            attribute = spec.inputs[ATTRIBUTE_PREFIX + name.removeprefix(ATTRIBUTE_PREFIX)]
            return extract_json_field("attributes.attributes", attribute.name, attribute.data_type)

        self._columns = {"user_key": user_key} if spec.is_by_user else {}
        self._columns |= key_sql | {"as_of": context.time.as_of}
        self._columns |= {name: resolve_operand(name).sql for name in spec.columns}

    def build_query(self, source: str, condition: str, known_at: str | None = None) -> str:
        """`source` is a FROM clause with the aliases that the context names."""
        spec = self._spec
        day = self._context.time.day
        joins = [_build_change_joins(arguments, alias) for arguments, alias in self._context.changes.items()]
        if spec.is_by_user and any(name.startswith(ATTRIBUTE_PREFIX) for name in spec.inputs):
            joins.append(build_attribute_join("attributes", self._user_key, day, known_at, is_local=spec.is_realtime))
        select_list = ", ".join(f"{sql} AS {quote_identifier(name)}" for name, sql in self._columns.items())
        history_days = STORE_SETTINGS.history_days
        lookback_days = f"greatest({spec.lookback_days}, {history_days})" if spec.has_change else spec.lookback_days
        # The planner removes the check while nothing is pruned.
        return f"""
            SELECT {select_list} FROM {source} {" ".join(joins)}
            WHERE {condition} AND (
                tb_private.kept_from() IS NULL
                OR tb_private.check_retention({day} - {lookback_days}, tb_private.kept_from())
            )
        """


def _build_change_joins(arguments: str, alias: str) -> str:
    totals = ", ".join(f"{alias}_totals.{name}::float8" for name in ("n", "n1", "n2"))
    return f"""
        LEFT JOIN LATERAL (SELECT {arguments}) AS {alias}_totals (n, n1, n2, days_seen) ON true
        LEFT JOIN LATERAL tb_private.compute_rates(
            {totals}, {alias}_totals.days_seen, {STORE_SETTINGS.period_days}, {STORE_SETTINGS.history_days}
        ) AS {alias}_rates ON true
        LEFT JOIN LATERAL tb_private.compute_interest_change(
            {totals}, {alias}_rates.r1, {alias}_rates.r2, {alias}_rates.rh
        ) AS {alias} ON true
    """
