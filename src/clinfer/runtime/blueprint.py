"""All that is decided about a graph before a device is asked for anything: groups, storage types, memory."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from clinfer.backends.fusion import Group, fuse, stored
from clinfer.backends.support import refusal
from clinfer.graph import Constant, DType, Graph, Tensor
from clinfer.kernels import Target, widest_head
from clinfer.passes import optimise
from clinfer.passes.groups import widen_groups
from clinfer.passes.precision import beyond_half, fits_half, halvable
from clinfer.passes.shortening import extremes, shortened
from clinfer.passes.split_weights import split_weights
from clinfer.passes.zero_points import move_zero_points
from clinfer.runtime.describe import Work, describe
from clinfer.runtime.memory_plan import Lifetime, MemoryPlan, plan_memory
from clinfer.runtime.options import Options

HALF: DType = np.dtype(np.float16)
ALIGNMENT = 128
"""Of tensors in the arena, in bytes: the widest vector's, and a GPU's cache line."""

Verdict = Callable[[Callable[[Constant], Any], Constant], Any]
"""Applies a test to a constant, or remembers what it gave."""


@dataclass(frozen=True)
class Blueprint:
    graph: Graph
    groups: list[Group]
    work: dict[Group, Work]
    """For the groups on the device."""
    narrowed: dict[Tensor, DType]
    """The tensors that are stored in fewer bits than their type has."""
    memory: MemoryPlan[Tensor]
    items: int = 1
    """If more than 1, the graph is for one item of a batch, and runs so many times."""

    @property
    def halved(self) -> set[Tensor]:
        return {tensor for tensor, dtype in self.narrowed.items() if dtype == HALF}

    def storage(self, tensor: Tensor) -> DType:
        return _storage(self.narrowed, tensor)

    def nbytes(self, tensor: Tensor) -> int:
        return tensor.size * self.storage(tensor).itemsize

    def traffic(self, group: Group) -> int:
        """The bytes that a kernel reads and writes, each counted once. A gather reads only the rows that it picks."""
        picked = {node.inputs[0]: node.size for node in (*group.members, *group.loose) if node.op == "gather"}
        touched = (*self.work[group].inputs, *group.outputs)
        return sum(min(each.size, picked.get(each, each.size)) * self.storage(each).itemsize for each in touched)


def _storage(narrowed: Mapping[Tensor, DType], tensor: Tensor) -> DType:
    return narrowed.get(tensor, tensor.dtype)


def draw_up(graph: Graph, options: Options, target: Target, verdict: Verdict = operator.call) -> Blueprint:
    across_layers = options.backends.device == "fused"
    graph = optimise(
        graph, across_layers, widest_head(target), winograd=target.cpu and across_layers and not options.half
    )
    if target.cpu:
        graph = widen_groups(graph, target.lanes)
    if target.byte_product:
        graph = move_zero_points(graph)
    graph = split_weights(graph, min(target.max_weights, target.max_allocation))
    groups = fuse(graph, lambda node: refusal(node, target.doubles, target.max_allocation), across_layers)
    results = [stored(tensor) for tensor in graph.outputs.values()]
    narrowed: dict[Tensor, DType] = {}
    large = beyond_half(graph, partial(verdict, fits_half)) if options.half else set()
    if options.half:
        narrowed |= dict.fromkeys(halvable(graph, options.keep_fp32, large), HALF)
    if target.pair_product:
        narrowed |= shortened(graph, partial(verdict, extremes), target.byte_product)
    on_host = (tensor for group in groups if group.refusal for tensor in (*group.inputs, *group.outputs))
    for tensor in (*graph.inputs.values(), *results, *on_host):
        narrowed.pop(tensor, None)

    storage = partial(_storage, narrowed)
    work = {group: describe(group, storage, large) for group in groups if not group.refusal}
    born = {tensor: turn for turn, group in enumerate(groups) for tensor in group.outputs}
    dies = {tensor: turn for turn, group in enumerate(groups) for tensor in group.inputs}
    dies.update(dict.fromkeys(results, len(groups)))
    lifetimes = {
        tensor: Lifetime(born.get(tensor, 0), dies[tensor], tensor.size * storage(tensor).itemsize)
        for group in work
        for tensor in (*group.inputs, *group.outputs)
        if tensor.constant is None
    }
    memory = plan_memory(lifetimes, ALIGNMENT, options.reuse_tensors, target.max_allocation)
    return Blueprint(graph, groups, work, narrowed, memory)
