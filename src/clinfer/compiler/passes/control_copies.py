"""Gives memory of its own to what a loop or branch must place itself. A copy mostly joins its producer's stores."""

from collections.abc import Collection, Mapping

from clinfer.compiler.passes.rewrite import rewrite, with_inputs
from clinfer.graph import Builder, Graph, Tensor


def copy_for_control(graph: Graph, is_body: bool, moving: Collection[Tensor]) -> Graph:
    """`moving` are the inputs whose place changes with each round of the loop that the graph is the body of."""

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op not in ("loop", "branch"):
            return None
        states, scanned = node.attrs.get("states", 0), node.attrs.get("scanned", 0)
        operands = [new[each] for each in node.inputs]
        for at, operand in enumerate(operands):
            source = operand.inputs[0] if operand.op == "reshape" else operand
            if at < states or source in moving or (source.constant and (at < states + scanned or node.op == "branch")):
                operands[at] = _copy(operand, node)
        return with_inputs(b, node, operands)

    graph = rewrite(graph, replace)
    return Graph(graph.inputs, {name: _copy(x, x) for name, x in graph.outputs.items()}) if is_body else graph


def _copy(x: Tensor, owner: Tensor) -> Tensor:
    """Not through a builder, which would give the same tensor for the same operand."""
    return Tensor("copy", (x,), {}, x.shape, x.dtype, owner.layers)
