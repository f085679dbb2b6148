"""Merges a convolution's narrow groups until they fill a vector or a matrix. Zeros in the weights keep them apart."""

from collections.abc import Mapping

import numpy as np

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor
from clinfer.targets.target import Target

MATRIX_SIDE = 16
MATRIX_GROUP = 32
"""The channels that a group is widened to for matrix instructions, as far as the groups divide evenly."""
WIDEST_GROUP = 128
"""A group may outgrow `MATRIX_GROUP` up to this, if nothing narrower is a multiple of `MATRIX_SIDE`."""


def widen_groups(graph: Graph, target: Target, half: bool) -> Graph:
    on_matrices = half and bool(target.matrix_instructions or target.matrix_unit)

    def widen(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "conv" or node.inputs[1].constant is None or node.inputs[1].shape[-2] == 1:
            return None
        x, weights = (new[each] for each in node.inputs)
        (*window, channels, filters), groups = weights.shape, node.attrs["groups"]
        width = filters // groups
        if target.cpu:
            merged = max((count for count in range(2, target.lanes // width + 1) if groups % count == 0), default=1)
        else:
            merged = _for_matrices(groups, channels, width) if node.dtype.kind == "f" else 1
        if merged == 1:
            return None
        own = np.arange(filters) // width % merged == np.arange(merged)[:, None, None]
        spread = b.where(b.constant(own), b.reshape(weights, (*window, 1, channels, filters)), 0)
        wide = b.reshape(spread, (*window, merged * channels, filters))
        return b.node("conv", [x, wide], **{**node.attrs, "groups": groups // merged})

    return rewrite(graph, widen) if target.cpu or on_matrices else graph


def _for_matrices(groups: int, channels: int, filters: int) -> int:
    """How many groups, each of so many channels and filters, become one."""
    width = max(channels, filters)
    counts = range(1, WIDEST_GROUP // width + 1)
    even = [count for count in counts if groups % count == 0 and count * channels % MATRIX_SIDE == 0]
    return max((count for count in even if count * width <= MATRIX_GROUP), default=min(even, default=1))
