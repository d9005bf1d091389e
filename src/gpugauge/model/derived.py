"""Counters that are worked out from others."""

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from gpugauge.columns.arrays import Floats
from gpugauge.model.errors import InputError

# In a formula: the measured time in nanoseconds of the dispatch, the scope or the whole.
TIME = "time"

Formula = Callable[[Mapping[str, Floats]], Floats]

_OPERATORS = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
_FUNCTIONS = {"min": np.minimum, "max": np.maximum}
_GRAMMAR = (
    "A formula holds counters' names, numbers, time, + - * / **, brackets, min() and max(). "
    "Put a name with spaces or other signs in quotes."
)


@dataclass(frozen=True)
class Derived:
    """A counter defined by a formula, as in Derived("per_block", "dram__bytes.sum / sm__ctas_launched.sum").

    The formula is worked out anew for each dispatch, each scope and the whole, from the values that its
    inputs have there, so a ratio is never a sum or a mean of ratios. It is parsed, never run as Python.
    """

    name: str
    formula: str
    unit: str | None = None
    description: str | None = None
    inputs: tuple[str, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and isinstance(self.formula, str)):
            raise InputError(
                'A derived counter needs a name and a formula as text, as in gg.Derived("share", "a / b"); '
                f"got {self.name!r} and {self.formula!r}."
            )
        inputs = _parse(self.formula)[1]
        if not set(inputs) - {TIME}:
            raise InputError(f"The formula {self.formula!r} names no counter. {_GRAMMAR}")
        object.__setattr__(self, "inputs", inputs)

    def evaluate(self, values: Mapping[str, Floats]) -> Floats:
        """NaN where an input is NaN or the formula has no finite value, as when it divides by zero."""
        with np.errstate(all="ignore"):
            result = _parse(self.formula)[0](values)
        return np.where(np.isfinite(result), result, np.nan)


@functools.lru_cache(maxsize=256)
def _parse(formula: str) -> tuple[Formula, tuple[str, ...]]:
    inputs: list[str] = []
    try:
        # The brackets let a formula run over several lines.
        built = _build(ast.parse(f"({formula}\n)", mode="eval").body, inputs)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise InputError(f"The formula {formula!r} cannot be read. {_GRAMMAR}") from error
    return built, tuple(dict.fromkeys(inputs))


def _build(node: ast.expr, inputs: list[str]) -> Formula:
    match node:
        case ast.Constant(value=int() | float() as number):
            constant = np.array(float(number))
            return lambda _: constant
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _applying(np.subtract, [ast.Constant(0), operand], inputs)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _applying(_OPERATORS[type(op)], [left, right], inputs)
        case ast.Call(func=ast.Name(id=called), args=[_, *_] as args, keywords=[]) if called in _FUNCTIONS:
            return _applying(_FUNCTIONS[called], args, inputs)
    name = _name(node)
    inputs.append(name)
    return lambda values: values[name]


def _applying(operation: np.ufunc, operands: list[ast.expr], inputs: list[str]) -> Formula:
    parts = [_build(operand, inputs) for operand in operands]
    return lambda values: functools.reduce(operation, (part(values) for part in parts))


def _name(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name) | ast.Constant(value=str() as name):
            return name
        case ast.Attribute(value=base, attr=suffix):
            return f"{_name(base)}.{suffix}"
    raise ValueError(f"{type(node).__name__} is not allowed")
