"""Operators that work on each element alone. Operands have one rank and broadcast as in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from clinfer.graph.dims import same
from clinfer.graph.operators.base import Kind, Operator, Signature, require, widened
from clinfer.graph.tensor import Array, DType, Shape, Tensor

BOOL = np.dtype(np.bool_)
_WORD = np.dtype(np.uint32)


def broadcast_shape(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if not same(shape, result):
            extents = [_broadcast_extent(a, b) for a, b in zip(result, shape, strict=True)]
            require(all(each is not None for each in extents), "shapes {} and {} do not broadcast", result, shape)
            result = tuple(each for each in extents if each is not None)
    return result


def _broadcast_extent(a: int, b: int) -> int | None:
    """What needs no guard is tried first."""
    if same(a, 1) or same(b, 1):
        return b if same(a, 1) else a
    return a if a == b or b == 1 else b if a == 1 else None


def _operator(compute: Callable[..., Any], kinds: str, result: DType | None = None) -> Operator:
    """`kinds` lists the NumPy type kinds that it takes."""

    def infer(*operands: Tensor) -> Signature:
        dtype = operands[0].dtype
        require(dtype.kind in kinds, "it does not take {}", dtype)
        require(operands[-1].dtype == dtype, "its operands are {} and {}", dtype, operands[-1].dtype)
        return broadcast_shape(*(operand.shape for operand in operands)), dtype if result is None else result

    return Operator(Kind.ELEMENTWISE, infer, lambda *arrays: compute(*map(widened, arrays)))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _floor_divide(a: Array, b: Array) -> Any:
    return np.floor(a / b) if a.dtype.kind == "f" else a // b


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b)
    return np.where(b >= 0, np.power(a, np.maximum(b, 0)), np.where(np.abs(a) == 1, np.power(a, b & 1), 0))


def _mul_high_rounded(a: Array, b: Array) -> Any:
    return np.minimum((a.astype(np.int64) * b + (1 << 30)) >> 31, 2**31 - 1)


def _mul_high_up(a: Array, b: Array) -> Any:
    return (a.astype(np.int64) * b + (1 << 30)) >> 32


def _mul_high_away(a: Array, b: Array) -> Any:
    product = a.astype(np.int64) * b
    return (product + np.where(product < 0, -(1 << 30), 1 << 30)) >> 32


def _shift_right_rounded(x: Array, count: Array) -> Any:
    mask = (np.int64(1) << count) - 1
    return (x >> count) + ((x & mask) > (mask >> 1) + (x < 0))


def _word(x: Array, index: int) -> Any:
    return (x >> (32 * index)).astype(_WORD)


def _joined(low: Array, high: Array, *, dtype: DType) -> Any:
    return high.astype(dtype) << 32 | low.astype(dtype)


def _infer_where(condition: Tensor, a: Tensor, b: Tensor) -> Signature:
    require(condition.dtype == BOOL, "its condition is {}, not bool", condition.dtype)
    require(a.dtype == b.dtype, "its operands are {} and {}", a.dtype, b.dtype)
    return broadcast_shape(condition.shape, a.shape, b.shape), a.dtype


def _infer_cast(x: Tensor, *, dtype: DType) -> Signature:
    return x.shape, dtype


def _infer_quantize(x: Tensor, *, dtype: DType, zero: int, low: int, high: int) -> Signature:
    require(x.dtype == np.float32 and dtype.itemsize == 1, "it makes bytes of floats, not {} of {}", dtype, x.dtype)
    return x.shape, dtype


def _quantize(x: Array, *, dtype: DType, zero: int, low: int, high: int) -> Any:
    return np.clip(np.rint(x) + zero, low, high).astype(dtype)


def _infer_bitcast(x: Tensor, *, dtype: DType) -> Signature:
    require(x.dtype.itemsize == dtype.itemsize, "{} and {} differ in size", x.dtype, dtype)
    return x.shape, dtype


_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,  # halves go to the even neighbour
    "round_away": _round_away,  # halves go away from zero
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}

OPERATORS: dict[str, Operator] = {
    **{name: _operator(function, "f") for name, function in _FLOAT_FUNCTIONS.items()},
    "neg": _operator(np.negative, "fiu"),
    "abs": _operator(np.abs, "fiu"),
    "sign": _operator(np.sign, "fiu"),
    "add": _operator(np.add, "fiu"),
    "sub": _operator(np.subtract, "fiu"),
    "mul": _operator(np.multiply, "fiu"),
    "div": _operator(_divide, "fiu"),  # integers round towards zero, and dividing one by zero gives zero
    "floor_div": _operator(_floor_divide, "fiu"),
    "mod": _operator(np.mod, "fiu"),  # with the divisor's sign
    "fmod": _operator(np.fmod, "fiu"),  # with the dividend's sign
    "pow": _operator(_power, "fiu"),
    "max": _operator(np.maximum, "fiub"),
    "min": _operator(np.minimum, "fiub"),
    "not": _operator(np.invert, "iub"),  # these four are logical on bool and bitwise on integers
    "and": _operator(np.bitwise_and, "iub"),
    "or": _operator(np.bitwise_or, "iub"),
    "xor": _operator(np.bitwise_xor, "iub"),
    "shift_left": _operator(np.left_shift, "iu"),
    "shift_right": _operator(np.right_shift, "iu"),
    # Fixed-point steps on int32: a·b / 2³¹ with halves rounded up, and x / 2ⁿ with halves away from zero.
    "mul_high_rounded": _operator(_mul_high_rounded, "i"),
    "shift_right_rounded": _operator(_shift_right_rounded, "i"),
    # The high word of a·b + 2³⁰, and of the same with that taken from a negative product instead.
    "mul_high_up": _operator(_mul_high_up, "i"),
    "mul_high_away": _operator(_mul_high_away, "i"),
    "equal": _operator(np.equal, "fiub", BOOL),
    "less": _operator(np.less, "fiub", BOOL),
    "less_equal": _operator(np.less_equal, "fiub", BOOL),
    "isnan": _operator(np.isnan, "f", BOOL),
    "copy": Operator(Kind.ELEMENTWISE, lambda x: (x.shape, x.dtype), lambda x: x),  # gives a tensor memory of its own
    "where": Operator(Kind.ELEMENTWISE, _infer_where, np.where),
    "cast": Operator(Kind.ELEMENTWISE, _infer_cast, lambda x, *, dtype: x.astype(dtype)),
    "quantize": Operator(Kind.ELEMENTWISE, _infer_quantize, _quantize),
    "bitcast": Operator(Kind.ELEMENTWISE, _infer_bitcast, lambda x, *, dtype: x.view(dtype)),
    # Between 64-bit integers in memory and their low and high uint32, on a device that has no longer type.
    "word": Operator(Kind.ELEMENTWISE, lambda x, *, index: (x.shape, _WORD), lambda x, *, index: _word(x, index)),
    "joined": Operator(Kind.ELEMENTWISE, lambda low, high, *, dtype: (low.shape, dtype), _joined),
}
