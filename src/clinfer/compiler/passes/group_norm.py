"""Gives a group norm back the axes that it merged. Merged, they would tie it to the channels-first layout."""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import is_symbolic
from clinfer.graph.operators import OPERATORS, Kind


def split_group_axes(graph: Graph) -> Graph:
    consumers = graph.consumers()
    # Old nodes of [batch, groups, elements] as [batch, groups, channels, *spatial], with the norm that they belong to.
    split: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if _merges_groups(node) and any(map(_reduces_groups, consumers[node])):
            batch, channels, *spatial = node.inputs[0].shape
            whole = b.reshape(new[node.inputs[0]], (batch, node.shape[1], channels // node.shape[1], *spatial))
            split[node] = whole, whole
            return None
        norms = {split[each][1] for each in node.inputs if each in split}
        if len(norms) != 1 or not all(each in split or each.shape[2:] == (1,) for each in node.inputs):
            return None
        (whole,) = norms
        if _reduces_groups(node):
            attrs = {**node.attrs, "axes": tuple(range(2, whole.rank))}
        elif OPERATORS[node.op].kind is Kind.ELEMENTWISE:
            attrs = dict(node.attrs)
        else:
            return None
        ones = (1,) * (whole.rank - 2)
        operands = [
            split[each][0] if each in split else b.reshape(new[each], each.shape[:2] + ones) for each in node.inputs
        ]
        split[node] = b.node(node.op, operands, **attrs), whole
        return b.reshape(split[node][0], node.shape)

    return rewrite(graph, replace)


def _merges_groups(node: Tensor) -> bool:
    if node.op != "reshape" or node.rank != 3 or node.inputs[0].rank not in (3, 4, 5):
        return False
    batch, channels, *_ = node.inputs[0].shape
    groups = node.shape[1]
    return (
        not is_symbolic((channels, groups)) and node.shape[0] == batch and channels > groups and not channels % groups
    )


def _reduces_groups(node: Tensor) -> bool:
    return node.op == "reduce" and node.attrs["axes"] == (2,)
