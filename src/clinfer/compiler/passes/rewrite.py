"""The walk that every pass shares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clinfer.graph import Builder, Constant, Graph, Layer, Tensor

Rule = Callable[[Builder, Tensor, Mapping[Tensor, Tensor]], Tensor | None]
"""Gets a node of the old graph and what its ancestors have become. Gives what it becomes, or None to keep it."""
Verdict = Callable[[Callable[[Constant], Any], Constant], Any]
"""Applies a test to a constant, or remembers what it gave."""


def rewrite(graph: Graph, rule: Rule, inputs: Mapping[Tensor, Tensor] | None = None) -> Graph:
    """`inputs` are replacements for some of the graph's own."""
    builder = Builder()
    new: dict[Tensor, Tensor] = {}
    changed = False
    for node in graph.nodes:
        builder.layers = node.layers
        replacement = rule(builder, node, new) if node.inputs else (inputs or {}).get(node, node)
        if replacement is None:
            replacement = with_inputs(builder, node, [new[source] for source in node.inputs]) if changed else node
        changed = changed or replacement is not node
        new[node] = replacement
    return Graph(graph.inputs, {name: new[tensor] for name, tensor in graph.outputs.items()}) if changed else graph


def with_inputs(builder: Builder, node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The node on other inputs of the same shapes."""
    if tuple(inputs) == node.inputs:
        return node
    if node.op == "reshape":
        return builder.reshape(inputs[0], node.shape)
    if node.op == "transpose":
        return builder.transpose(inputs[0], node.attrs["order"])
    return Tensor(node.op, tuple(inputs), node.attrs, node.shape, node.dtype, node.layers)


def sole_consumers(graph: Graph) -> dict[Tensor, Tensor]:
    """For each tensor that one node reads and that is no output, that node."""
    outputs = set(graph.outputs.values())
    return {
        each: readers[0] for each, readers in graph.consumers().items() if len(readers) == 1 and each not in outputs
    }


def scalar_of(tensor: Tensor) -> float | None:
    return tensor.constant.array().item() if tensor.constant is not None and tensor.size == 1 else None


def sums_rows(node: Tensor) -> bool:
    return node.op == "reduce" and (node.attrs["combiner"], node.attrs["axes"]) == ("sum", (node.rank - 1,))


def split_constant(node: Tensor) -> tuple[Tensor, Tensor] | None:
    """(x, c) if the node is `x op c`, or `c op x` where the order does not matter, and c does not widen x."""
    if node.op not in ("add", "sub", "mul", "div"):
        return None
    x, constant = node.inputs[:: -1 if node.op in ("add", "mul") and node.inputs[0].constant is not None else 1]
    return (x, constant) if constant.constant is not None and x.shape == node.shape else None


def layers_of(*nodes: Tensor) -> tuple[Layer, ...]:
    return tuple(dict.fromkeys(layer for node in nodes for layer in node.layers))
