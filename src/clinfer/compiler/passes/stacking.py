"""Rebuilds long concatenations from ones of a few parts each.

Each part is an argument of its kernel, so this bounds the arguments.
"""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor

STACKED_PARTS = 16


def stack_evenly(graph: Graph) -> Graph:
    return rewrite(graph, _stack)


def _stack(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
    if node.op != "concat" or len(node.inputs) <= STACKED_PARTS:
        return None
    axis, parts = node.attrs["axis"], [new[part] for part in node.inputs]
    while len(parts) > 1:
        parts = [b.concat(parts[at : at + STACKED_PARTS], axis) for at in range(0, len(parts), STACKED_PARTS)]
    return parts[0]
