"""Rearranges a network's input for Hopper's products, which read whole vectors.

The first convolution would gather its operand one number at a time, and again for each tap. Here one small kernel puts
the pixels of a stride together as channels, and the convolution becomes one of stride 1 over those.
"""

import math
from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import is_symbolic, typical
from clinfer.graph.operators.movement import VIEWS

LEAST_GATHERED = 1_000_000
"""Gathering fewer numbers takes less time than another kernel."""
PANEL = 64
"""So many filters share what is gathered."""


def regroup_stems(graph: Graph, half: bool) -> Graph:
    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "conv" or node.attrs["groups"] != 1 or set(node.attrs["dilations"]) != {1}:
            return None
        x, weights = (new[each] for each in node.inputs)
        if weights.constant is None or is_symbolic(node.attrs["pads"]):
            return None
        gathered = typical(math.prod(node.shape[:-1])) * math.prod(weights.shape[:-1]) * -(-weights.shape[-1] // PANEL)
        is_bytes = x.op == "cast" and x.inputs[0].dtype.name in ("int8", "uint8") and node.dtype == "int32"
        is_halves = node.dtype == "float16" or (half and node.dtype == "float32")
        is_awkward = weights.shape[-2] <= 4 or (x.dtype == "float32" and _is_input(x))
        if gathered < LEAST_GATHERED or not is_awkward or not (is_bytes or is_halves or node.dtype == "float32"):
            return None
        return _regrouped(b, node, x.inputs[0] if is_bytes else x, weights, 16 if is_bytes else 8 if is_halves else 4)

    return rewrite(graph, replace)


def _is_input(x: Tensor) -> bool:
    return _is_input(x.inputs[0]) if x.op in VIEWS else x.op == "input"


def _regrouped(b: Builder, node: Tensor, x: Tensor, weights: Tensor, vector: int) -> Tensor | None:
    strides, (*window, channels, filters), rank = node.attrs["strides"], weights.shape, x.rank - 2
    taps = [-(-size // stride) for size, stride in zip(window, strides, strict=True)]
    cells = [extent + count - 1 for extent, count in zip(node.shape[1:-1], taps, strict=True)]
    axes = zip(cells, strides, x.shape[1:-1], node.attrs["pads"], strict=True)
    pads = [(before, count * stride - extent - before) for count, stride, extent, (before, _) in axes]
    if is_symbolic(pads) and any(n < stride - 1 for (_, n), stride in zip(node.attrs["pads"], strides, strict=True)):
        return None  # Whether pixels are added or dropped would depend on the shape.
    depth, within = channels * math.prod(strides), range(1, 2 * rank, 2)
    spare = (0, -depth % vector)

    def split(counts: list[int]) -> list[int]:
        return [n for pair in zip(counts, strides, strict=True) for n in pair]

    x = b.reshape(b.pad(x, [(0, 0), *pads, (0, 0)], node.attrs.get("fill", 0)), (x.shape[0], *split(cells), channels))
    x = b.transpose(x, (0, *within, 2 * rank + 1, *(axis + 1 for axis in within)))
    x = b.pad(b.reshape(x, (x.shape[0], *cells, depth)), [(0, 0)] * (rank + 1) + [spare])
    x = b.cast(Tensor("copy", (x,), {}, x.shape, x.dtype, node.layers), node.dtype)

    whole = [(0, count * stride - size) for count, stride, size in zip(taps, strides, window, strict=True)]
    weights = b.reshape(b.pad(weights, [*whole, (0, 0), (0, 0)]), (*split(taps), channels, filters))
    weights = b.transpose(weights, (*range(0, 2 * rank + 1, 2), *within, 2 * rank + 1))
    weights = b.pad(b.reshape(weights, (*taps, depth, filters)), [(0, 0)] * rank + [spare, (0, 0)])
    return b.conv(x, weights, [1] * rank, [1] * rank, [(0, 0)] * rank)
