"""Moves transposes towards the outputs until they cancel, which leaves a channels-first model channels-last inside."""

from collections.abc import Mapping, Sequence
from typing import Any

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Shape, Tensor
from clinfer.graph.dims import exact_quotient
from clinfer.graph.operators import OPERATORS, Kind

_PER_AXIS = ("starts", "steps", "shape", "pads")
_ALL_OPERANDS = ("concat",)
_FIRST_OPERAND = ("slice", "pad", "broadcast", "reduce", "softmax", "scan", "resample", "gather")


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _sink)


def _sink(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
    inputs = [new[source] for source in node.inputs]
    if not any(each.op == "transpose" for each in inputs):
        return None
    if node.op == "reshape":
        return _through_reshape(b, inputs[0], node.shape)
    if OPERATORS[node.op].kind is Kind.ELEMENTWISE or node.op in _ALL_OPERANDS:
        moved = len(inputs)
        voters = [
            each for each in inputs if each.constant is None and (each.shape == node.shape or node.op == "concat")
        ]
    elif node.op in _FIRST_OPERAND and inputs[0].rank == node.rank:
        moved, voters = 1, inputs[:1]
    else:
        return None
    orders = [each.attrs["order"] for each in voters if each.op == "transpose"]
    if not orders or 2 * len(orders) < len(voters):
        return None
    order = orders[0]
    back = _inverse(order)
    operands = [b.transpose(each, back) for each in inputs[:moved]] + inputs[moved:]
    attrs = {name: _permuted(name, value, order, back) for name, value in node.attrs.items()}
    return b.transpose(b.node(node.op, operands, **attrs), order)


def _inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _permuted(name: str, value: Any, order: Shape, back: Shape) -> Any:
    if name in _PER_AXIS:
        return tuple(value[axis] for axis in back)
    if name == "axes":
        return tuple(sorted(order[axis] for axis in value))
    return order[value] if name == "axis" else value


def _through_reshape(b: Builder, x: Tensor, shape: Shape) -> Tensor | None:
    """Possible when the axes that merge are neighbours before the transpose too.

    If they are neighbours in another order, as in a channel shuffle, that part of the transpose stays behind.
    """
    source, order = x.inputs[0], x.attrs["order"]
    filled = [axis for axis in range(source.rank) if source.shape[axis] != 1]
    remaining = [filled.index(axis) for axis in order if axis in filled]
    runs: list[list[int]] = [[]]
    run_of: list[list[int]] = []
    taken = made = 1
    for extent in shape:
        if taken == made and extent != 1:
            runs.append([])
        made *= extent
        while exact_quotient(taken, made) is None:
            runs[-1].append(remaining.pop(0))
            taken *= source.shape[filled[runs[-1][-1]]]
        run_of.append(runs[-1])
    if any(max(run) - min(run) >= len(run) for run in runs[1:]):
        return None
    stored = sorted(range(len(shape)), key=run_of.__getitem__)
    within = [axis for run in sorted(runs) for axis in run]
    if within != sorted(within):
        if runs == sorted(runs):
            return None
        source = b.transpose(b.reshape(source, (source.shape[axis] for axis in filled)), within)
    return b.transpose(b.reshape(source, (shape[axis] for axis in stored)), _inverse(stored))
