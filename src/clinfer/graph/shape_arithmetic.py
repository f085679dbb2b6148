"""Folds operators on small tensors of dimensions, such as what follows from a `Shape`, into formulas."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from clinfer.graph.dims import Dim, is_symbolic, same
from clinfer.graph.operators import OPERATORS, Kind, compute
from clinfer.graph.tensor import Array, DType, Shape, Tensor

MOST_ELEMENTS = 64

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "max": max,
    "min": min,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "floor_div": operator.floordiv,
    "mod": operator.mod,
    "div": lambda a, b: abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1),
    "fmod": lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    **dict.fromkeys(["cast", "floor", "ceil", "round", "round_away"], lambda a: a),
}
_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_SELECTORS = {"where": 0, "gather": 1, "gather_elements": 1, "scatter": 1}
"""Which operand of these decides where elements go."""


class _NoFormula(Exception):
    """An element is no whole number, or not exact in its type."""


def elements_of(tensor: Tensor) -> list[Any] | None:
    """The numbers and formulas in a small tensor that does not depend on data."""
    if tensor.op == "dims":
        return list(tensor.attrs["values"])
    if tensor.constant is None or tensor.size > MOST_ELEMENTS or tensor.dtype.kind not in "biuf":
        return None
    return list(tensor.constant.array().ravel().tolist())


def holds_exactly(dtype: DType, size: int) -> bool:
    """Whether the type holds a formula's value. Kernels take it as 32 bits."""
    if dtype.kind not in "iuf" or dtype.itemsize < 4:
        return False
    limit = 2**24 if dtype == np.float32 else 2**31 - 1
    return (0 if dtype.kind == "u" else -limit) <= size <= limit


def fold(op: str, inputs: Sequence[Tensor], attrs: Mapping[str, Any], shape: Shape, dtype: DType) -> list[Any] | None:
    """The result's elements, if they are formulas."""
    if is_symbolic((shape, *attrs.values())) or math.prod(shape) > MOST_ELEMENTS:
        return None
    try:
        if (op in ("floor", "ceil") or (op == "cast" and dtype.kind in "iu")) and inputs[0].op in ("div", "mul"):
            return _rounded_ratio(op, inputs[0], dtype)
        if not any(each.op == "dims" for each in inputs):
            return None
        elements: list[Any] = []
        places = [_placed(each, elements) for each in inputs]
        if OPERATORS[op].kind is Kind.MOVEMENT or op == "where" or (op, attrs.get("combiner")) == ("scatter", "last"):
            return _moved(op, inputs, attrs, places, elements)
        if op == "reduce" and math.prod(shape) == 1 and elements:
            combine = functools.partial(_apply, _COMBINERS[attrs["combiner"]], {}, dtype, dtype)
            return [functools.reduce(combine, elements)]
        if op not in _FUNCTIONS:
            return None
        rows = np.stack(np.broadcast_arrays(*places), -1).reshape(-1, len(inputs))
        return [_apply(op, attrs, inputs[0].dtype, dtype, *(elements[at] for at in row)) for row in rows]
    except (_NoFormula, ZeroDivisionError):
        return None


def _placed(tensor: Tensor, elements: list[Any]) -> Array:
    """Appends the tensor's elements, and gives their places in its shape."""
    own = elements_of(tensor)
    if own is None or is_symbolic(tensor.shape):
        raise _NoFormula
    elements += own
    return np.arange(len(elements) - len(own), len(elements)).reshape(tensor.shape)


def _moved(
    op: str, inputs: Sequence[Tensor], attrs: Mapping[str, Any], places: list[Array], elements: list[Any]
) -> list[Any] | None:
    if op in _SELECTORS:
        selector = inputs[_SELECTORS[op]].constant
        if selector is None:
            return None
        places[_SELECTORS[op]] = selector.array()
    return None if op == "resample" else [elements[at] for at in compute(op, attrs, np.dtype(int), *places).flat]


def _whole(number: Any) -> int:
    if isinstance(number, float) and not number.is_integer():
        raise _NoFormula
    return number if isinstance(number, Dim) else int(number)


def _apply(op: str, attrs: Mapping[str, Any], given: DType, dtype: DType, *numbers: Any) -> Any:
    if not is_symbolic(numbers):
        return compute(op, attrs, dtype, *(np.array(each, given) for each in numbers)).item()
    numbers = tuple(map(_whole, numbers))
    if op == "div" and given.kind == "f" and not same(numbers[0] % numbers[1], 0):
        raise _NoFormula
    result = _FUNCTIONS[op](*numbers)
    if dtype.kind == "b":
        return bool(result)
    if not holds_exactly(dtype, result):
        raise _NoFormula
    return result


def _rounded_ratio(op: str, ratio: Tensor, dtype: DType) -> list[Any] | None:
    """Exports work out an extent such as `int(height * 0.5)` or `ceil(length / 7)` in floats."""
    if ratio.dtype.kind != "f" or not any(each.op == "dims" for each in ratio.inputs):
        return None
    elements: list[Any] = []
    places = np.broadcast_arrays(*(_placed(each, elements) for each in ratio.inputs))
    results = []
    for left, right in zip(*([elements[at] for at in each.flat] for each in places), strict=True):
        (a, b), (c, d) = _as_ratio(left), _as_ratio(right)
        above, below = (a * c, b * d) if ratio.op == "mul" else (a * d, b * c)
        # Within this bound the float's own rounding cannot cross a whole number.
        if below <= 0 or not holds_exactly(ratio.dtype, above):
            return None
        up = op == "ceil" or (op == "cast" and above < 0)
        results.append(-(-above // below) if up else above // below)
    return results if all(holds_exactly(dtype, each) for each in results) else None


def _as_ratio(number: Any) -> tuple[int, int]:
    if isinstance(number, Dim):
        return number, 1
    if not math.isfinite(number) or Fraction(number).denominator > 1024:
        raise _NoFormula
    return Fraction(number).as_integer_ratio()
