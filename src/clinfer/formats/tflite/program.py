"""A subgraph as a chain of stages, cut where the host has to act."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.formats.model import Run, Stage, Values
from clinfer.formats.tflite.conversion import blaming, convert, folded
from clinfer.formats.tflite.host import CONTROL_FLOW, HOST_OPERATORS
from clinfer.formats.tflite.node import Node
from clinfer.formats.tflite.structure import Entry, Operator, Slot, Subgraph
from clinfer.graph import Array, Builder, Graph, Tensor
from clinfer.graph.operators.base import require


class Program:
    """Gives each slot a name among the values that pass between stages."""

    def __init__(self, entry: Entry, called: Mapping[Subgraph, Program]) -> None:
        self.entry = entry
        self.called = called
        self.operators = folded(entry.subgraph).operators
        self.written_at = dict.fromkeys(entry.inputs.values(), -1)
        self.last_read: dict[Slot, int] = {}
        for place, operator in enumerate(self.operators):
            self.written_at |= dict.fromkeys(operator.outputs, place)
            self.last_read |= dict.fromkeys(filter(None, operator.inputs), place)

        self.names = {slot: name for name, slot in entry.inputs.items()}
        self.aliases: dict[str, Slot] = {}
        """The outputs that do not come about under their own name: the last stage makes them."""
        for name, slot in entry.outputs.items():
            if slot in self.names or slot not in self.written_at or name in entry.inputs:
                self.aliases[name] = slot
                self.last_read[slot] = len(self.operators)
            else:
                self.names[slot] = name
        self.results = set(entry.outputs.values())
        prefix = "#" * (1 + max((name.count("#") for name in (*entry.inputs, *entry.outputs)), default=0))
        self.names = {slot: f"{prefix}{number}" for number, slot in enumerate(self.written_at)} | self.names
        self.start = Remainder(self, 0)

    def call(self, run: Run, arguments: Sequence[Array]) -> list[Array]:
        given, declared = [each.dtype for each in arguments], [slot.dtype for slot in self.entry.inputs.values()]
        require(given == declared, "its subgraph takes {}, not {}", [*map(str, declared)], [*map(str, given)])
        values = dict(zip(self.entry.inputs, arguments, strict=True))
        run(self.start, values)
        return [values[name] for name in self.entry.outputs]

    def host_step(self, operator: Operator, values: Values, run: Run) -> None:
        slots = filter(None, operator.inputs)
        arrays = [slot.constant.array() if slot.constant else values[self.names[slot]] for slot in slots]
        with blaming(operator.layer):
            if operator.layer.operator in CONTROL_FLOW:
                calls = (functools.partial(self.called[each].call, run) for each in operator.subgraphs)
                results = CONTROL_FLOW[operator.layer.operator](*calls, arrays)
            else:
                results = HOST_OPERATORS[operator.layer.operator](operator, arrays)
            for slot, result in zip(operator.outputs, results, strict=True):
                values[self.names[slot]] = np.asarray(result, slot.dtype)


def by_position(subgraph: Subgraph) -> Entry:
    inputs = {f"argument{place}": slot for place, slot in enumerate(subgraph.inputs)}
    return Entry(subgraph, inputs, {f"result{place}": slot for place, slot in enumerate(subgraph.outputs)})


class _NotYetComputed(Exception):
    """A converter asked for the numbers of a tensor that this stage computes."""


@dataclass(frozen=True)
class Remainder:
    """A program from the operator at `start` on."""

    program: Program
    start: int

    @functools.cached_property
    def _live(self) -> dict[str, Slot]:
        program = self.program
        read_later = (slot for slot, place in program.last_read.items() if place >= self.start)
        return {program.names[s]: s for s in read_later if program.written_at.get(s, self.start) < self.start}

    @property
    def needs(self) -> Sequence[str]:
        return tuple(self._live)

    def trace(self, values: Mapping[str, Any]) -> Stage:
        program, trace = self.program, _Trace(self._live, values)
        for place in range(self.start, len(program.operators)):
            operator = program.operators[place]
            if operator.layer.operator in HOST_OPERATORS or operator.layer.operator in CONTROL_FLOW:
                step: Callable[[Values, Run], None] = functools.partial(program.host_step, operator)
                rest = Remainder(program, place + 1) if place + 1 < len(program.operators) or program.aliases else None
                return Stage(self._graph(trace, place, {}), frozenset(trace.read), step, operator.layer, rest)
            try:
                trace.convert(operator)
            except _NotYetComputed:
                return Stage(self._graph(trace, place, {}), frozenset(trace.read), rest=Remainder(program, place))
        return Stage(self._graph(trace, len(program.operators), program.aliases), frozenset(trace.read))

    def _graph(self, trace: _Trace, end: int, aliases: Mapping[str, Slot]) -> Graph:
        program = self.program
        written = (slot for operator in program.operators[self.start : end] for slot in operator.outputs)
        wanted = (slot for slot in written if slot in program.results or program.last_read.get(slot, -1) >= end)
        outputs = {program.names[slot]: slot for slot in wanted} | dict(aliases)
        if end == len(program.operators):
            outputs = {name: outputs[name] for name in program.entry.outputs if name in outputs}
        graph = Graph({}, {name: trace.tensor_of(slot) for name, slot in outputs.items()})
        used = set(graph.nodes)
        graph.inputs.update((name, tensor) for name, tensor in trace.inputs.items() if tensor in used)
        return graph


class _Trace:
    def __init__(self, live: Mapping[str, Slot], values: Mapping[str, Any]) -> None:
        self._b = Builder()
        self._values = values
        self._names = {slot: name for name, slot in live.items()}
        self.inputs = {name: self._b.input(values[name].shape, values[name].dtype) for name in live}
        self._tensors = {slot: self.inputs[name] for name, slot in live.items()}
        for slot, tensor in self._tensors.items():
            tensor.quantization = slot.quantization
        self.read: set[str] = set()

    def convert(self, operator: Operator) -> None:
        self._tensors |= convert(Node(self._b, operator, self.tensor_of, self._contents_of))

    def tensor_of(self, slot: Slot) -> Tensor:
        if slot.constant is not None and slot not in self._tensors:
            self._tensors[slot] = self._b.constant(slot.constant)
            self._tensors[slot].quantization = slot.quantization
        return self._tensors[slot]

    def _contents_of(self, slot: Slot) -> Array:
        constant = self.tensor_of(slot).constant
        if constant is not None:
            return constant.array()
        if slot not in self._names:
            raise _NotYetComputed
        self.read.add(self._names[slot])
        return np.asarray(self._values[self._names[slot]])
