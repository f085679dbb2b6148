"""Goes through an executable's commands. Subclasses add a device's memory and launches."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clinfer.errors import InputError, LimitError
from clinfer.executable import (
    Branch,
    Cache,
    Chain,
    Command,
    Dispatch,
    Evaluate,
    Executable,
    Formulas,
    HostArray,
    Linkage,
    Operand,
    Repeat,
    Scratch,
    Weights,
    each_command,
)
from clinfer.graph import Array, DType, Shape
from clinfer.graph.dims import Dim, value_of
from clinfer.graph.limits import MAX_ROUNDS
from clinfer.runtime.recording import UNWATCHED, Recorder
from clinfer.runtime.slots import Allocate

Numbers = tuple[int, ...]
"""The value of each of an executor's formulas, at one shape."""


class Stretch(NamedTuple):
    """Commands that follow each other on the device, with no visit to the host. `number` counts them in order."""

    number: int
    commands: tuple[Dispatch | Chain, ...]
    dispatches: tuple[Dispatch, ...]


class Executor:
    """An executable, ready to run. This class itself has no device, and takes only commands for the host."""

    def __init__(self, executable: Executable, linkage: Linkage) -> None:
        self.executable, self.linkage = executable, linkage
        self.reads = executable.signature.reads
        self.formulas = executable.formulas
        self.match = executable.signature.matcher(self.formulas)
        """From the named values to their `Numbers`, or to None if the executable does not hold for them."""
        self.stretches: list[Stretch] = []
        self._places = {formula: at for at, formula in enumerate(self.formulas)}
        self._steps: dict[int, list[Stretch | Repeat | Branch | Evaluate]] = {}
        """Those of each body, by the identity of its commands."""
        self._program = self._group(executable.commands)
        read = functools.partial(_constant, executable, linkage)
        evaluated = (each for each in each_command(executable.commands) if isinstance(each, Evaluate))
        self._graphs = {each: _on_host(each, read) for each in evaluated}
        self._numbers: Numbers = ()
        self._arrays: dict[int, Any] = {}
        self._recorder = Recorder()
        self._depth = self._rounds = 0

    def _group(self, commands: Sequence[Command]) -> list[Stretch | Repeat | Branch | Evaluate]:
        steps = self._steps[id(commands)] = []
        for on_device, members in itertools.groupby(commands, lambda each: isinstance(each, Dispatch | Chain)):
            run: tuple[Any, ...] = tuple(members)
            if on_device:
                dispatches = tuple(each for each in each_command(run) if isinstance(each, Dispatch))
                self.stretches.append(Stretch(len(self.stretches), run, dispatches))
            steps += self.stretches[-1:] if on_device else run
            for each in run:
                bodies = (each.then, each.otherwise) if isinstance(each, Branch) else ()
                for body in (each.body,) if isinstance(each, Repeat) else bodies:
                    self._group(body)
        return steps

    @property
    def launch_count(self) -> int:
        """With the body of a loop counted once."""
        return sum(len(stretch.commands) for stretch in self.stretches)

    @property
    def dims(self) -> dict[str, int]:
        """The free dimensions at the present shape."""
        return {dim.text: value for dim, value in zip(self.executable.signature.names, self._numbers, strict=False)}

    def value(self, size: int) -> int:
        return self._numbers[self._places[size]] if type(size) is Dim else size

    def picker(self, sizes: Iterable[int]) -> Callable[[Numbers], list[int]]:
        """Gives their values at any shape, in a fraction of the time that `value` takes."""
        places = [(self._places[size], 0) if type(size) is Dim else (None, size) for size in sizes]
        return lambda numbers: [fixed if at is None else numbers[at] for at, fixed in places]

    def shape(self, operand: Operand | Formulas) -> Shape:
        return tuple(map(self.value, operand.shape))

    def offset(self, operand: Operand, turn: int = 0) -> int:
        """In bytes from the start of its buffer, in one round of a loop."""
        return self.value(operand.offset) + (turn & operand.mask) * self.value(operand.stride)

    def bind(self, numbers: Numbers) -> None:
        """Gets ready for a shape."""
        self._numbers = numbers

    def run(
        self, values: Mapping[str, Any], numbers: Numbers, recorder: Recorder, allocate: Allocate | None = None
    ) -> dict[str, Any]:
        """The outputs, as new arrays. With `allocate`, those that the device computed stay there."""
        self.bind(numbers)
        self._recorder, self._depth = recorder, 0
        self._arrays = {operand.buffer: values[name] for name, operand in self.executable.inputs.items()}
        try:
            self._execute(self._program, 0)
            return {name: self._copied(output) for name, output in self.executable.outputs.items()}
        finally:
            self._arrays = {}

    def run_again(self, values: Mapping[str, Any], numbers: Numbers) -> dict[str, Any]:
        """`run`, unwatched, on arrays of the host that are contiguous, aligned and of the right types.

        Without caches, the results are in the order of the executable's outputs.
        """
        return self.run(values, numbers, UNWATCHED)

    def _execute(self, steps: Iterable[Stretch | Repeat | Branch | Evaluate], turn: int) -> None:
        for step in steps:
            if type(step) is Stretch:
                self._launch(step, turn, 1)
            elif isinstance(step, Repeat):
                self._repeat(step)
            elif isinstance(step, Branch):
                self._execute(self._steps[id(step.then if self.read(step.condition, turn) else step.otherwise)], turn)
            elif isinstance(step, Evaluate):
                feeds = {
                    name: self.read(each, turn) for name, each in zip(step.graph.inputs, step.operands, strict=True)
                }
                with self._recorder.on_host(step.layers):
                    results = self._graphs[step](feeds, self.dims)
                for operand, result in zip(step.results, results.values(), strict=True):
                    self.write(operand, result, turn)

    def _repeat(self, repeat: Repeat) -> None:
        steps, count = self._steps[id(repeat.body)], self.value(repeat.count)
        self._rounds *= self._depth > 0
        if repeat.condition is None and len(steps) == 1 and type(steps[0]) is Stretch:
            self._count(repeat, count * (self._depth > 0))
            self._launch(steps[0], 0, count)
            return
        taken = 0
        self._depth += 1
        while taken < count and (repeat.condition is None or self.read(repeat.condition, taken)):
            self._count(repeat, 1)
            self._execute(steps, taken)
            taken += 1
        self._depth -= 1
        for state in repeat.states if taken % 2 else ():
            self._copy_back(state)

    def _count(self, repeat: Repeat, rounds: int) -> None:
        """A loop shares its limit with the loops inside it."""
        self._rounds += rounds
        if self._rounds > MAX_ROUNDS:
            owner = ", ".join(map(str, repeat.layers))
            raise LimitError(f"{owner}: the rounds of a loop: {self._rounds:,} is above the limit of {MAX_ROUNDS:,}")

    def read(self, operand: Operand, turn: int = 0) -> Array:
        """It may be the memory itself, so the caller must not change or keep it."""
        storage = self.executable.buffers[operand.buffer]
        if isinstance(storage, Scratch | Cache):
            return self._read_scratch(operand, turn)
        if isinstance(storage, Weights):
            return np.reshape(self.linkage.array(storage, operand.dtype), self.shape(operand))
        return np.reshape(self._fetched(self._arrays[operand.buffer]), self.shape(operand))

    def write(self, operand: Operand, array: Array, turn: int = 0) -> None:
        if isinstance(self.executable.buffers[operand.buffer], HostArray):
            self._arrays[operand.buffer] = array
        else:
            self._write_scratch(operand, array, turn)

    def fill(self, byte: int, operands: Iterable[Operand]) -> None:
        """Sets every byte of some tensors. 0xFF makes floats NaN."""
        for each in operands:
            shape = self.shape(each)
            self.write(each, np.full(nbytes_of(shape, each), byte, np.uint8).view(each.dtype).reshape(shape))

    def _copied(self, output: Operand | Formulas) -> Array:
        if isinstance(output, Formulas):
            return np.array([self.value(each) for each in output.elements], output.dtype).reshape(self.shape(output))
        return np.array(self.read(output), order="C")

    def _out_of_range(self, number: int) -> InputError:
        indexed = {each.number: each for each in self.executable.dispatches()}[number].work.indexed
        suspects = (f"{layers} (an axis of {value_of(extent, self.dims)})" for layers, extent in indexed)
        return InputError(f"an index is out of range in {' or '.join(dict.fromkeys(suspects))}")

    def _fetched(self, value: Any) -> Any:
        """An input that the caller gave, on the host."""
        return value

    def _launch(self, stretch: Stretch, first_round: int, rounds: int) -> None:
        raise NotImplementedError

    def _read_scratch(self, operand: Operand, turn: int) -> Array:
        raise NotImplementedError

    def _write_scratch(self, operand: Operand, array: Array, turn: int) -> None:
        raise NotImplementedError

    def _copy_back(self, state: Operand) -> None:
        """From the second place of a loop's state to the first."""
        self.write(state, self.read(state, 1))


def _constant(executable: Executable, linkage: Linkage, buffer: int, dtype: DType) -> Array:
    weights = executable.buffers[buffer]
    assert isinstance(weights, Weights)
    return linkage.array(weights, dtype)


def nbytes_of(shape: Shape, operand: Operand) -> int:
    return math.prod(shape) * operand.dtype.itemsize


def _on_host(command: Evaluate, read: Any) -> Callable[..., dict[str, Array]]:
    """Its graph as a function. Few executables have one, and the operators are slow to import."""
    from clinfer.executable.host_graphs import with_constants
    from clinfer.graph.reference import evaluate

    return functools.partial(evaluate, with_constants(command.graph, read))
