"""Merges a convolution's narrow groups until they fill a vector. Zeros in the weights keep them apart."""

from collections.abc import Mapping

import numpy as np

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor


def widen_groups(graph: Graph, lanes: int) -> Graph:
    def widen(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "conv" or node.inputs[1].constant is None:
            return None
        x, weights = (new[each] for each in node.inputs)
        (*window, channels, filters), groups = weights.shape, node.attrs["groups"]
        width = filters // groups
        merged = max((count for count in range(2, lanes // width + 1) if groups % count == 0), default=1)
        if merged == 1 or channels == 1:
            return None
        own = np.arange(filters) // width % merged == np.arange(merged)[:, None, None]
        spread = b.where(b.constant(own), b.reshape(weights, (*window, 1, channels, filters)), 0)
        wide = b.reshape(spread, (*window, merged * channels, filters))
        return b.node("conv", [x, wide], **{**node.attrs, "groups": groups // merged})

    return rewrite(graph, widen)
