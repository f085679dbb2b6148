"""Puts a graph's nodes in the order in which they run."""

import heapq
from collections.abc import Iterable

from clinfer.formats.onnx.nodes import Node
from clinfer.graph.operators.base import require


def in_order(nodes: list[Node], results: Iterable[str]) -> list[Node]:
    """Only those that the results need."""
    return _needed(_sorted(nodes), results)


def _sorted(nodes: list[Node]) -> list[Node]:
    """Producers first, and otherwise in the file's order."""
    producers = {name: position for position, node in enumerate(nodes) for name in node.outputs}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for name in node.reads:
            if name in producers:
                readers[producers[name]].append(position)
                waiting[position] += 1
    ready = [position for position, count in enumerate(waiting) if not count]
    order = []
    while ready:
        position = heapq.heappop(ready)
        order.append(nodes[position])
        for reader in readers[position]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    for node, count in zip(nodes, waiting, strict=True):
        require(not count, "the graph has a cycle, on which {} depends", node.layer)
    return order


def _needed(nodes: list[Node], results: Iterable[str]) -> list[Node]:
    wanted = set(filter(None, results))
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]
