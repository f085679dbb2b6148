"""A graph, for one set of shapes, as a flat list of launches with their arguments bound."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.backends.fusion import Group, stored
from clinfer.errors import InputError
from clinfer.graph import Array, Graph, Tensor, evaluate
from clinfer.graph.operators import compute
from clinfer.kernels.chains import STALLED, Chain
from clinfer.opencl import DeviceArray, Queue
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.launches import Binder, Stretch
from clinfer.runtime.recording import Recorder

MOBILE_FLUSH_PERIOD = 24

log = logging.getLogger("clinfer")


class HostPlan:
    """The whole graph, as the importer made it, in NumPy."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, values: Mapping[str, Any], recorder: Recorder, on_device: bool = False) -> dict[str, Any]:
        with recorder.on_host(layer for node in self.graph.nodes for layer in node.layers):
            return {name: np.array(array, order="C") for name, array in evaluate(self.graph, values).items()}


class DevicePlan:
    def __init__(self, blueprint: Blueprint, compiler: Compiler) -> None:
        self.blueprint, self._compiler = blueprint, compiler
        self.scheduled = dict(zip(blueprint.work, compiler.schedule(blueprint), strict=True))
        self._binder = Binder(blueprint, self.scheduled, compiler)
        self._flush_period = MOBILE_FLUSH_PERIOD if compiler.target.family == "mobile" else 0
        computed = {tensor for group in blueprint.work for tensor in group.outputs}
        self._offsets = blueprint.memory.offsets
        self._outputs = [
            (name, each, self._offsets[stored(each)] if stored(each) in computed else None)
            for name, each in blueprint.graph.outputs.items()
        ]
        self._arena = compiler.arena(blueprint.memory.nbytes)
        self._bound: dict[Chain | None, list[Stretch]] = {}
        self._stretches(compiler.chain)

    def _stretches(self, chain: Chain | None) -> list[Stretch]:
        if self._arena.released:
            self._arena, self._bound = self._compiler.arena(self.blueprint.memory.nbytes), {}
        if chain not in self._bound:
            self._bound[chain] = self._binder.bind(self._arena, chain)
        return self._bound[chain]

    def run(self, values: Mapping[str, Any], recorder: Recorder, on_device: bool = False) -> dict[str, Any]:
        """With `on_device`, outputs that the device computed stay there."""
        stretches = self._stretches(None if recorder.times_kernels else self._compiler.chain)
        context, transfers = self._compiler.context, self._compiler.transfers
        queue = recorder.queue(context)
        transfers.begin()
        on_host = {}
        for name, tensor in self.blueprint.graph.inputs.items():
            on_host[tensor] = values[name]
            self._upload(queue, tensor, values[name])
        for stretch in stretches:
            if stretch.launches:
                queue.run(stretch.launches, self._flush_period)
                recorder.launched(self.blueprint, self.scheduled, stretch.groups)
            for group in stretch.on_host:
                self._run_on_host(queue, group, on_host, recorder)

        outputs: dict[str, Any] = {}
        for name, tensor, offset in self._outputs:
            if offset is None:
                outputs[name] = np.array(self._fetch(queue, tensor, on_host), order="C")
            elif on_device:
                nbytes = self.blueprint.nbytes(stored(tensor))
                outputs[name] = DeviceArray(context.buffer(nbytes), tensor.shape, tensor.dtype)
                queue.copy(self._arena, outputs[name].buffer, nbytes, source_offset=offset)
            else:
                outputs[name] = np.empty(tensor.shape, tensor.dtype)
                transfers.download(queue, self._arena, offset, outputs[name])
        fault = np.zeros(1, np.int32)
        if any(stretch.may_fault for stretch in stretches):
            transfers.download(queue, self._compiler.fault, 0, fault)
        transfers.end(queue)
        if fault[0]:
            queue.write(self._compiler.fault, np.zeros(1, np.int32))
            if fault[0] == STALLED:
                log.warning(
                    "the GPU is shared, so its work-groups could not wait for each other: launching kernels singly"
                )
                self._compiler.chain = None
                return self.run(values, recorder, on_device)
            raise InputError(_out_of_range(list(self.scheduled)[fault[0] - 1]))
        return outputs

    def _upload(self, queue: Queue, tensor: Tensor, value: Array | DeviceArray) -> None:
        offset = self._offsets.get(tensor)
        if offset is None:
            return
        if isinstance(value, DeviceArray):
            queue.copy(value.buffer, self._arena, value.nbytes, target_offset=offset)
        else:
            self._compiler.transfers.upload(queue, np.asarray(value), self._arena, offset)

    def _fetch(self, queue: Queue, tensor: Tensor, on_host: dict[Tensor, Any]) -> Array:
        source = stored(tensor)
        if source.constant is not None:
            return source.constant.array().reshape(tensor.shape)
        value = on_host.get(source)
        if value is None or isinstance(value, DeviceArray):
            buffer, offset = (self._arena, self._offsets[source]) if value is None else (value.buffer, 0)
            on_host[source] = np.empty(source.shape, source.dtype)
            queue.read(buffer, on_host[source], offset=offset)
        return np.reshape(on_host[source], tensor.shape)

    def _run_on_host(self, queue: Queue, group: Group, on_host: dict[Tensor, Any], recorder: Recorder) -> None:
        node = group.anchor
        operands = [self._fetch(queue, source, on_host) for source in node.inputs]
        with recorder.on_host(node.layers):
            on_host[node] = compute(node.op, node.attrs, node.dtype, *operands)
        self._upload(queue, node, on_host[node])


def _out_of_range(group: Group) -> str:
    suspects = [
        f"{', '.join(map(str, node.layers))} (an axis of {node.inputs[0].shape[node.attrs['axis']]})"
        for node in (*group.members, *group.loose)
        if node.op in ("gather", "gather_elements", "scatter") and node.inputs[1].constant is None
    ]
    return f"an index is out of range in {' or '.join(dict.fromkeys(suspects))}"
