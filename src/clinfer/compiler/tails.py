"""The arithmetic between a node and the one layer that reads it, such as a bias and an activation."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from clinfer.graph import Tensor
from clinfer.graph.operators import OPERATORS, Kind
from clinfer.graph.packed import packed

LONGEST_TAIL = 16


class Tail(NamedTuple):
    """A node, and the reshapes and elementwise operators that follow it. Only `last` is read, by `reader` alone."""

    nodes: list[Tensor]
    last: Tensor
    reader: Tensor


def is_pointwise(node: Tensor) -> bool:
    """Whether it multiplies each row of its first operand by one matrix of plain weights."""
    if node.op not in ("conv", "matmul"):
        return False
    x, weights = node.inputs
    if weights.constant is None or packed(weights) or weights.size != x.shape[-1] * node.shape[-1]:
        return False
    plain = node.op == "matmul" or (node.attrs["groups"] == 1 and not any(map(any, node.attrs["pads"])))
    return plain and node.shape[:-1] == x.shape[:-1]


def tail_of(node: Tensor, consumers: Mapping[Tensor, list[Tensor]], outputs: Container[Tensor]) -> Tail | None:
    """None if it has several readers, or takes in other data on the way."""
    nodes, exits = [node], []
    for each in nodes:
        if each in outputs or len(nodes) > LONGEST_TAIL:
            return None
        for reader in consumers[each]:
            if reader.size != node.size or (reader.op != "reshape" and OPERATORS[reader.op].kind != Kind.ELEMENTWISE):
                exits.append((each, reader))
            elif reader not in nodes:
                nodes.append(reader)
    alone = all(x in nodes or _is_parameter(x) for each in nodes[1:] for x in each.inputs)
    return Tail(nodes, *exits[0]) if alone and len(exits) == 1 else None


def _is_parameter(x: Tensor) -> bool:
    while x.op in ("reshape", "cast"):
        x = x.inputs[0]
    return x.constant is not None or x.op == "dims"
