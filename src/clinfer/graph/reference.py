"""Runs a graph with NumPy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.errors import LimitError, ModelError
from clinfer.graph.dims import value_of
from clinfer.graph.limits import MAX_ROUNDS, Rounds, require_change
from clinfer.graph.operators import compute
from clinfer.graph.operators.control import row_length
from clinfer.graph.tensor import Array, Graph, Tensor


def evaluate(graph: Graph, feeds: Mapping[str, Array], dims: Mapping[str, int] | None = None) -> dict[str, Array]:
    """The outputs, which may share memory with the feeds or with constants. `dims` gives the free dimensions."""
    outputs = set(graph.outputs.values())
    values = {node: value for node, value in each_value(graph, feeds, dims) if node in outputs}
    return {name: values[tensor] for name, tensor in graph.outputs.items()}


def each_value(
    graph: Graph, feeds: Mapping[str, Array], dims: Mapping[str, int] | None = None, rounds: Rounds | None = None
) -> Iterator[tuple[Tensor, Any]]:
    """Every node's value in turn, without holding them all. `rounds` is that of the loop whose body the graph is."""
    values: dict[Tensor, Any] = {tensor: feeds[name] for name, tensor in graph.inputs.items()}
    last_reader = {source: node for node in graph.nodes for source in node.inputs}
    for node in graph.nodes:
        if node.op != "input":
            values[node] = _computed(node, [values[source] for source in node.inputs], dims or {}, rounds)
        yield node, values[node]
        for source in set(node.inputs):
            if last_reader[source] is node:
                del values[source]


def _computed(node: Tensor, operands: list[Any], dims: Mapping[str, int], rounds: Rounds | None) -> Any:
    attrs = {name: value_of(value, dims) for name, value in node.attrs.items()} if dims else node.attrs
    try:
        if node.op == "loop":
            return _loop(operands, dims, rounds or Rounds(), **attrs)
        if node.op == "branch":
            return _call(attrs["bodies"][not operands[0]], operands[1:], dims, rounds)
        if node.op == "result":
            return operands[0][attrs["index"]]
        return node.constant.array() if node.constant else compute(node.op, attrs, node.dtype, *operands)
    except ModelError as error:
        if node.op != "loop" or rounds or not node.layers:
            raise
        raise type(error)(f"{node.layers[0]}: {error}") from None
    except MemoryError:
        owner = ", ".join(map(str, node.layers)) or "a constant"
        raise LimitError(f"{owner}: the host has no memory for {node.dtype}{list(node.shape)}") from None


def _call(body: Graph, arguments: Sequence[Array], dims: Mapping[str, int], rounds: Rounds | None) -> list[Array]:
    outputs, feeds = set(body.outputs.values()), dict(zip(body.inputs, arguments, strict=False))
    values = {node: value for node, value in each_value(body, feeds, dims, rounds) if node in outputs}
    return [values[each] for each in body.outputs.values()]


def _loop(
    operands: list[Array],
    dims: Mapping[str, int],
    rounds: Rounds,
    *,
    body: Graph,
    count: int,
    states: int,
    scanned: int,
    backwards: bool,
    conditional: bool,
) -> list[Array]:
    state, rows, captured = operands[:states], operands[states : states + scanned], operands[states + scanned :]
    given = [(value_of(each.size, dims), value_of(each.shape, dims)) for each in body.inputs.values()][states:]
    yielded = list(body.outputs.values())[states:]
    rounds.take(0 if conditional else count)
    stacked = [np.zeros((count, row_length(value_of(each.size, dims))), each.dtype) for each in yielded]
    for step in range(count)[:: -1 if backwards else 1]:
        if conditional and not state[0]:
            break
        rounds.take(conditional)
        steps = [each[step, :size].reshape(shape) for each, (size, shape) in zip(rows, given, strict=False)]
        results = _call(body, [*state, *steps, *captured], dims, rounds)
        if conditional and count > MAX_ROUNDS and not scanned:
            require_change(state, results)
        state = results[:states]
        for whole, result in zip(stacked, results[states:], strict=True):
            whole[step, : result.size] = result.ravel()
    return [*state, *stacked]
