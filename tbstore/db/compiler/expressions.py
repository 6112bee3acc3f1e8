"""Compiles a user's SQL expression. Only typed, listed operations are generated, and none of its text is copied.

No operation raises an error on a row's values: a division by zero or an argument outside a domain gives null.
"""

import math
from collections.abc import Callable, Sequence
from datetime import date

import sqlglot
from sqlglot import exp

from tbstore.db.compiler.terms import NUMBER_TYPES, DataType, Term, quote_literal
from tbstore.db.compiler.windows import MAX_DURATION_DAYS
from tbstore.errors import DefinitionError

# Returns the SQL for a lower-case name, which may be qualified as in "user.tier", or raises DefinitionError.
ColumnResolver = Callable[[str], Term]

MAX_EXPRESSION_LENGTH = 10_000
MAX_SQL_LENGTH = 200_000  # An expression contains those that it refers to, so a chain of them can grow exponentially.
TYPE_LABELS = {"bigint": "a number", "float8": "a number", "boolean": "a condition", "date": "a date", "text": "text"}

_COMPARISONS: dict[type, str] = {
    exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">=",
    exp.NullSafeEQ: "IS NOT DISTINCT FROM", exp.NullSafeNEQ: "IS DISTINCT FROM",
}  # fmt: skip
_ARITHMETIC: dict[type, str] = {exp.Add: "+", exp.Sub: "-"}
_SAME_TYPE_FUNCTIONS: dict[type, str] = {exp.Coalesce: "coalesce", exp.Greatest: "greatest", exp.Least: "least"}
# For each node type: its template, the type of its operands, and the type of its result.
_OPERATIONS: dict[type, tuple[str, DataType, DataType]] = {
    exp.And: ("({0} AND {1})", "boolean", "boolean"),
    exp.Or: ("({0} OR {1})", "boolean", "boolean"),
    exp.Not: ("(NOT {0})", "boolean", "boolean"),
    exp.Mod: ("({0}::numeric % nullif({1}, 0)::numeric)::float8", "float8", "float8"),
    exp.Pow: ("tb_private.compute_power({0}, {1})", "float8", "float8"),
    exp.Exp: ("tb_private.compute_power(exp(1::float8), {0})", "float8", "float8"),
    exp.Sqrt: ("CASE WHEN {0} >= 0 THEN sqrt({0}) END", "float8", "float8"),
    exp.Ln: ("ln(nullif(greatest({0}, 0), 0))", "float8", "float8"),
    exp.Abs: ("abs({0})", "float8", "float8"),
    exp.Sign: ("sign({0})", "float8", "float8"),
    exp.Floor: ("floor({0})", "float8", "float8"),
    exp.Ceil: ("ceil({0})", "float8", "float8"),
    exp.DPipe: ("({0} || {1})", "text", "text"),
    exp.Lower: ("lower({0})", "text", "text"),
    exp.Upper: ("upper({0})", "text", "text"),
    exp.Length: ("length({0})::bigint", "text", "bigint"),
}
_SUPPORTED_SYNTAX = (
    "columns, literals, arithmetic, comparisons, AND, OR, NOT, IN, BETWEEN, LIKE, IS NULL, CASE, coalesce, nullif, "
    "greatest, least, abs, sign, round, floor, ceil, sqrt, ln, log, exp, power, lower, upper and length"
)


def compile_expression(text: str, resolve_column: ColumnResolver) -> Term:
    if len(text) > MAX_EXPRESSION_LENGTH or "\0" in text:
        raise DefinitionError(f"an expression can have at most {MAX_EXPRESSION_LENGTH:,} characters, and no NUL")
    try:
        term = _Compiler(resolve_column).compile_node(sqlglot.parse_one(text, dialect="postgres", into=exp.Condition))
    except sqlglot.ParseError as error:
        position = f" at {error.errors[0]['highlight']!r}" if error.errors else ""
        raise DefinitionError(f"{text!r} is not one SQL expression{position}") from None
    except sqlglot.TokenError:
        raise DefinitionError(f"{text!r} has an unclosed quote or comment") from None
    except RecursionError:
        raise DefinitionError("the expression is nested too deeply. Use IN for a long list of values") from None
    return term


def compile_condition(text: str, resolve_column: ColumnResolver) -> str:
    """Return the SQL of a boolean expression, or raise DefinitionError."""
    term = compile_expression(text, resolve_column)
    if term.data_type != "boolean":
        raise DefinitionError(f"{text!r} is not a condition. Compare it with a value, as in \"device = 'app'\"")
    return term.sql


class _Compiler:
    def __init__(self, resolve_column: ColumnResolver) -> None:
        self._resolve_column = resolve_column

    def compile_node(self, node: exp.Expr) -> Term:
        term = self._dispatch_node(node)
        if len(term.sql) > MAX_SQL_LENGTH:
            raise DefinitionError("the expression is too long once the expressions that it refers to are substituted")
        return Term(f"(NOT {term.sql})", "boolean") if node.args.get("negate") else term

    def _dispatch_node(self, node: exp.Expr) -> Term:
        node_type = type(node)
        operands = list(node.iter_expressions())
        if node_type in _OPERATIONS and len(operands) == 1 + ("{1}" in _OPERATIONS[node_type][0]):
            template, operand_type, result_type = _OPERATIONS[node_type]
            return Term(
                template.format(*(self._compile_as(operand, operand_type) for operand in operands)), result_type
            )
        if node_type in (exp.EQ, exp.NEQ) and any(isinstance(operand, exp.Null) for operand in operands):
            raise DefinitionError(f"{_format_node(node)} is never true. Write IS NULL or IS NOT NULL")
        if node_type in _COMPARISONS:
            (left, right), _ = self._compile_same_type(operands, node)
            return Term(f"({left} {_COMPARISONS[node_type]} {right})", "boolean")
        if node_type in _SAME_TYPE_FUNCTIONS:
            arguments, data_type = self._compile_same_type(operands, node)
            return Term(f"{_SAME_TYPE_FUNCTIONS[node_type]}({', '.join(arguments)})", data_type)
        if node_type in _ARITHMETIC:
            return self._compile_arithmetic(node, _ARITHMETIC[node_type])
        if node_type in (exp.Mul, exp.Div):
            return self._compile_scaling(node)
        return self._compile_predicate(node) or self._compile_value(node)

    def _compile_predicate(self, node: exp.Expr) -> Term | None:
        match node:
            case exp.In(expressions=[_, *_] as values):
                (tested, *candidates), _ = self._compile_same_type([node.this, *values], node)
                predicate = f"{tested} IN ({', '.join(candidates)})"
            case exp.Between() if not node.args.get("symmetric"):
                (tested, low, high), _ = self._compile_same_type([node.this, node.args["low"], node.args["high"]], node)
                predicate = f"{tested} BETWEEN {low} AND {high}"
            case exp.Is(expression=exp.Null()):
                predicate = f"{self.compile_node(node.this).sql} IS NULL"
            case exp.Is(expression=exp.Boolean(this=truth_value)):
                predicate = f"{self._compile_as(node.this, 'boolean')} IS {truth_value}"
            case exp.Like(expression=exp.Literal(is_string=True)) | exp.ILike(expression=exp.Literal(is_string=True)):
                pattern = node.expression.this
                if pattern.replace("\\\\", "").endswith("\\"):
                    raise DefinitionError(f"the pattern {pattern!r} ends with a backslash. Double it")
                predicate = f"{self._compile_as(node.this, 'text')} {node.key} {quote_literal(pattern)}"
            case _:
                return None
        return Term(f"({predicate})", "boolean")

    def _compile_value(self, node: exp.Expr) -> Term:
        match node:
            case exp.Paren():
                return self.compile_node(node.this)
            case exp.Column(this=exp.Identifier()):
                return self._compile_column(node)
            case exp.Literal():
                return _compile_literal(node)
            case exp.RawString():  # $$text$$
                return _compile_literal(exp.Literal.string(node.this))
            case exp.Boolean():
                return Term(str(node.this).lower(), "boolean")
            case exp.Null():
                return Term("null", "unknown")
            case exp.Neg():
                operand = self.compile_node(node.this)
                data_type: DataType = "bigint" if operand.data_type == "bigint" else "float8"
                return Term(f"(- {_convert_term(operand, node.this, data_type)})", data_type)
            case exp.Nullif():
                (value, excluded), data_type = self._compile_same_type([node.this, node.expression], node)
                return Term(f"nullif({value}, {excluded})", data_type)
            case exp.Round() if not node.args.get("truncate"):
                decimals = node.args.get("decimals") or exp.Literal.number(0)
                if decimals.is_int and abs(digit_count := int(decimals.sql())) <= 20:
                    return Term(
                        f"round({self._compile_as(node.this, 'float8')}::numeric, {digit_count})::float8", "float8"
                    )
            case exp.Log():
                base, number = (node.this, node.expression) if node.expression else (exp.Literal.number(10), node.this)
                return self.compile_node(exp.Div(this=exp.Ln(this=number.copy()), expression=exp.Ln(this=base.copy())))
            case exp.Case():
                return self._compile_case(node)
            case exp.Cast():
                if term := self._compile_cast(node):
                    return term
        raise DefinitionError(f"{_format_node(node)} is not supported. An expression can hold {_SUPPORTED_SYNTAX}")

    def _compile_column(self, node: exp.Column) -> Term:
        try:
            term = self._resolve_column(".".join(part.name for part in node.parts).lower())
        except DefinitionError as error:
            if not node.this.quoted:
                raise
            raise DefinitionError(f"{error} Text takes single quotes: {quote_literal(node.name)}") from None
        if term.data_type.endswith("[]"):
            raise DefinitionError(f"{node.name} is a list, which an expression cannot use")
        return term

    def _compile_arithmetic(self, node: exp.Expr, operator: str) -> Term:
        left = self.compile_node(node.this)
        right = self.compile_node(node.expression)
        if left.data_type == "date" and node.expression.is_int:  # Only a literal keeps the date in its range.
            day_count = int(node.expression.to_py())
            if abs(day_count) > MAX_DURATION_DAYS:
                raise DefinitionError(f"a date can move by at most {MAX_DURATION_DAYS:,} days; got {day_count:,}")
            return Term(f"({left.sql} {operator} {day_count})", "date")
        if operator == "-" and "date" in (left.data_type, right.data_type):
            dates = _convert_term(left, node.this, "date"), _convert_term(right, node.expression, "date")
            return Term("({} - {})::bigint".format(*dates), "bigint")
        data_type: DataType = "bigint" if left.data_type == right.data_type == "bigint" else "float8"
        numbers = _convert_term(left, node.this, data_type), _convert_term(right, node.expression, data_type)
        return Term(f"({numbers[0]} {operator} {numbers[1]})", data_type)

    def _compile_scaling(self, node: exp.Expr) -> Term:
        """Multiply or divide. Scaling by an integer stays in the range of float8, and skips the slower check."""
        left = self.compile_node(node.this)
        right = self.compile_node(node.expression)
        if isinstance(node, exp.Div):
            template = "({} / nullif({}, 0))" if right.data_type == "bigint" else "tb_private.compute_quotient({}, {})"
        else:
            has_integer = "bigint" in (left.data_type, right.data_type)
            template = "({} * {})" if has_integer else "tb_private.compute_product({}, {})"
        numbers = _convert_term(left, node.this, "float8"), _convert_term(right, node.expression, "float8")
        return Term(template.format(*numbers), "float8")

    def _compile_case(self, node: exp.Case) -> Term:
        branches = node.args["ifs"]
        default = node.args.get("default") or exp.Null()
        results, data_type = self._compile_same_type([*(branch.args["true"] for branch in branches), default], node)
        clauses = []
        for branch, result in zip(branches, results, strict=False):
            condition = exp.EQ(this=node.this.copy(), expression=branch.this.copy()) if node.this else branch.this
            clauses.append(f"WHEN {self._compile_as(condition, 'boolean')} THEN {result}")
        return Term(f"CASE {' '.join(clauses)} ELSE {results[-1]} END", data_type)

    def _compile_cast(self, node: exp.Cast) -> Term | None:
        """Support only the casts that cannot fail."""
        term = self.compile_node(node.this)
        if node.to.is_type("date"):
            return Term(_convert_term(term, node.this, "date"), "date")
        if node.to.is_type(*exp.DataType.INTEGER_TYPES) and term.data_type in ("boolean", "bigint"):
            return Term(f"{term.sql}::integer::bigint", "bigint") if term.data_type == "boolean" else term
        if node.to.is_type(*exp.DataType.REAL_TYPES) and not node.to.expressions and term.data_type in NUMBER_TYPES:
            return Term(f"{term.sql}::float8", "float8")
        return None

    def _compile_as(self, node: exp.Expr, data_type: DataType) -> str:
        return _convert_term(self.compile_node(node), node, data_type)

    def _compile_same_type(self, nodes: Sequence[exp.Expr], parent: exp.Expr) -> tuple[list[str], DataType]:
        """Convert `nodes` to one type. A column's type takes precedence over that of a literal."""
        terms = [self.compile_node(node) for node in nodes]
        typed_terms = [(term, node) for term, node in zip(terms, nodes, strict=True) if term.data_type != "unknown"]
        data_types = [term.data_type for term, _ in sorted(typed_terms, key=lambda pair: type(pair[1]) is exp.Literal)]
        data_type: DataType = data_types[0] if data_types else "text"
        if data_type == "bigint" and "float8" in data_types:
            data_type = "float8"
        try:
            return [_convert_term(term, node, data_type) for term, node in zip(terms, nodes, strict=True)], data_type
        except DefinitionError as error:
            raise DefinitionError(f"in {_format_node(parent)}, {error}") from None


def _compile_literal(node: exp.Literal) -> Term:
    if node.is_string:
        return Term(f"{quote_literal(node.this)}::text", "text")
    if node.this.isdecimal() and len(node.this) <= 15:
        return Term(f"{int(node.this)}::bigint", "bigint")
    try:
        number = float(node.this)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise DefinitionError(f"{node.this} is not a finite number")
    return Term(f"'{number!r}'::float8", "float8")


def _convert_term(term: Term, node: exp.Expr, data_type: DataType) -> str:
    if term.data_type == data_type:
        return term.sql
    if term.data_type == "unknown" or (term.data_type, data_type) == ("bigint", "float8"):
        return f"{term.sql}::{data_type}"
    if data_type == "date" and node.is_string:
        try:
            return f"'{date.fromisoformat(node.this)}'::date"
        except ValueError:
            raise DefinitionError(f"{_format_node(node)} is not a date in the form YYYY-MM-DD") from None
    hint = f". Put it in quotes: '{node.sql()}'" if data_type == "text" and node.is_number else ""
    raise DefinitionError(
        f"{_format_node(node)} is {TYPE_LABELS[term.data_type]} where {TYPE_LABELS[data_type]} is needed{hint}"
    )


def _format_node(node: exp.Expr) -> str:
    return f"`{node.sql('postgres', comments=False)}`"
