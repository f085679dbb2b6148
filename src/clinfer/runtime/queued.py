"""Runs a plan through an OpenCL queue: transfers, and a flat list of launches with their arguments bound."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.backends.fusion import Group, stored
from clinfer.graph import Array, Tensor
from clinfer.graph.operators import compute
from clinfer.kernels.chains import STALLED, Resident
from clinfer.opencl import Buffer, DeviceArray, OpenCLError, Queue
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.launches import Binder, Stretch
from clinfer.runtime.prepared import Prepared
from clinfer.runtime.recording import Recorder
from clinfer.runtime.refusals import LaunchRefused
from clinfer.runtime.slots import Allocate, Slot

MOBILE_FLUSH_PERIOD = 24

log = logging.getLogger("clinfer")


class Queued:
    def __init__(self, prepared: Prepared, compiler: Compiler) -> None:
        self._prepared, self._compiler, self._blueprint = prepared, compiler, prepared.blueprint
        self._binder = Binder(prepared, compiler)
        self._flush_period = MOBILE_FLUSH_PERIOD if compiler.target.family == "mobile" else 0
        self._memory, self._has_run = self._blueprint.memory, False
        self._arena = compiler.arena(self._memory.buffers)
        self._bound: dict[Resident | None, list[Stretch]] = {}
        self.launch_count = sum(len(each.launches) for each in self._stretches(compiler.chain))

    def _stretches(self, chain: Resident | None) -> list[Stretch]:
        if any(buffer.released for buffer in self._arena):
            self._arena, self._bound = self._compiler.arena(self._memory.buffers), {}
        if chain not in self._bound:
            self._bound[chain] = self._binder.bind(self._arena, chain)
        return self._bound[chain]

    def run(self, values: Mapping[str, Any], recorder: Recorder, allocate: Allocate | None) -> dict[str, Any]:
        stretches = self._stretches(None if recorder.times_kernels else self._compiler.chain)
        context, transfers = self._compiler.context, self._compiler.transfers
        queue = recorder.queue(context)
        transfers.begin()
        if self._compiler.fault_may_be_set:  # The last run failed, or nobody saw its end.
            context.queue.fill(self._compiler.fault, 0)
            if queue is not context.queue:
                context.queue.wait()
        self._compiler.fault_may_be_set = True
        on_host = {}
        for name, tensor in self._blueprint.graph.inputs.items():
            on_host[tensor] = values[name]
            self._upload(queue, tensor, values[name])
        for stretch in stretches:
            if stretch.launches:
                self._launch(queue, stretch)
                recorder.launched(self._blueprint, self._prepared.scheduled, stretch.groups)
            for group in stretch.on_host:
                self._run_on_host(queue, group, on_host, recorder)
        self._has_run = True

        outputs: dict[str, Any] = {}
        for name, tensor, place in self._prepared.outputs:
            if place is None:
                outputs[name] = np.array(self._fetch(queue, tensor, on_host), order="C")
            elif allocate:
                nbytes = self._blueprint.nbytes(stored(tensor))
                outputs[name] = DeviceArray(allocate(nbytes), tensor.shape, tensor.dtype)
                queue.copy(self._arena[place[0]], outputs[name].buffer, nbytes, source_offset=place[1])
            else:
                outputs[name] = np.empty(tensor.shape, tensor.dtype)
                transfers.download(queue, self._arena[place[0]], place[1], outputs[name])
        may_fault = any(stretch.may_fault for stretch in stretches)
        if isinstance(allocate, Slot) and transfers.end_if_unused():
            if may_fault:
                allocate.fault = allocate(4)
                queue.copy(self._compiler.fault, allocate.fault, 4)
            self._compiler.fault_may_be_set = may_fault
            return outputs
        fault = np.zeros(1, np.int32)
        if may_fault:
            transfers.download(queue, self._compiler.fault, 0, fault)
        transfers.end(queue)
        self._compiler.fault_may_be_set = bool(fault[0])
        if fault[0] == STALLED:
            log.warning("the GPU is shared, so its work-groups could not wait for each other: launching kernels singly")
            self._compiler.chain = None
            return self.run(values, recorder, allocate)
        if fault[0]:
            raise self._prepared.out_of_range(fault[0])
        return outputs

    def _launch(self, queue: Queue, stretch: Stretch) -> None:
        try:
            queue.run(stretch.launches, self._flush_period, self._compiler.options.check_each_launch)
        except OpenCLError as error:
            if self._has_run or error.name not in ("CL_OUT_OF_RESOURCES", "CL_INVALID_WORK_GROUP_SIZE"):
                raise
            raise LaunchRefused(str(error)) from error

    def _locate(self, tensor: Tensor) -> tuple[Buffer, int]:
        number, offset = self._memory.locate(tensor)
        return self._arena[number], offset

    def _upload(self, queue: Queue, tensor: Tensor, value: Array | DeviceArray) -> None:
        if tensor not in self._memory.offsets:
            return
        buffer, offset = self._locate(tensor)
        if isinstance(value, DeviceArray):
            queue.copy(value.buffer, buffer, value.nbytes, target_offset=offset)
        else:
            self._compiler.transfers.upload(queue, np.asarray(value), buffer, offset)

    def _fetch(self, queue: Queue, tensor: Tensor, on_host: dict[Tensor, Any]) -> Array:
        source = stored(tensor)
        if source.constant is not None:
            return source.constant.array().reshape(tensor.shape)
        value = on_host.get(source)
        if value is None or isinstance(value, DeviceArray):
            buffer, offset = self._locate(source) if value is None else (value.buffer, 0)
            on_host[source] = np.empty(source.shape, source.dtype)
            queue.read(buffer, on_host[source], offset=offset)
        return np.reshape(on_host[source], tensor.shape)

    def _run_on_host(self, queue: Queue, group: Group, on_host: dict[Tensor, Any], recorder: Recorder) -> None:
        node = group.anchor
        operands = [self._fetch(queue, source, on_host) for source in node.inputs]
        with recorder.on_host(node.layers):
            on_host[node] = compute(node.op, node.attrs, node.dtype, *operands)
        self._upload(queue, node, on_host[node])
