"""Runs an executable through an OpenCL queue: transfers, and flat lists of launches with their arguments bound."""

import functools
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.executable import Chain, Executable, Linkage, Operand, each_command
from clinfer.executable.tables import STALLED
from clinfer.graph import Array
from clinfer.opencl import Buffer, DeviceArray, OpenCLError
from clinfer.runtime.executor import Numbers, Stretch, nbytes_of
from clinfer.runtime.launches import Launches
from clinfer.runtime.on_device import DeviceExecutor, Port
from clinfer.runtime.recording import Recorder
from clinfer.runtime.refusals import LaunchRefused
from clinfer.runtime.resources import Resources
from clinfer.runtime.slots import Allocate, StreamSlot
from clinfer.runtime.transfers import downloaded

log = logging.getLogger("clinfer")


class _Stalled(Exception):
    """A persistent kernel's work-groups could not wait for each other."""


class QueueExecutor(DeviceExecutor):
    """An executor for any OpenCL device."""

    def __init__(self, executable: Executable, linkage: Linkage, resources: Resources) -> None:
        super().__init__(executable, linkage, resources)
        self._resources, self._queue, self._has_run = resources, resources.context.queue, False
        self._has_chains = any(isinstance(each, Chain) and not each.kinds for each in each_command(executable.commands))
        self._checks_indices = any(each.kernel.checks_indices for each in executable.dispatches())
        self._on_host = [(name, each.buffer) for name, each in executable.inputs.items() if name not in self._fed]
        self._built: dict[bool, Launches] = {}
        self.launches = self._launches_for(self._has_chains and resources.chains)
        self._in_inbox: list[Port] = []
        self._apart: list[Port] = []
        if resources.gathers_uploads and not any(each.kernel.images for each in executable.dispatches()):
            self.arena.gather([each.buffer for each in self._fed.values()], self.launches.ask_for_inbox())

    @property
    def launch_count(self) -> int:
        return sum(map(len, self.launches.of_stretch))

    @property
    def _may_fault(self) -> bool:
        return self._checks_indices or self.launches.chained

    def _launches_for(self, chained: bool) -> Launches:
        if chained not in self._built:
            self._built[chained] = Launches(self, self._resources, chained)
        return self._built[chained]

    def prepare(self, numbers: Numbers, singly: bool = False, staged: bool = False) -> None:
        """Binds all that a run at this shape needs."""
        self.bind(numbers)
        # A chain takes one buffer of activations.
        chained = self._has_chains and self._resources.chains and not singly and len(self.arena.scratch) == 1
        self.launches = self._launches_for(chained)
        self.launches.update(self.arena, numbers, self._queue, staged)

    def run(
        self, values: Mapping[str, Any], numbers: Numbers, recorder: Recorder, allocate: Allocate | None = None
    ) -> dict[str, Any]:
        try:
            return self._run(values, numbers, recorder, allocate)
        except _Stalled:
            log.warning("the GPU is shared, so its work-groups could not wait for each other: launching kernels singly")
            self._resources.chains = False
            if self.launch_count > 1:  # The launches after the stall worked on rubbish.
                self._state.check()
            return self._run(values, numbers, recorder, allocate)
        finally:
            self._arrays, self._queue = {}, self._resources.context.queue

    def _run(
        self, values: Mapping[str, Any], numbers: Numbers, recorder: Recorder, allocate: Allocate | None
    ) -> dict[str, Any]:
        resources, context, transfers = self._resources, self._resources.context, self._resources.transfers
        queue = self._queue = recorder.queue(context)
        self._recorder, self._depth = recorder, 0
        resources.addresses.begin()
        transfers.begin()
        outputs: dict[str, Any] = self._attach(values, numbers)
        self.prepare(numbers, singly=recorder.times_kernels, staged=allocate is None)
        if resources.fault_may_be_set:  # The last run failed, or nobody saw its end.
            context.queue.fill(resources.fault, 0)
            if queue is not context.queue:
                context.queue.wait()
        resources.fault_may_be_set = True
        self._arrays = {buffer: values[name] for name, buffer in self._on_host}
        self._upload(values, staged=allocate is None)
        began = time.perf_counter()
        self._execute(self._program, 0)
        self._has_run = True

        outputs |= {
            name: self._output(self._outputs[name], allocate) if name in self._outputs else self._copied(output)
            for name, output in self.executable.outputs.items()
        }
        may_fault = self._may_fault
        if isinstance(allocate, StreamSlot) and transfers.end_if_unused():
            if may_fault:
                allocate.fault = allocate(4)
                queue.copy(resources.fault, allocate.fault, 4)
            resources.fault_may_be_set = may_fault
            return outputs
        fault = np.zeros(1, np.int32)
        if may_fault:
            transfers.download(queue, resources.fault, 0, fault)
        transfers.end(queue)
        self._check(fault)
        if self.launches.replay:
            self.launches.replay.ran(queue, time.perf_counter() - began)
        resources.fault_may_be_set = False
        if allocate is None and self._outputs.keys().isdisjoint(self._state.outputs):
            resources.addresses.end()
        return outputs

    def _place(self) -> None:
        gathered = {port for port in self._inputs if self._fed[port.name].buffer in self.arena.inbox.inputs}
        self._in_inbox = sorted(gathered, key=lambda port: port.start)
        self._apart = [port for port in self._inputs if port not in gathered]

    def _upload(self, values: Mapping[str, Any], staged: bool) -> None:
        """The inbox comes first, since its upload overwrites the places of inputs that are on the device."""
        queue, resources, memory, apart = self._queue, self._resources, self.arena.memory, self._apart
        transfers, cells = resources.transfers, self.launches.cells
        if cells is resources.table_in_inbox:
            cells = None
        resources.table_in_inbox = None  # Should Ctrl-C come before the upload has been queued.
        together = [] if cells is None else [(cells, 0)]
        for port in self._in_inbox:
            if type(value := values[port.name]) is np.ndarray:
                together.append((value, port.start))
            else:
                apart = [*apart, port]
        if cells is not None and len(together) == 1 and not staged:
            queue.write(memory[0], cells, blocking=False)
        elif together:
            transfers.upload_together(queue, together, memory[0])
        resources.table_in_inbox = self.launches.cells
        for name, _, which, start, _ in apart:
            if isinstance(value := values[name], DeviceArray):
                resources.addresses.forget()
                queue.copy(value.buffer, memory[which], value.nbytes, target_offset=start)
            else:
                transfers.upload(queue, np.asarray(value), memory[which], start)

    def _check(self, fault: Array) -> None:
        if fault[0] == STALLED or (fault[0] and self._recorder.refuses_bad_indices):
            raise _Stalled if fault[0] == STALLED else self._out_of_range(fault[0])

    def _output(self, port: Port, allocate: Allocate | None) -> Array | DeviceArray:
        shape, buffer = self._shapes[port.shape], self.arena.memory[port.memory]
        if port.name in self._state.outputs:
            allocate = functools.partial(self._state.room, port.name)
        if allocate is None:
            array = np.empty(shape, port.dtype)
            self._resources.transfers.download(self._queue, buffer, port.start, array)
            return array
        result = DeviceArray(allocate(math.prod(shape) * port.dtype.itemsize), shape, port.dtype)
        self._queue.copy(buffer, result.buffer, result.nbytes, source_offset=port.start)
        return result

    def _launch(self, stretch: Stretch, first_round: int, rounds: int) -> None:
        try:
            self.launches.enqueue(self._queue, stretch.number, first_round, rounds)
        except OpenCLError as error:
            if self._has_run or error.name not in ("CL_OUT_OF_RESOURCES", "CL_INVALID_WORK_GROUP_SIZE"):
                raise
            raise LaunchRefused(str(error)) from error
        if self._recorder.times_kernels:
            self._recorder.launched(stretch.dispatches * rounds, self.dims)

    def _locate(self, operand: Operand, turn: int) -> tuple[Buffer, int]:
        which, start = self.arena.locate(operand.buffer)
        return self.arena.memory[which], start + self.offset(operand, turn)

    def _fetched(self, value: Any) -> Any:
        return downloaded(self._queue, value)

    def _read_scratch(self, operand: Operand, turn: int) -> Array:
        """After a fault the data means nothing, and must not steer the run."""
        array, fault, (buffer, offset) = (
            np.empty(self.shape(operand), operand.dtype),
            np.zeros(1, np.int32),
            self._locate(operand, turn),
        )
        if self._may_fault:
            self._queue.read(self._resources.fault, fault, blocking=False)
        self._queue.read(buffer, array, offset=offset)
        self._check(fault)
        return array

    def _write_scratch(self, operand: Operand, array: Array, turn: int) -> None:
        buffer, offset = self._locate(operand, turn)
        self._queue.write(buffer, np.asarray(array), offset=offset)

    def _copy_back(self, state: Operand) -> None:
        (buffer, second), (_, first) = self._locate(state, 1), self._locate(state, 0)
        self._queue.copy(buffer, buffer, nbytes_of(self.shape(state), state), source_offset=second, target_offset=first)
