"""A graph, for one set of shapes, as a flat list of launches with their arguments bound."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.backends.fusion import Group, stored
from clinfer.errors import InputError
from clinfer.graph import Array, Graph, Tensor, evaluate
from clinfer.graph.operators import compute
from clinfer.opencl import Buffer, DeviceArray, Launch, Queue
from clinfer.runtime.binding import bind
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.recording import Recorder

MOBILE_FLUSH_PERIOD = 24


class HostPlan:
    """The whole graph, as the importer made it, in NumPy."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, values: Mapping[str, Any], recorder: Recorder, on_device: bool = False) -> dict[str, Any]:
        with recorder.on_host(layer for node in self.graph.nodes for layer in node.layers):
            return {name: np.array(array, order="C") for name, array in evaluate(self.graph, values).items()}


@dataclass
class _Stretch:
    """Launches, then the groups that the host computes before the next launch."""

    groups: list[Group]
    launches: list[Launch]
    on_host: list[Group]


class DevicePlan:
    def __init__(self, blueprint: Blueprint, compiler: Compiler) -> None:
        self.blueprint, self._compiler = blueprint, compiler
        self.scheduled = dict(zip(blueprint.work, compiler.schedule(blueprint), strict=True))
        self._programs = compiler.build(list(self.scheduled.values()))
        self._weights = [
            compiler.weights.of(blueprint.work[group], each.code) for group, each in self.scheduled.items()
        ]
        self._checks_indices = any(each.code.checks_indices for each in self.scheduled.values())
        self._flush_period = MOBILE_FLUSH_PERIOD if compiler.target.family == "mobile" else 0
        computed = {tensor for group in blueprint.work for tensor in group.outputs}
        self._outputs = [(name, each, stored(each) in computed) for name, each in blueprint.graph.outputs.items()]
        self._bind()

    def _bind(self) -> None:
        blueprint, compiler = self.blueprint, self._compiler
        arena = compiler.arena(blueprint.memory.nbytes)
        self._buffers = {each: arena.view(at, blueprint.nbytes(each)) for each, at in blueprint.memory.offsets.items()}
        launches = {}
        for number, (group, work) in enumerate(blueprint.work.items()):
            inputs = [
                each or self._buffers[tensor] for each, tensor in zip(self._weights[number], work.inputs, strict=True)
            ]
            buffers = inputs + [self._buffers[tensor] for tensor in group.outputs]
            launches[group] = bind(
                self._programs[number], self.scheduled[group].code, buffers, compiler.fault, number + 1
            )
        self._stretches = [_Stretch([], [], [])]
        for on_device, run in itertools.groupby(blueprint.groups, launches.__contains__):
            groups = list(run)
            if on_device:
                self._stretches.append(_Stretch(groups, [launches[group] for group in groups], []))
            else:
                self._stretches[-1].on_host = groups
        self._arena = arena

    def run(self, values: Mapping[str, Any], recorder: Recorder, on_device: bool = False) -> dict[str, Any]:
        """With `on_device`, outputs that the device computed stay there."""
        if self._arena.released:
            self._bind()
        queue = recorder.queue(self._compiler.context)
        on_host = {}
        for name, tensor in self.blueprint.graph.inputs.items():
            on_host[tensor] = values[name]
            if tensor in self._buffers:
                self._upload(queue, values[name], self._buffers[tensor])
        for stretch in self._stretches:
            if stretch.launches:
                queue.run(stretch.launches, self._flush_period)
                recorder.launched(self.blueprint, self.scheduled, stretch.groups)
            for group in stretch.on_host:
                self._run_on_host(queue, group, on_host, recorder)

        outputs: dict[str, Any] = {}
        for name, tensor, computed in self._outputs:
            if not computed:
                outputs[name] = np.array(self._fetch(queue, tensor, on_host), order="C")
            elif on_device:
                source = self._buffers[stored(tensor)]
                outputs[name] = DeviceArray(self._compiler.context.buffer(source.nbytes), tensor.shape, tensor.dtype)
                queue.copy(source, outputs[name].buffer, source.nbytes)
            else:
                outputs[name] = np.empty(tensor.shape, tensor.dtype)
                queue.read(self._buffers[stored(tensor)], outputs[name], blocking=False)
        self._finish(queue)
        return outputs

    @staticmethod
    def _upload(queue: Queue, value: Array | DeviceArray, buffer: Buffer) -> None:
        if isinstance(value, DeviceArray):
            queue.copy(value.buffer, buffer, value.nbytes)
        else:
            queue.write(buffer, value, blocking=False)

    def _fetch(self, queue: Queue, tensor: Tensor, on_host: dict[Tensor, Any]) -> Array:
        source = stored(tensor)
        if source.constant is not None:
            return source.constant.array().reshape(tensor.shape)
        value = on_host.get(source)
        if value is None or isinstance(value, DeviceArray):
            on_host[source] = np.empty(source.shape, source.dtype)
            queue.read(self._buffers[source] if value is None else value.buffer, on_host[source])
        return np.reshape(on_host[source], tensor.shape)

    def _run_on_host(self, queue: Queue, group: Group, on_host: dict[Tensor, Any], recorder: Recorder) -> None:
        node = group.anchor
        operands = [self._fetch(queue, source, on_host) for source in node.inputs]
        with recorder.on_host(node.layers):
            on_host[node] = compute(node.op, node.attrs, node.dtype, *operands)
        if node in self._buffers:
            self._upload(queue, on_host[node], self._buffers[node])

    def _finish(self, queue: Queue) -> None:
        if not self._checks_indices:
            queue.wait()
            return
        fault = np.empty(1, np.int32)
        queue.read(self._compiler.fault, fault)
        if fault[0]:
            queue.write(self._compiler.fault, np.zeros(1, np.int32))
            raise InputError(_out_of_range(list(self.scheduled)[fault[0] - 1]))


def _out_of_range(group: Group) -> str:
    suspects = [
        f"{', '.join(map(str, node.layers))} (an axis of {node.inputs[0].shape[node.attrs['axis']]})"
        for node in (*group.members, *group.loose)
        if node.op in ("gather", "gather_elements", "scatter") and node.inputs[1].constant is None
    ]
    return f"an index is out of range in {' or '.join(dict.fromkeys(suspects))}"
