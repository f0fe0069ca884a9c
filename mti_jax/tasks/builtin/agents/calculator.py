"""The calculator tool, which evaluates a syntax tree and never executes its input as code."""

import ast
import operator
import re
from typing import Any

MAX_MAGNITUDE = 1e15  # integers up to this are exact in float64
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


# The function's name, parameter and docstring are part of the agent's prompt.
def calculate(expression: str) -> float:
    """Works out arithmetic."""
    if not re.fullmatch(r"[0-9 .+\-*/%()]+", expression):
        raise ValueError(f"expression={expression!r} is not allowed; use numbers, parentheses and + - * / %")
    return _evaluate_node(ast.parse(expression.strip(), mode="eval").body)


def _evaluate_node(node: ast.expr) -> float:
    """Evaluate `node` in floats, so that a huge power overflows instead of exhausting memory."""
    match node:
        case ast.Constant(int() | float() as constant):
            value = float(constant)
        case ast.UnaryOp(operation, operand):
            value = _OPERATORS[type(operation)](_evaluate_node(operand))
        case ast.BinOp(left, operation, right):
            value = _OPERATORS[type(operation)](_evaluate_node(left), _evaluate_node(right))
        case _:
            raise ValueError(f"{ast.unparse(node)!r} is not an arithmetic expression")
    if isinstance(value, complex) or abs(value) > MAX_MAGNITUDE:
        raise ValueError(f"the value {value:g} must be real, with a magnitude of at most {MAX_MAGNITUDE:g}")
    return value
