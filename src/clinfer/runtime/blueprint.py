"""All that is decided about a graph before a device is asked for anything: groups, storage types, memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clinfer.backends.fusion import Group, fuse, stored
from clinfer.backends.support import refusal
from clinfer.graph import Constant, DType, Graph, Tensor
from clinfer.kernels import Target, widest_head
from clinfer.passes import optimise
from clinfer.passes.precision import halvable
from clinfer.runtime.describe import Work, describe
from clinfer.runtime.memory_plan import Lifetime, MemoryPlan, plan_memory
from clinfer.runtime.options import Options

HALF = np.dtype(np.float16)


@dataclass(frozen=True)
class Blueprint:
    graph: Graph
    groups: list[Group]
    work: dict[Group, Work]
    """For the groups on the device."""
    halved: set[Tensor]
    memory: MemoryPlan[Tensor]

    def storage(self, tensor: Tensor) -> DType:
        return HALF if tensor in self.halved else tensor.dtype

    def nbytes(self, tensor: Tensor) -> int:
        return tensor.size * self.storage(tensor).itemsize

    def traffic(self, group: Group) -> int:
        """The bytes that a kernel reads and writes, each counted once. A gather reads only the rows that it picks."""
        picked = {node.inputs[0]: node.size for node in (*group.members, *group.loose) if node.op == "gather"}
        touched = (*self.work[group].inputs, *group.outputs)
        return sum(min(each.size, picked.get(each, each.size)) * self.storage(each).itemsize for each in touched)


def draw_up(
    graph: Graph, options: Options, target: Target, alignment: int, fits_half: Callable[[Constant], bool]
) -> Blueprint:
    across_layers = options.backends.device == "fused"
    graph = optimise(
        graph, across_layers, widest_head(target), winograd=target.cpu and across_layers and not options.half
    )
    groups = fuse(graph, lambda node: refusal(node, target.doubles), across_layers)
    results = [stored(tensor) for tensor in graph.outputs.values()]
    halved: set[Tensor] = set()
    if options.half:
        on_host = (tensor for group in groups if group.refusal for tensor in (*group.inputs, *group.outputs))
        halved = halvable(graph, options.keep_fp32, fits_half) - {*graph.inputs.values(), *results, *on_host}

    def storage(tensor: Tensor) -> DType:
        return HALF if tensor in halved else tensor.dtype

    work = {group: describe(group, storage) for group in groups if not group.refusal}
    born = {tensor: turn for turn, group in enumerate(groups) for tensor in group.outputs}
    dies = {tensor: turn for turn, group in enumerate(groups) for tensor in group.inputs}
    dies.update(dict.fromkeys(results, len(groups)))
    lifetimes = {
        tensor: Lifetime(born.get(tensor, 0), dies[tensor], tensor.size * storage(tensor).itemsize)
        for group in work
        for tensor in (*group.inputs, *group.outputs)
        if tensor.constant is None
    }
    return Blueprint(graph, groups, work, halved, plan_memory(lifetimes, alignment, options.reuse_tensors))
