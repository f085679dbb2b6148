"""Operators that combine whole axes. A reduced axis stays, with extent 1."""

from typing import Any

import numpy as np

from clinfer.graph.operators.base import Kind, Operator, Signature, require, widened
from clinfer.graph.tensor import Array, DType, Shape, Tensor

COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(combiner: str, dtype: DType) -> float:
    """The result of combining no elements."""
    if combiner in ("sum", "prod"):
        return int(combiner == "prod")
    if dtype.kind == "f":
        return -np.inf if combiner == "max" else np.inf
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if combiner == "max" else highest


def _infer_reduce(x: Tensor, *, combiner: str, axes: Shape) -> Signature:
    require(x.dtype.kind in ("fiub" if combiner in ("max", "min") else "fiu"), "it does not take {}", x.dtype)
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape)), x.dtype


def _reduce(x: Array, *, combiner: str, axes: Shape) -> Any:
    total = np.float64 if x.dtype.kind == "f" else x.dtype
    return COMBINERS[combiner].reduce(x, axes, total, keepdims=True, initial=identity(combiner, x.dtype))


def _infer_softmax(x: Tensor, *, axis: int) -> Signature:
    require(x.dtype.kind == "f", "it does not take {}", x.dtype)
    return x.shape, x.dtype


def softmax(x: Array, *, axis: int) -> Any:
    powers = np.exp(widened(x) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


OPERATORS: dict[str, Operator] = {
    "reduce": Operator(Kind.REDUCTION, _infer_reduce, _reduce),
    "softmax": Operator(Kind.REDUCTION, _infer_softmax, softmax),
}
