"""Small layers that a GPU works out again inside the kernel that reads them, since that costs less than waiting for
another kernel."""

import math
from collections.abc import Callable, Iterator

from clinfer.compiler.tails import Tail, tail_of
from clinfer.compiler.window_fusion import shares_sums
from clinfer.graph import Graph, Tensor
from clinfer.graph.dims import is_symbolic, typical
from clinfer.targets.target import Target

MOST_REPEATED_TERMS = 1 << 16
"""Of a sum that each work-group makes for its own item of the batch (`kernels/inner_sums.py`). 0 turns that off."""
MOST_INNER_SUMS = 2
"""In one kernel."""


def repeated_nodes(graph: Graph, target: Target, refusal: Callable[[Tensor], str | None]) -> set[Tensor]:
    """The nodes to inline whatever they cost."""
    found = _inner_sums(graph, target) if shares_sums(target) else ()
    return {node for nodes, reader in found if not any(map(refusal, (*nodes, reader))) for node in nodes}


def _inner_sums(graph: Graph, target: Target) -> Iterator[tuple[list[Tensor], Tensor]]:
    """The sums that go into nothing but another, as [batch, terms, 1] × [1, terms, columns]: each with what lies
    between the two, and that other one."""
    consumers, outputs = graph.consumers(), set(graph.outputs.values())
    depths: dict[Tensor, int] = {}
    for node in graph.nodes:
        if node.op != "reduce" or node.dtype != "float32" or {0, node.rank - 1} & {*node.attrs["axes"]}:
            continue
        tail = tail_of(node, consumers, outputs)
        if tail is None or not _is_weighted(tail, node.shape[0], target) or tail.reader in outputs:
            continue
        outer, *others = consumers[tail.reader]
        if others or outer.op != "reduce" or outer.attrs["axes"] != (1,) or depths.get(node) == MOST_INNER_SUMS:
            continue
        if typical(math.prod(node.inputs[0].shape[1:])) <= MOST_REPEATED_TERMS:
            depths[outer] = depths.get(node, 0) + 1
            yield [*tail.nodes, tail.reader], outer


def _is_weighted(tail: Tail, batch: int, target: Target) -> bool:
    if tail.reader.op != "mul" or tail.reader.rank != 3 or tail.last.dtype != "float32":
        return False
    (_, terms, columns), weights = tail.reader.shape, tail.reader.inputs[1]
    if weights.constant is None or weights.shape[0] != 1 or is_symbolic(terms) or tail.last.shape != (batch, terms, 1):
        return False
    return columns > 1 and 1 < terms <= target.local_memory // 32
