"""Folds explicit padding into the convolution or pool that follows it."""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import layers_of, rewrite, scalar_of
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.operators.reduction import identity


def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def _fold(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
    if node.op not in ("conv", "pool") or node.inputs[0].op != "pad":
        return None
    pad, *weights = node.inputs
    batch, *spatial, channels = pad.attrs["pads"]
    harmless = scalar_of(pad.inputs[1]) == identity(node.attrs.get("combiner", "sum"), node.dtype)
    if pad.attrs["mode"] != "constant" or not harmless or any(batch + channels):
        return None
    pads = tuple((own[0] + more[0], own[1] + more[1]) for own, more in zip(node.attrs["pads"], spatial, strict=True))
    b.layers = layers_of(node, pad)
    return b.node(node.op, [new[each] for each in (pad.inputs[0], *weights)], **{**node.attrs, "pads": pads})
