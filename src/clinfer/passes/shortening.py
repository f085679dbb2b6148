"""Finds the 32-bit integers that 16 bits can hold: the operands of quantized products, which CPUs multiply in pairs."""

from collections.abc import Callable

import numpy as np

from clinfer.graph import Constant, Graph, Tensor
from clinfer.graph.operators.movement import VIEWS
from clinfer.passes.rewrite import split_constant

LARGEST_OFFSET = 1 << 14


def fits_short(constant: Constant) -> bool:
    values = constant.array()
    return bool(values.size and max(-int(values.min()), int(values.max())) <= LARGEST_OFFSET)


def shortenable(graph: Graph, fits: Callable[[Constant], bool]) -> set[Tensor]:
    """Bytes that were widened and perhaps moved by a zero point, and the weights that they are multiplied by."""
    widened: set[Tensor] = set()
    short: set[Tensor] = set()
    for node in graph.nodes:
        if node.dtype != np.int32 or not node.inputs:
            continue
        moved = split_constant(node) if node.op in ("add", "sub") else None
        is_centred = moved and moved[0] in widened and moved[1].constant and fits(moved[1].constant)
        is_view = node.op in VIEWS and node.inputs[0] in short
        if node.op == "cast" and node.inputs[0].dtype.itemsize == 1:
            widened.add(node)
        if node in widened or is_centred or is_view:
            short.add(node)
        elif node.op in ("conv", "matmul") and node.inputs[1].constant and fits(node.inputs[1].constant):
            short.add(node.inputs[1])
    return short
