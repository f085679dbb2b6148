"""Finds the 32-bit integers that fewer bits can hold: the operands of quantized products, which are multiplied two or
four at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from clinfer.compiler.passes.rewrite import split_constant
from clinfer.graph import Constant, DType, Graph, Tensor
from clinfer.graph.operators.movement import VIEWS
from clinfer.targets.target import Target

Bounds = tuple[int, int]


def extremes(constant: Constant) -> Bounds:
    values = constant.array()
    return (int(values.min()), int(values.max())) if values.size else (0, 0)


def narrow_operands(graph: Graph, extremes: Callable[[Constant], Bounds], target: Target) -> dict[Tensor, DType]:
    """Bytes that were widened and perhaps moved by a zero point, and the weights that they are multiplied by.

    A product of the target's left bytes by signed bytes keeps both as they are, unless the target only multiplies
    pairs. All else gets 16 bits.
    """
    bounds: dict[Tensor, Bounds] = {}
    stored: dict[Tensor, DType] = {}
    in_pairs = target.pair_product and not target.byte_product

    def store(tensor: Tensor, low: int, high: int, bytes_: Sequence[str]) -> None:
        allowed = ("int16",) if stored.get(tensor) == np.int16 else (*bytes_, "int16")
        if fitting := [each for each in allowed if np.iinfo(each).min <= low and high <= np.iinfo(each).max]:
            stored[tensor] = np.dtype(fitting[0])

    for node in graph.nodes:
        if node.dtype != np.int32 or not node.inputs:
            continue
        source, moved = node.inputs[0], split_constant(node) if node.op in ("add", "sub") else None
        if node.op == "cast" and source.dtype.name in ("int8", "uint8"):
            bounds[node] = np.iinfo(source.dtype).min, np.iinfo(source.dtype).max
        elif node.op in VIEWS and source in bounds:
            bounds[node] = bounds[source]
        elif moved and moved[0] in bounds and moved[1].constant:
            (low, high), (least, most) = bounds[moved[0]], extremes(moved[1].constant)
            bounds[node] = (low + least, high + most) if node.op == "add" else (low - most, high - least)
        elif node.op in ("conv", "matmul") and (weights := node.inputs[1].constant):
            by_bytes = not in_pairs and source in stored and stored[source].itemsize == 1
            store(node.inputs[1], *extremes(weights), ["int8"] * by_bytes)
        if node in bounds:
            store(node, *bounds[node], target.left_bytes)
    return stored
