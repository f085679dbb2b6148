"""Finds the 32-bit integers that fewer bits can hold: the operands of quantized products, which CPUs multiply two or
four at a time."""

from collections.abc import Callable

import numpy as np

from clinfer.compiler.passes.rewrite import split_constant
from clinfer.graph import Constant, DType, Graph, Tensor
from clinfer.graph.operators.movement import VIEWS

Bounds = tuple[int, int]


def extremes(constant: Constant) -> Bounds:
    values = constant.array()
    return (int(values.min()), int(values.max())) if values.size else (0, 0)


def narrow_operands(graph: Graph, extremes: Callable[[Constant], Bounds], to_bytes: bool) -> dict[Tensor, DType]:
    """Bytes that were widened and perhaps moved by a zero point, and the weights that they are multiplied by.

    With `to_bytes`, a product of unsigned by signed bytes keeps both as they are. All else gets 16 bits.
    """
    bounds: dict[Tensor, Bounds] = {}
    stored: dict[Tensor, DType] = {}

    def store(tensor: Tensor, low: int, high: int, byte: type | None) -> None:
        allowed = (byte, np.int16) if byte and to_bytes and stored.get(tensor) != np.int16 else (np.int16,)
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
            store(node.inputs[1], *extremes(weights), np.int8 if stored.get(source) == np.uint8 else None)
        if node in bounds:
            store(node, *bounds[node], np.uint8)
    return stored
