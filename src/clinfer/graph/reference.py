"""Runs a graph with NumPy."""

from collections.abc import Mapping

from clinfer.errors import LimitError
from clinfer.graph.operators import compute
from clinfer.graph.tensor import Array, Graph, Tensor


def evaluate(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The results may share memory with the feeds or with constants."""
    values: dict[Tensor, Array] = {tensor: feeds[name] for name, tensor in graph.inputs.items()}
    last_reader = {source: node for node in graph.nodes for source in node.inputs}
    outputs = set(graph.outputs.values())
    for node in graph.nodes:
        if node.op != "input":
            values[node] = _computed(node, [values[source] for source in node.inputs])
            for source in set(node.inputs) - outputs:
                if last_reader[source] is node:
                    del values[source]
    return {name: values[tensor] for name, tensor in graph.outputs.items()}


def _computed(node: Tensor, operands: list[Array]) -> Array:
    try:
        return node.constant.array() if node.constant else compute(node.op, node.attrs, node.dtype, *operands)
    except MemoryError:
        owner = ", ".join(map(str, node.layers)) or "a constant"
        raise LimitError(f"{owner}: the host has no memory for {node.dtype}{list(node.shape)}") from None
