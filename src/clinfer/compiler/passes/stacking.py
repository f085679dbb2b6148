"""Rebuilds long concatenations from ones with a fixed number of parts.

Each part is an argument of its kernel. So this bounds the arguments, and the steps of an unrolled loop are gathered
by the same program however many there are.
"""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import typical
from clinfer.graph.operators import OPERATORS, Kind

STACKED_PARTS = 16


def stack_evenly(graph: Graph) -> Graph:
    return rewrite(graph, _stack)


def _stack(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
    if node.op != "concat" or not (len(node.inputs) >= STACKED_PARTS or _gathers_steps(node)):
        return None
    axis, parts = node.attrs["axis"], [new[part] for part in node.inputs]
    # Spare places repeat a part and are cut off. There is always one, so that the cut is always there too.
    filler = min(parts, key=lambda part: typical(part.size))
    parts.append(filler)
    while len(parts) > 1:
        parts += [filler] * (-len(parts) % STACKED_PARTS)
        parts = [b.concat(parts[at : at + STACKED_PARTS], axis) for at in range(0, len(parts), STACKED_PARTS)]
    return b.slice_axis(parts[0], axis, 0, node.shape[axis])


def _gathers_steps(node: Tensor) -> bool:
    """Whether one layer computed all the parts, one after another."""
    steps = [part.inputs[0] if part.op == "reshape" else part for part in node.inputs]
    last = steps[-1]
    if len(set(steps)) < 3 or not last.layers or OPERATORS[last.op].kind is Kind.MOVEMENT:
        return False
    return all((step.layers, step.shape) == (last.layers, last.shape) for step in steps)
