"""Reduces a large picture's pixels in two steps: each line, then the lines.

In one step a CPU has only a work-item for each vector of channels, and each of those strides through the whole picture.
"""

from collections.abc import Mapping

import numpy as np

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import typical

LEAST_ELEMENTS = 1 << 18
"""A smaller tensor stays in one core's cache."""
SHORTEST_LINE = 16


def reduce_by_lines(graph: Graph) -> Graph:
    return rewrite(graph, _replace)


def _replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
    if node.op != "reduce" or node.dtype != np.float32 or len(node.attrs["axes"]) < 2:
        return None
    x, inner = new[node.inputs[0]], node.attrs["axes"][-1]
    if inner != x.rank - 2 or x.shape[-1] == 1 or typical(x.shape[inner]) < SHORTEST_LINE:
        return None
    return by_lines(b, x, node) if typical(x.size) >= LEAST_ELEMENTS else None


def by_lines(b: Builder, x: Tensor, reduction: Tensor) -> Tensor:
    """The same reduction of `x`, with its last axis first."""
    (*outer, inner), combiner = reduction.attrs["axes"], reduction.attrs["combiner"]
    lines = b.node("reduce", [x], combiner=combiner, axes=(inner,))
    return b.node("reduce", [lines], combiner=combiner, axes=tuple(outer))
