"""Evaluates the expressions of the built-in inputs on NumPy arrays. The compiler turns the same text into SQL."""

import ast
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from tbstore.db.compiler.model_inputs import DerivedInput

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": np.abs, "greatest": np.maximum}


@cache
def _parse_expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _evaluate_node(node: ast.expr, operands: Mapping[str, np.ndarray]) -> Any:
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return operands[node.id]
        case ast.BinOp():
            return _OPERATORS[type(node.op)](_evaluate_node(node.left, operands), _evaluate_node(node.right, operands))
        case ast.Call(func=ast.Name(id=name)):
            return _FUNCTIONS[name](*(_evaluate_node(argument, operands) for argument in node.args))
    raise NotImplementedError(f"The expression {ast.unparse(node)!r} has no NumPy equivalent.")


def evaluate_expressions(inputs: Mapping[str, DerivedInput], operands: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return each of `inputs`, which can refer to `operands` and to earlier inputs. All arrays have one shape."""
    results: dict[str, np.ndarray] = {}
    for name, derived in inputs.items():
        results[name] = _evaluate_node(_parse_expression(derived.expression), ChainMap(results, operands))
    return results
