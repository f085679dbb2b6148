"""Gives concatenations fewer and larger parts, so that each tensor has one place to be written to."""

from collections.abc import Mapping, Sequence

from clinfer.compiler.passes.rewrite import layers_of, rewrite
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.operators.base import replaced


def nest_concatenations(graph: Graph) -> Graph:
    """Neighbouring slices become one again, and a concatenation that extends an earlier one takes that as a part."""
    made: dict[tuple[object, ...], Tensor] = {}

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "concat":
            return None
        axis, given = node.attrs["axis"], [new[each] for each in node.inputs]
        parts = _rejoined(b, given, axis)
        key = (axis, *parts)
        if earlier := made.get((axis, *parts[:-1])):
            parts = [earlier, parts[-1]]
        elif earlier := made.get((axis, *parts[1:])):
            parts = [parts[0], earlier]
        b.layers = layers_of(node, *(each for each in given if each.op == "slice" and each not in key))
        return made.setdefault(key, node if tuple(parts) == node.inputs else b.concat(parts, axis))

    return rewrite(graph, replace)


def _rejoined(b: Builder, parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    joined = [parts[0]]
    for part in parts[1:]:
        if _continues(joined[-1], part, axis):
            first, whole = joined.pop(), part.inputs[0]
            shape = replaced(first.shape, axis, first.shape[axis] + part.shape[axis])
            part = whole if shape == whole.shape else b.node("slice", [whole], **{**first.attrs, "shape": shape})
        joined.append(part)
    return joined


def _continues(first: Tensor, second: Tensor, axis: int) -> bool:
    if first.op != "slice" or second.op != "slice" or first.inputs != second.inputs:
        return False
    starts = first.attrs["starts"]
    follows = second.attrs["starts"] == replaced(starts, axis, starts[axis] + first.shape[axis])
    return follows and {*first.attrs["steps"], *second.attrs["steps"]} == {1}
