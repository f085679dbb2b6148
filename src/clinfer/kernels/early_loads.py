"""Starts the loads of a kernel's fused tail long before their values are needed. For NVIDIA.

A work-item with many sums would otherwise wait for memory once for each vector of them.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from clinfer.kernels.index import Index, Position
from clinfer.kernels.scope import Scope
from clinfer.kernels.values import BYTES, Memory, Value, lanes_of, vector_type
from clinfer.kernels.writer import KernelWriter


class _Load(NamedTuple):
    name: str
    statement: str
    registers: int


class _Deferring(Scope):
    """A scope that leaves its whole, aligned loads to be placed elsewhere. Its stores have a `condition`."""

    def __init__(self, writer: KernelWriter, lanes: int, known: Collection[str], loads: dict[str, _Load]) -> None:
        super().__init__(writer, lanes)
        self._variables, self._loads = known, loads
        self.used: list[_Load] = []
        self.condition = "1"

    def fetch(self, memory: Memory, start: Index, lanes: int, aligned: bool) -> Value:
        words, pointer = lanes * BYTES[memory.stored] // 4, memory.pointer(str(start))
        if not (aligned and lanes > 1 and 1 <= words <= 8 and self._is_known(start)):
            return super().fetch(memory, start, lanes, aligned)
        if (key := f"{words} {pointer}") not in self._loads:
            name = self.writer.fresh_name("early")
            self._loads[key] = _Load(
                name, f"const {vector_type('uint', words)} {name} = early_load{words}({pointer});", words
            )
        self.used.append(load := self._loads[key])
        if memory.stored == "half":
            return self.named(Value(f"widened_float{lanes}(as_ushort{lanes}({load.name}))", "float", lanes))
        return self.named(Value(f"as_{memory.stored}{lanes}({load.name})", memory.stored, lanes))

    def store(self, memory: Memory, offset: Index, value: Value) -> None:
        """As words, since the compiler cuts a vector of eight narrow elements in two."""
        start, words = offset.first_lane(), self.lanes * BYTES[memory.stored] // 4
        if start is None or not start.multiple_of(self.lanes) or not 1 <= words <= 4:
            (plain := self.inner()).store(memory, offset, value)
            self.lines.append(f"if ({self.condition}) {{\n{plain}\n}}")
            return
        kind, whole = vector_type("uint", words), self.named(value.spread(self.lanes))
        bits = f"as_{kind}({whole.converted(memory.stored)})"
        if memory.stored == "half":
            lanes = lanes_of(whole)
            bits = f"({kind})({', '.join(map('two_halves({}, {})'.format, lanes[::2], lanes[1::2]))})"
        self.lines.append(f"store_if{words}({memory.pointer(str(start))}, {bits}, {self.condition});")

    def _is_known(self, index: Index) -> bool:
        return all(self._is_known(x.inner) if x.inner else x.name in self._variables for x in index.terms)


class EarlyLoads:
    """The fused tails of a work-item's vectors. Their positions are safe to read, and made of the `known` variables."""

    def __init__(self, kernel: KernelWriter, known: Collection[str]) -> None:
        self._kernel, self._known = kernel, known
        self._loads: dict[str, _Load] = {}
        self._tails: list[tuple[str, list[_Load], int]] = []

    def add(
        self, conditions: Sequence[str], position: Position, total: Value, others: Mapping[int, Value] = {}
    ) -> None:
        """`others` are further steps that the template has worked out."""
        scope = _Deferring(self._kernel, total.lanes, self._known, self._loads)
        for number, value in others.items():
            scope.define(number, value)
        condition = " && ".join(conditions) or "1"
        # Without a branch around each tail, the compiler can overlap them. Moved results have branches of their own.
        if not any("moves" in dict(step.attrs) for step in scope.steps):
            scope.condition, condition = condition, "1"
        scope.finish(position, total)
        self._tails.append((f"if ({condition}) {{\n{scope}\n}}", scope.used, total.lanes))

    def write(self, spare: int, later: int = 0) -> tuple[str, str]:
        """The loads that `spare` registers can hold beside the sums, and the tails with the other loads among them.

        So many more registers are free `later`, when the sums are complete.
        """
        waiting = list(self._loads.values())
        last_use = {load: at for at, (_, used, _) in enumerate(self._tails) for load in used}

        def start(needed: Collection[_Load] = ()) -> list[str]:
            nonlocal spare
            started = []
            while waiting and (waiting[0].registers <= spare or waiting[0] in needed):
                spare -= waiting[0].registers
                started.append(waiting.pop(0).statement)
            return started

        before, after = start(), []
        spare += later
        for at, (tail, used, lanes) in enumerate(self._tails):
            after += [*start(used), tail]
            spare += lanes + sum(load.registers for load in set(used) if last_use[load] == at)
        return "\n".join(before), "\n".join(after)
