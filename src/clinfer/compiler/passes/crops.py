"""Moves a crop of a convolution's result behind the arithmetic that follows it, which then joins the convolution.

A transposed convolution ends in such a crop, before its bias and activation.
"""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import rewrite, sole_consumers
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import typical
from clinfer.graph.operators import OPERATORS, Kind

MOST_GROWTH = 2
"""Of the elements that the arithmetic is done for."""


def sink_crops(graph: Graph) -> Graph:
    sole = sole_consumers(graph)
    # For each old node that is a crop of something, that crop in the old graph and the whole in the new.
    cropped: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def ends_convolution(crop: Tensor) -> bool:
        x = crop.inputs[0]
        while x in sole and x.op in ("reshape", "transpose"):
            x = x.inputs[0]
        return x in sole and x.op == "conv" and typical(x.size) <= MOST_GROWTH * typical(crop.size)

    def sink(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op == "slice" and {*node.attrs["steps"]} == {1} and ends_convolution(node):
            cropped[node] = node, new[node.inputs[0]]
        crops = {cropped[each][0] for each in node.inputs if each in cropped}
        if len(crops) != 1 or OPERATORS[node.op].kind is not Kind.ELEMENTWISE:
            return None
        (crop,) = crops
        cut = [axis for axis, extent in enumerate(crop.shape) if extent != crop.inputs[0].shape[axis]]
        others = [each for each in node.inputs if each not in cropped]
        if node.shape != crop.shape or any(each.shape[axis] != 1 for each in others for axis in cut):
            return None
        whole = b.node(node.op, [cropped[x][1] if x in cropped else new[x] for x in node.inputs], **node.attrs)
        cropped[node], b.layers = (crop, whole), crop.layers
        return b.node("slice", [whole], **crop.attrs)

    return rewrite(graph, sink)
