"""Runs an executable on a CPU with no queue and no transfers.

Kernels read the caller's arrays where they lie, and write large outputs into the arrays that the caller will get.
"""

import ctypes
import functools
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.cores import usable_cores
from clinfer.executable import Chain, Executable, Formulas, Linkage, Operand, Scratch, each_command, tables
from clinfer.executable.storage import ALIGNMENT
from clinfer.graph import Array, DType, Shape
from clinfer.graph.dims import is_symbolic
from clinfer.opencl import DeviceArray, Launch
from clinfer.opencl.quirks.in_process import address_of, bytes_of, function_at
from clinfer.opencl.quirks.quirk import CheckFailed
from clinfer.runtime.executor import Numbers, Stretch, nbytes_of
from clinfer.runtime.on_device import DeviceExecutor
from clinfer.runtime.pace import Pace
from clinfer.runtime.recording import UNWATCHED, Recorder
from clinfer.runtime.resources import Resources
from clinfer.runtime.size_table import SizeTable
from clinfer.runtime.slots import Allocate
from clinfer.runtime.transfers import downloaded

LARGE_OUTPUT = 1 << 16
"""Elements. A smaller output is quicker to copy out of the arena than to point the kernels at."""


class InProcessExecutor(DeviceExecutor):
    """An executor that calls the compiled code of a work-stealing chain itself. All its kernels are in one program."""

    def __init__(self, executable: Executable, linkage: Linkage, resources: Resources) -> None:
        super().__init__(executable, linkage, resources)
        self._queue, self._workers = resources.context.queue, resources.workers
        chains = [each for each in each_command(executable.commands) if isinstance(each, Chain)]
        self._threads = chains[0].groups
        self._weights: dict[int, Any]
        (program,), self._weights = resources.load([chains[0].source], executable, linkage)
        self._fill_in(chains)

        self._buffer = resources.buffer(8 * (self._first + len(self._table)))
        self._queue.fill(self._buffer, 0)
        kernel = program.kernel(tables.WORKERS_KERNEL)
        memory = bytes_of(self._queue, self._buffer)
        self._queue.dispatch(kernel.bind(self._buffer, self._workers.wanted, np.uint64(0)), (1,), (1,))
        self._queue.wait()
        self._array, self._cells, self._address = memory.view(np.int64), memory.data.cast("q"), address_of(memory)
        self._cells[tables.WIDTH] = self._width
        self._lead = function_at(self._cells[tables.ENTRY], 5)
        self._lead(self._address, self._workers.local_memory, 1, 2, 0)
        if self._cells[tables.ECHO] != self._address + self._workers.local_memory + 3:
            raise CheckFailed("the driver's compiled code does not take the host's arguments")
        self._call = self._workers.new_call()
        kernel.bind(self._buffer, self._workers.wanted, np.uint64(self._call))
        self._launch_of = functools.cache(lambda helpers: Launch(kernel, (helpers,), (1,)))
        # A file may be for a larger device.
        self._most_helpers = min(self._threads, resources.context.device.compute_units, usable_cores()) - 1
        self._pace, self._helpers = Pace(self._most_helpers + 1), 0
        is_one_call = len(executable.commands) == len(chains) == 1 and executable.commands[0] is chains[0]
        self._plain_outputs = len(executable.outputs) if is_one_call and not self._caches.caches else -1
        """So many views and large outputs make a run one call and some copies."""
        arguments = self._address, self._workers.local_memory, self._rows[0], 0, len(chains[0].links)
        self._whole_run = tuple(map(ctypes.c_void_p, arguments))

    def _fill_in(self, chains: list[Chain]) -> None:
        """One row for each link."""
        self._table = table = SizeTable(self._places)
        self._first = tables.first_row(self._threads)
        self._width = max(tables.row_width(link) for chain in chains for link in chain.links)
        self._rows: list[int] = []
        """For each stretch, its first row and its count of rows, as `lead` takes them."""
        readers: dict[int, list[tuple[int, Operand]]] = {each.buffer: [] for each in self.executable.inputs.values()}
        users: dict[int, list[tuple[int, Operand]]] = {each.buffer: [] for each in self._computed.values()}
        for chain in chains:
            self._rows.append(len(table) // self._width << 32 | len(chain.links))
            for link, kind in zip(chain.links, chain.kinds, strict=True):
                for size in (kind, link.groups, link.number):
                    table.add(size)
                for operand in link.operands:
                    readers.get(operand.buffer, users.get(operand.buffer, [])).append(
                        (self._first + len(table), operand)
                    )
                    table.add(operand.offset, operand.buffer)
                    for size in (operand.mask, operand.stride) if operand.mask else ():
                        table.add(size)
                for size in (*link.sizes, *[0] * (self._width - tables.row_width(link))):
                    table.add(size)
        self._readers = readers
        """The cells that hold an address inside each input."""
        self._users = users
        """Those inside each output."""
        self._whole_outputs = self._filling_their_buffers()
        self._is_walked = is_symbolic([reader.offset for each in readers.values() for _, reader in each])
        self._pointers: list[tuple[str, Operand, list[tuple[int, int]]]] = []

    def _filling_their_buffers(self) -> dict[int, dict[int, str]]:
        """For each of the outputs' shapes, the buffers that hold just one such output, with its name."""
        found: dict[int, dict[int, str]] = {}
        for name, each in self._computed.items():
            storage = self.executable.buffers[each.buffer]
            if isinstance(storage, Scratch) and storage.nbytes == nbytes_of(each.shape, each):
                found.setdefault(self._distinct[each.shape], {})[each.buffer] = name
        return found

    def _place(self) -> None:
        # An arena that another executable has outgrown must be free to go.
        self._memory = [bytes_of(self._queue, each, keep_alive=False) for each in self.arena.memory]
        starts = {number: self._workers.address(each) for number, each in self._weights.items()}
        addresses = [address_of(each) for each in self._memory]
        for number in set(self._table.buffers.values()) - starts.keys():
            which, offset = self.arena.locate(number)
            starts[number] = addresses[which] + offset
        self._table.place(starts)
        self._queue.wait()

    def _resize(self) -> None:
        self._array[self._first :] = cells = self._table.filled(self._numbers)
        self._is_shared = self._most_helpers > 0 and cells[tables.GROUPS :: self._width].max() > 1
        self._pace.forget()
        self._views: dict[str, Array] = {}
        """Of the outputs that stay in the arena, as far as they have been needed."""
        large = (each for at, each in self._whole_outputs.items() if math.prod(self._shapes[at]) >= LARGE_OUTPUT)
        self._large = {buffer: name for each in large for buffer, name in each.items()}
        if self._is_walked or not self._pointers:
            self._pointers = [
                (name, each, [(at, self.value(reader.offset)) for at, reader in self._readers[each.buffer]])
                for name, each in self.executable.inputs.items()
            ]

    def run(
        self, values: Mapping[str, Any], numbers: Numbers, recorder: Recorder, allocate: Allocate | None = None
    ) -> dict[str, Any]:
        queue, cells = self._queue, self._cells
        outputs: dict[str, Any] = self._attach(values, numbers)
        queue.wait()
        self.bind(numbers)
        _held = [buffer.handle for buffer in self.arena.memory]  # Another thread might close the context.
        self._recorder, self._depth, self._arrays = recorder, 0, {}
        try:
            recorder.mark()
            for name, operand, readers in self._pointers:
                array = values[name]
                if type(array) is not np.ndarray or array.dtype != operand.dtype or not array.flags.c_contiguous:
                    array = np.array(downloaded(queue, array), operand.dtype, order="C")
                self._arrays[operand.buffer] = array = array if array.flags.aligned else array.copy()
                address = address_of(array)
                for at, offset in readers:
                    cells[at] = address + offset
            if self._large:
                outputs |= self._point_at_outputs(in_arena=recorder.reads_arena or allocate is not None)
            recorder.mark("upload")
            self._helpers = self._pace.begin() if self._is_shared else 0
            self._execute(self._program, 0)
            if self._is_shared and not (self._pace.end() and self._helpers):
                self._workers.rest()
            recorder.mark()
            for name, output in self.executable.outputs.items():
                if (view := self._views.get(name)) is None:
                    if (port := self._outputs.get(name)) is None or isinstance(output, Formulas):
                        outputs[name] = self._copied(output)
                        continue
                    if name in outputs:
                        continue
                    if output.buffer in self._large:
                        view = self._view(output, 0)
                    else:
                        place = self._memory[port.memory], port.start
                        view = self._views[name] = np.ndarray(self._shapes[port.shape], port.dtype, *place)
                if allocate and name not in self._state.outputs:
                    outputs[name] = DeviceArray(allocate(view.nbytes), view.shape, view.dtype)
                    queue.write(outputs[name].buffer, view)
                else:
                    outputs[name] = view.copy()
            recorder.mark("download")
            return outputs
        finally:
            self._arrays = {}

    def run_again(self, values: Mapping[str, Any], numbers: Numbers) -> dict[str, Any]:
        arena, cells = self.arena, self._cells
        is_ready = numbers is self._bound and arena.memory is self._placed and not arena.is_lost
        if not is_ready or len(self._views) + len(self._large) != self._plain_outputs:
            results = self.run(values, numbers, UNWATCHED)
            return {name: results[name] for name in self.executable.outputs}
        _held = [buffer.handle for buffer in arena.memory]
        for name, _, readers in self._pointers:
            address = address_of(values[name])
            for at, offset in readers:
                cells[at] = address + offset
        large = self._point_at_outputs(in_arena=False) if self._large else None
        self._arrays, cells[tables.FAULT] = {}, 0
        helpers = self._is_shared and self._pace.begin()
        if helpers:
            self._workers.wake(self._call, self._launch_of(helpers))
        self._lead(*self._whole_run)
        if self._is_shared and not (self._pace.end() and helpers):
            self._workers.rest()
        if cells[tables.FAULT]:
            raise self._out_of_range(cells[tables.FAULT])
        if large:
            return {name: large[name] if name in large else self._views[name].copy() for name in self._outputs}
        return {name: view.copy() for name, view in self._views.items()}

    def _point_at_outputs(self, in_arena: bool) -> dict[str, Array]:
        """Sends the large outputs to new arrays, which it gives, or else back to their places in the arena."""
        arrays = {}
        for buffer, name in self._large.items():
            port = self._outputs[name]
            if in_arena:
                address = address_of(self._memory[port.memory]) + port.start
            else:
                arrays[name] = self._arrays[buffer] = _aligned_array(self._shapes[port.shape], port.dtype)
                address = address_of(arrays[name])
            for at, user in self._users[buffer]:
                self._cells[at] = address + self.value(user.offset)
        return arrays

    def launch_again(self, recorder: Recorder) -> None:
        """The first stretch once more, on the arrays of the last run, which the caller must have kept."""
        self._recorder, self._helpers = recorder, self._most_helpers if self._is_shared else 0
        self._launch(self.stretches[0], 0, 1)

    def _launch(self, stretch: Stretch, first_round: int, rounds: int) -> None:
        cells, rows, local_memory = self._cells, self._rows[stretch.number], self._workers.local_memory
        cells[tables.FAULT] = 0
        if self._helpers:
            self._workers.wake(self._call, self._launch_of(self._helpers))
        if not self._recorder.times_kernels:
            self._lead(self._address, local_memory, rows, first_round, len(stretch.dispatches) * rounds)
        else:
            times = [time.perf_counter_ns()]
            for turn in range(first_round, first_round + rounds):
                for row in range(rows >> 32, (rows >> 32) + len(stretch.dispatches)):
                    self._lead(self._address, local_memory, row << 32 | 1, turn, 1)
                    times.append(time.perf_counter_ns())
            self._recorder.timed(stretch.dispatches * rounds, self.dims, times)
        if cells[tables.FAULT] and self._recorder.refuses_bad_indices:
            raise self._out_of_range(cells[tables.FAULT])

    def _view(self, operand: Operand, turn: int) -> Array:
        if operand.buffer in self._arrays:
            memory, start = self._arrays[operand.buffer].reshape(-1).view(np.uint8), 0
        else:
            which, start = self.arena.locate(operand.buffer)
            memory = self._memory[which]
        return np.ndarray(self.shape(operand), operand.dtype, memory, start + self.offset(operand, turn))

    def _read_scratch(self, operand: Operand, turn: int) -> Array:
        view = self._view(operand, turn)
        return view if operand.buffer in self._readers else view.copy()

    def _write_scratch(self, operand: Operand, array: Array, turn: int) -> None:
        self._view(operand, turn)[...] = array


def _aligned_array(shape: Shape, dtype: DType) -> Array:
    """Kernels store whole vectors at aligned addresses."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)
