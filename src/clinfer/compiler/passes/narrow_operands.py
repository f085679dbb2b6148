"""Finds the 32-bit integers that fewer bits can hold: the operands of quantized products, which are multiplied two or
four at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from clinfer.compiler.passes.rewrite import split_constant
from clinfer.graph import Constant, DType, Graph, Tensor
from clinfer.graph.operators.movement import VIEWS
from clinfer.targets.target import Target

Bounds = tuple[int, int]
PAIRED_BYTES_REACH = 64
"""AVX2 saturates the sum of two products of bytes at 16 bits, which weights up to this size cannot exceed."""


def extremes(constant: Constant) -> Bounds:
    values = constant.array()
    return (int(values.min()), int(values.max())) if values.size else (0, 0)


def widened_bounds(graph: Graph, extremes: Callable[[Constant], Bounds]) -> dict[Tensor, Bounds]:
    """Of the 32-bit integers that were widened from 8 or 16 bits, and perhaps moved by a zero point."""
    bounds: dict[Tensor, Bounds] = {}
    for node in graph.nodes:
        if node.dtype != np.int32 or not node.inputs:
            continue
        source, moved = node.inputs[0], split_constant(node) if node.op in ("add", "sub") else None
        if node.op == "cast" and source.dtype.name in ("int8", "uint8", "int16"):
            bounds[node] = np.iinfo(source.dtype).min, np.iinfo(source.dtype).max
        elif node.op in VIEWS and source in bounds:
            bounds[node] = bounds[source]
        elif moved and moved[0] in bounds and moved[1].constant:
            (low, high), (least, most) = bounds[moved[0]], extremes(moved[1].constant)
            bounds[node] = (low + least, high + most) if node.op == "add" else (low - most, high - least)
    return bounds


def narrow_operands(graph: Graph, extremes: Callable[[Constant], Bounds], target: Target) -> dict[Tensor, DType]:
    """Integers with such bounds, and the weights that they are multiplied by.

    A product of the target's left bytes by signed bytes keeps both as they are. All else gets 16 bits.
    """
    stored: dict[Tensor, DType] = {}

    def store(tensor: Tensor, low: int, high: int, bytes_: Sequence[str]) -> None:
        allowed = ("int16",) if stored.get(tensor) == np.int16 else (*bytes_, "int16")
        if fitting := [each for each in allowed if np.iinfo(each).min <= low and high <= np.iinfo(each).max]:
            stored[tensor] = np.dtype(fitting[0])

    for node, bounds in widened_bounds(graph, extremes).items():
        store(node, *bounds, target.left_bytes)
    for node in graph.nodes:
        if node.dtype == np.int32 and node.op in ("conv", "matmul") and (weights := node.inputs[1].constant):
            (low, high), left = extremes(weights), stored.get(node.inputs[0])
            store(node.inputs[1], low, high, ["int8"] * _takes_bytes(target, left, max(-low, high)))
    return stored


def _takes_bytes(target: Target, left: DType | None, reach: int) -> bool:
    """Whether it multiplies such a left operand by weights in bytes, the largest of which is ±`reach`."""
    if left is None or left.itemsize > 1:
        return False
    if target.multiplies_by_lane:  # Without dot products, Arm multiplies 16 bits into 32.
        return bool(target.byte_dots)
    return not target.pair_product or (left == np.uint8 and (target.byte_product or reach <= PAIRED_BYTES_REACH))
