"""Runs an executable through an OpenCL queue: transfers, and flat lists of launches with their arguments bound."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.executable import Chain, Executable, Operand, Scratch, each_command
from clinfer.executable.tables import STALLED
from clinfer.graph import Array
from clinfer.opencl import Buffer, DeviceArray, OpenCLError
from clinfer.runtime.arena import Arena
from clinfer.runtime.executor import Executor, Numbers, Stretch, nbytes_of
from clinfer.runtime.launches import Launches
from clinfer.runtime.recording import Recorder
from clinfer.runtime.refusals import LaunchRefused
from clinfer.runtime.resources import Resources
from clinfer.runtime.slots import Allocate, StreamSlot
from clinfer.runtime.transfers import downloaded

log = logging.getLogger("clinfer")


class _Stalled(Exception):
    """A persistent kernel's work-groups could not wait for each other."""


class QueueExecutor(Executor):
    """An executor for any OpenCL device."""

    def __init__(self, executable: Executable, resources: Resources) -> None:
        super().__init__(executable)
        self._resources, self._queue, self._has_run = resources, resources.context.queue, False
        self.arena = Arena(executable.buffers, resources)
        self._has_chains = any(isinstance(each, Chain) and each.groups for each in each_command(executable.commands))
        self._checks_indices = any(each.kernel.checks_indices for each in executable.dispatches())
        self._built: dict[bool, Launches] = {}
        self.launches = self._launches_for(self._has_chains and resources.chains)

    @property
    def launch_count(self) -> int:
        return sum(map(len, self.launches.of_stretch))

    def _launches_for(self, chained: bool) -> Launches:
        if chained not in self._built:
            self._built[chained] = Launches(self, self._resources, chained)
        return self._built[chained]

    def _resize(self) -> None:
        self.arena.fit(self.value)

    def prepare(self, numbers: Numbers, singly: bool = False) -> None:
        """Binds all that a run at this shape needs."""
        if numbers is not self._bound or self.arena.is_lost:
            self.bind(numbers)
        # A chain takes one buffer of activations.
        chained = self._has_chains and self._resources.chains and not singly and len(self.arena.memory) == 1
        self.launches = self._launches_for(chained)
        self.launches.update(self.arena, numbers, self._queue)

    def run(
        self, values: Mapping[str, Any], numbers: Numbers, recorder: Recorder, allocate: Allocate | None = None
    ) -> dict[str, Any]:
        try:
            return self._run(values, numbers, recorder, allocate)
        except _Stalled:
            log.warning("the GPU is shared, so its work-groups could not wait for each other: launching kernels singly")
            self._resources.chains = False
            return self._run(values, numbers, recorder, allocate)
        finally:
            self._arrays, self._queue = {}, self._resources.context.queue

    def _run(
        self, values: Mapping[str, Any], numbers: Numbers, recorder: Recorder, allocate: Allocate | None
    ) -> dict[str, Any]:
        resources, context, transfers = self._resources, self._resources.context, self._resources.transfers
        queue = self._queue = recorder.queue(context)
        self._recorder, self._depth = recorder, 0
        transfers.begin()
        self.prepare(numbers, singly=recorder.times_kernels)
        if resources.fault_may_be_set:  # The last run failed, or nobody saw its end.
            context.queue.fill(resources.fault, 0)
            if queue is not context.queue:
                context.queue.wait()
        resources.fault_may_be_set = True
        for name, operand in self.executable.inputs.items():
            if isinstance(values[name], DeviceArray) or not isinstance(
                self.executable.buffers[operand.buffer], Scratch
            ):
                self.write(operand, values[name])
            else:
                transfers.upload(queue, np.asarray(values[name]), *self._locate(operand, 0))
        self._execute(self._program, 0)
        self._has_run = True

        outputs = {name: self._output(output, allocate) for name, output in self.executable.outputs.items()}
        may_fault = self._checks_indices or self.launches.chained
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
        resources.fault_may_be_set = False
        return outputs

    def _check(self, fault: Array) -> None:
        if fault[0]:
            raise _Stalled if fault[0] == STALLED else self._out_of_range(fault[0])

    def _output(self, output: Any, allocate: Allocate | None) -> Array | DeviceArray:
        if type(output) is not Operand or not isinstance(self.executable.buffers[output.buffer], Scratch):
            return self._copied(output)
        shape, (buffer, offset) = self.shape(output), self._locate(output, 0)
        if allocate is None:
            array = np.empty(shape, output.dtype)
            self._resources.transfers.download(self._queue, buffer, offset, array)
            return array
        result = DeviceArray(allocate(nbytes_of(shape, output)), shape, output.dtype)
        self._queue.copy(buffer, result.buffer, result.nbytes, source_offset=offset)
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
        if self._checks_indices or self.launches.chained:
            self._queue.read(self._resources.fault, fault, blocking=False)
        self._queue.read(buffer, array, offset=offset)
        self._check(fault)
        return array

    def _write_scratch(self, operand: Operand, array: Array | DeviceArray, turn: int) -> None:
        buffer, offset = self._locate(operand, turn)
        if isinstance(array, DeviceArray):
            self._queue.copy(array.buffer, buffer, array.nbytes, target_offset=offset)
        else:
            self._queue.write(buffer, np.asarray(array), offset=offset)

    def _copy_back(self, state: Operand) -> None:
        (buffer, second), (_, first) = self._locate(state, 1), self._locate(state, 0)
        self._queue.copy(buffer, buffer, nbytes_of(self.shape(state), state), source_offset=second, target_offset=first)
