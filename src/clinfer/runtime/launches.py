"""An executable's kernels, built and bound. A new shape changes one table and the counts of work-groups."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from ctypes import c_int32, c_int64
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from clinfer.errors import DeviceError
from clinfer.executable import Cache, Chain, Dispatch, Operand, Scratch
from clinfer.executable.tables import IMAGE_ROW, PERSISTENT_KERNEL, UNIT
from clinfer.graph import Array
from clinfer.graph.dims import is_symbolic
from clinfer.opencl import Buffer, Image, Kernel, Launch, Queue
from clinfer.opencl.buffer_image import image_over
from clinfer.opencl.program import Argument
from clinfer.opencl.quirks.fixed_addresses import NO_BUFFER
from clinfer.opencl.quirks.large_groups import LARGE_GROUPS
from clinfer.runtime.addresses import Bound
from clinfer.runtime.arena import Arena
from clinfer.runtime.refusals import GroupTooLarge
from clinfer.runtime.resources import Resources
from clinfer.runtime.size_table import SizeTable

if TYPE_CHECKING:
    from clinfer.runtime.executor import Executor


class _Start(NamedTuple):
    """An argument that says where in the arena an operand starts, and changes with the shape or the round.

    Sub-buffers would be neater than such arguments, but overlapping ones triple the cost of a launch on NVIDIA.
    """

    kernel: Kernel
    argument: int
    operand: Operand


class Launches:
    """A list of launches for each stretch of an executor. If `chained`, a persistent kernel stands for its links."""

    def __init__(self, executor: Executor, resources: Resources, chained: bool) -> None:
        self.chained, self._resources = chained, resources
        # Weakly, so that an executor which is dropped gives its memory back at once.
        self._executor: Executor = weakref.proxy(executor)
        self._buffers = executor.executable.buffers
        self._commands = [each.commands if chained else each.dispatches for each in executor.stretches]
        commands = [command for stretch in self._commands for command in stretch]
        sources = [c.source if isinstance(c, Chain) else c.kernel.source for c in commands]
        programs, self._weights = resources.load(sources, executor.executable, executor.linkage)

        self._table = SizeTable({formula: at for at, formula in enumerate(executor.formulas)})
        self._in_bytes: list[int] = []
        """The cells that the device wants in units."""
        self._first_cell = {command: self._fill_in(command) for command in commands}
        self._memory = resources.buffer(4 * len(self._table) or 4)
        self._launch: dict[Dispatch | Chain, Launch] = {}
        self._counters = {command: resources.counter() for command in commands if isinstance(command, Chain)}
        for command, program in zip(commands, programs, strict=True):
            if isinstance(command, Chain):
                self._launch[command] = Launch(
                    program.kernel(PERSISTENT_KERNEL), (command.groups,), (command.group_size,)
                )
            else:
                kernel, groups = self._checked(program.kernel(command.kernel.name), command), command.groups
                self._launch[command] = Launch(
                    kernel, (1 if is_symbolic(groups) else groups,), (command.kernel.group_size,)
                )
        self.of_stretch = [[self._launch[command] for command in stretch] for stretch in self._commands]
        self._resized = [self._launch[each] for each in commands if is_symbolic(each.groups)]
        self._groups = executor.picker(each.groups for each in commands if is_symbolic(each.groups))
        self._loops = [any(x.mask for d in each.dispatches for x in d.operands) for each in executor.stretches]
        self._again: dict[Dispatch | Chain, Launch] = {}
        """The launch of each chain without its buffers."""
        if resources.fixed_addresses and tuple(commands) == executor.executable.commands:
            self._again = {
                each: Launch(program.kernel(PERSISTENT_KERNEL), (each.groups,), (each.group_size,))
                for each, program in zip(commands, programs, strict=True)
                if isinstance(each, Chain)
            }
        self._bound = Bound([*self._launch.values()], [*(self._launch | self._again).values()])
        self.replay = resources.replay()
        self._placed: object = None
        self._numbers: object = None
        self._asks_for_inbox = self._is_in_inbox = False
        self.cells: Array | None = None
        """The table, if it lies in the inbox. It is then the executor's to upload."""

    def ask_for_inbox(self) -> int:
        """The bytes that the table wants there. One that no shape changes is uploaded once, and stays apart."""
        self._asks_for_inbox = True
        return 4 * len(self._table) * self._table.follows_shape

    def _fill_in(self, command: Dispatch | Chain) -> int:
        table, first = self._table, len(self._table)
        if isinstance(command, Dispatch):
            for size in command.sizes:
                table.add(size)
            return first
        arguments = {number: at for at, number in enumerate(command.arguments)}
        table.add(0)
        awaited = [*(each.waits for each in command.rows[1:]), False]
        for link, (kind, _, ranges), waits in zip(command.links, command.rows, awaited, strict=True):
            row, header = len(table), (0, kind, link.number, int(waits), len(ranges), link.groups)
            for size in itertools.chain(header, *ranges, link.sizes):
                table.add(size)
            for operand in link.operands:
                if operand.buffer in arguments:
                    table.add(arguments[operand.buffer])
                    continue
                self._in_bytes += [len(table), len(table) + 2][: 1 + bool(operand.mask)]
                table.add(operand.offset, operand.buffer)
                for size in (operand.mask, operand.stride) if operand.mask else ():
                    table.add(size)
            table.put(row, len(table) - row)
        table.put(first, len(table) - first)
        return first

    def _in_arena(self, dispatch: Dispatch) -> list[Operand]:
        return [each for each in dispatch.operands if each.buffer not in self._weights]

    def _checked(self, kernel: Kernel, dispatch: Dispatch) -> Kernel:
        device, source = self._resources.context.device, dispatch.kernel
        size = 8 * (len(dispatch.operands) + len(self._in_arena(dispatch)) + len(source.images))
        size += 16 * source.checks_indices + 12 * bool(dispatch.sizes)
        if size > device.max_parameter_size:
            raise DeviceError(
                f"the kernel {source.name} has {size} bytes of arguments, "
                f"and {device} allows {device.max_parameter_size}"
            )
        # NVIDIA reports 256 for every kernel, and makes those that require more fit.
        if source.group_size > 1 and not LARGE_GROUPS.concerns(device) and kernel.max_group_size < source.group_size:
            raise GroupTooLarge(source.name, kernel.max_group_size)
        return kernel

    def update(self, arena: Arena, numbers: tuple[int, ...], queue: Queue, staged: bool) -> None:
        """Catches up with the arena and the shape. A run that will wait for the queue can have the table `staged`."""
        if arena.memory is not self._placed:
            self._placed = self._numbers = None
            self._resources.addresses.forget()
            self._bind(arena)
            self._placed = arena.memory
        if numbers is self._numbers:
            return
        self._numbers = None
        if self.replay:
            self.replay.forget()
        if self._resized:
            for launch, groups in zip(self._resized, self._groups(numbers), strict=True):
                launch._resize(groups)
        if self._shifted:
            self._set(self._shifted, 0)
        cells = self._table.filled(numbers)
        self.cells = cells if self._is_in_inbox else None
        is_due = cells.size and not self._is_in_inbox
        if is_due and staged:
            self._resources.transfers.upload(queue, cells, self._memory, 0)
        elif is_due:
            queue.write(self._memory, cells, blocking=False)
        self._numbers = numbers

    def _bind(self, arena: Arena) -> None:
        self._is_in_inbox = self._asks_for_inbox and arena.inbox.has_table
        placed = (number for number, each in enumerate(self._buffers) if isinstance(each, Scratch | Cache))
        self._starts = {number: arena.locate(number)[1] for number in placed}
        self._table.place(self._starts, np.int32, dict.fromkeys(self._in_bytes, UNIT))
        self._images: dict[tuple[Buffer, np.dtype[Any]], Image] = {}
        self._shifted: list[_Start] = []
        self._moving: list[list[_Start]] = []
        for stretch in self._commands:
            starts = [start for command in stretch for start in self._bind_one(command, arena)]
            self._shifted += [each for each in starts if not each.operand.mask and is_symbolic(each.operand.offset)]
            self._moving.append([each for each in starts if each.operand.mask])

    def _bind_one(self, command: Dispatch | Chain, arena: Arena) -> list[_Start]:
        resources, kernel = self._resources, self._launch[command].kernel
        table = (arena.memory[0] if self._is_in_inbox else self._memory, np.int32(self._first_cell[command]))
        if isinstance(command, Chain):
            others = [self._weights.get(each) or self._buffer(arena, each) for each in command.arguments]
            own = np.int32(0), np.int32(1), *table, arena.memory[0], self._counters[command], resources.fault
            kernel.bind(*own, *others)
            if command in self._again:
                self._again[command].kernel.bind(*own, *[NO_BUFFER] * len(others))
            return []
        in_arena = self._in_arena(command)
        arguments: list[Argument] = [
            self._weights.get(x.buffer) or self._buffer(arena, x.buffer) for x in command.operands
        ]
        starts = [_Start(kernel, index, each) for index, each in enumerate(in_arena, len(arguments))]
        arguments += [np.int64(self._start(each, 0)) for each in in_arena]
        arguments += (resources.fault, np.int32(command.number)) * command.kernel.checks_indices
        images = [self._image(arena, command.operands[at]) for at in command.kernel.images]
        kernel.bind(*arguments, *table * bool(command.sizes), *images)
        return starts

    def _image(self, arena: Arena, operand: Operand) -> Image:
        buffer = self._buffer(arena, operand.buffer)
        if (buffer, operand.dtype) not in self._images:
            self._images[buffer, operand.dtype] = image_over(buffer, IMAGE_ROW, operand.dtype)
        return self._images[buffer, operand.dtype]

    def _buffer(self, arena: Arena, number: int) -> Buffer:
        return arena.memory[arena.locate(number)[0]]

    def _start(self, operand: Operand, turn: int) -> int:
        return (self._starts[operand.buffer] + self._executor.offset(operand, turn)) // operand.dtype.itemsize

    def _set(self, starts: Sequence[_Start], turn: int) -> None:
        for kernel, index, operand in starts:
            kernel._set_number(index, c_int64(self._start(operand, turn)))

    def enqueue(self, queue: Queue, stretch: int, first_round: int, rounds: int) -> None:
        """A stretch, for some rounds of the loop around it. Nothing here waits for the device."""
        launches: Sequence[Launch] = self.of_stretch[stretch]
        commands, period = self._commands[stretch], self._resources.flush_period
        if self._again:
            launches = self._resources.addresses.launches(self._bound, queue)
        else:
            self._resources.addresses.forget()
        if rounds == 1 and not self._loops[stretch]:
            if not (self.replay and self.replay.enqueue(queue, stretch, launches)):
                queue.run(launches, period, self._resources.check_each_launch)
            return
        chains = [each.kernel for each, c in zip(launches, commands, strict=True) if isinstance(c, Chain)]
        together = rounds if len(launches) == len(chains) == 1 else 1
        for turn in range(first_round, first_round + rounds, together):
            for kernel in chains:
                kernel._set_number(0, c_int32(turn))
                kernel._set_number(1, c_int32(together))
            self._set(self._moving[stretch], turn)
            queue.run(launches, period, self._resources.check_each_launch)
            if period and (turn + 1) % period == 0:
                queue.flush()
