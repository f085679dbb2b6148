"""Recognises and builds the nodes that QuantizeLinear and DequantizeLinear become, for bytes with one scale."""

from typing import NamedTuple

import numpy as np

from clinfer.compiler.passes.rewrite import scalar_of
from clinfer.graph import Builder, DType, Tensor

BYTES = ("int8", "uint8")


class Quantized(NamedTuple):
    """Bytes that stand for (stored − zero) × scale."""

    stored: Tensor
    scale: float
    zero: int


class Grid(NamedTuple):
    """What floats are rounded to: (stored − zero) × scale, for every `stored` of the type."""

    dtype: DType
    scale: float
    zero: int


def number_in(node: Tensor, op: str) -> float | None:
    """c, if the node is `x op c` in single precision."""
    if node.op != op or node.dtype != np.float32 or node.inputs[0].shape != node.shape:
        return None
    return scalar_of(node.inputs[1])


def _is_scale(number: float | None) -> bool:
    return number is not None and 1e-15 < number < 1e15


def _zero_point(node: Tensor, op: str) -> tuple[Tensor, float]:
    zero = number_in(node, op)
    return (node, 0) if zero is None else (node.inputs[0], zero)


def _is_in(zero: float, dtype: DType) -> bool:
    return dtype.name in BYTES and np.iinfo(dtype).min <= zero <= np.iinfo(dtype).max and zero == int(zero)


def dequantized_from(node: Tensor) -> Quantized | None:
    """The bytes, if the node is the end of their dequantization."""
    if not (scale := number_in(node, "mul")) or not _is_scale(scale):
        return None
    wide, zero = _zero_point(node.inputs[0], "sub")
    if wide.op != "cast" or not _is_in(zero, wide.inputs[0].dtype):
        return None
    return Quantized(wide.inputs[0], scale, int(zero))


def rounded_from(node: Tensor) -> tuple[Tensor, int] | None:
    """(x, zero), if the node is the byte that is nearest to round(x) + zero."""
    if node.op != "cast" or node.dtype.name not in BYTES:
        return None
    limits, upper = np.iinfo(node.dtype), node.inputs[0]
    if number_in(upper, "min") != limits.max or number_in(upper.inputs[0], "max") != limits.min:
        return None
    whole, zero = _zero_point(upper.inputs[0].inputs[0], "add")
    return (whole.inputs[0], int(zero)) if whole.op == "round" and _is_in(zero, node.dtype) else None


def quantized_from(node: Tensor) -> tuple[Tensor, Grid] | None:
    """The floats, if the node is the end of their quantization."""
    if not (rounded := rounded_from(node)):
        return None
    steps, zero = rounded
    scale = number_in(steps, "div")
    return (steps.inputs[0], Grid(node.dtype, scale, zero)) if scale and _is_scale(scale) else None


def dequantize(b: Builder, x: Quantized) -> Tensor:
    return b.mul(b.sub(b.cast(x.stored, np.float32), x.zero), x.scale)


def quantize(b: Builder, x: Tensor, grid: Grid) -> Tensor:
    limits = np.iinfo(grid.dtype)
    return b.cast(b.clip(b.add(b.apply("round", b.div(x, grid.scale)), grid.zero), limits.min, limits.max), grid.dtype)
