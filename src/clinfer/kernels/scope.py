"""A block of statements in which any step can be read at any position. Fusion comes down to this."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from clinfer.kernels import arithmetic, quantizing
from clinfer.kernels.computation import Step
from clinfer.kernels.index import LANE, ZERO, Index, Position, flatten, reshaped, variable
from clinfer.kernels.movement import MOVEMENTS
from clinfer.kernels.moves import store_moved
from clinfer.kernels.sizes import Size, divides, is_fixed
from clinfer.kernels.values import COMPUTED_AS, Memory, Value, lanes_of, literal, vector_type

if TYPE_CHECKING:
    from clinfer.kernels.writer import KernelWriter


class Scope:
    """A block of statements.

    `lanes` is the width of the vectors here. What was computed once, here or in an outer scope, is used again.
    """

    def __init__(self, writer: KernelWriter, lanes: int = 1, outer: Scope | None = None) -> None:
        self.writer = writer
        self.steps = writer.computation.steps
        self.lanes = lanes
        self.lines: list[str] = []
        self.certain: frozenset[str] = frozenset()
        """Conditions that a branch around this scope has tested."""
        self.as_stored = False
        """Whether vectors of halves stay halves, and bytes come as words. Only views of memory may then be read."""
        self.homes: Mapping[int, Position] = outer.homes if outer else {}
        self.staged: dict[int, Memory] = outer.staged if outer else {}
        """The steps that lie in local memory, for the work-group's own place on their first axis."""
        self._known: ChainMap[object, Value] = outer._known.new_child() if outer else ChainMap()

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def inner(self, lanes: int | None = None) -> Scope:
        return Scope(self.writer, lanes or self.lanes, self)

    def named(self, value: Value, prefix: str = "v") -> Value:
        """The value in a variable."""
        if value.text.isidentifier():
            return value
        if value not in self._known:
            name = self.writer.fresh_name(prefix)
            self.lines.append(f"const {value.type} {name} = {value};")
            self._known[value] = value._replace(text=name)
        return self._known[value]

    def coordinate(self, text: str, bound: Size) -> Index:
        """An int that the caller knows to lie in [0, bound)."""
        return ZERO if bound == 1 else variable(self.named(Value(text, "int"), "i").text, bound)

    def clamped(self, index: Index, extent: Size) -> Index:
        """For the part of a tile that hangs over the end, whose results are dropped. Vectors must divide the extent."""
        if index.below(extent):
            return index
        unit = self.lanes if index.has_lane else 1
        start, count = index // unit, extent // unit
        return self.coordinate(f"{start} < {count} ? {start} : {count - 1}", count) * unit + index % unit

    def inside(self, index: Index, extent: Size) -> tuple[list[str], Index] | None:
        """The conditions for 0 ≤ index < extent, and an index that is safe either way, since some compilers run both
        arms of a guarded load. None if the lanes of a vector may disagree."""
        if index.within(extent):
            return [], index
        start, unit = index, 1
        if index.has_lane:
            first, unit = index.first_lane(), self.lanes
            if first is None or not first.multiple_of(unit) or not divides(unit, extent):
                return None
            start = Index(first.offset // unit, {atom: weight // unit for atom, weight in first.terms.items()})
        count = extent // unit
        test = f"{start} < {count}" if start.at_least(0) else f"(uint)({start}) < {count}"
        condition = self.named(Value(test, "int"), "in").text
        return [condition], self.coordinate(f"{condition} ? {start} : 0", count) * unit + variable(LANE, unit)

    def checked(self, index: Index, extent: Size) -> tuple[list[str], Index]:
        """`inside`, where the lanes are known to agree."""
        found = self.inside(index, extent)
        assert found is not None
        return found

    def either(self, conditions: Iterable[str], value: Value, otherwise: Value) -> Value:
        test = " & ".join(each for each in conditions if each not in self.certain)
        return self.named(arithmetic.where(Value(test, "int"), value, otherwise)) if test else value

    def load(self, memory: Memory, offset: Index) -> Value:
        start = offset.first_lane() if offset.has_lane else offset
        if start is None and self.writer.target.cpu and self.lanes >= 4 and (first := offset.first_lane(2)):
            return self._every_other(memory, first)
        if start is None:
            return self.by_lane(lambda scope, lane: scope.load(memory, offset.with_lane(lane).rejoined()))
        lanes = self.lanes if offset.has_lane else 1
        # A CPU reads the caller's arrays where they lie, and loses nothing by not assuming alignment.
        return self.fetch(memory, start, lanes, start.multiple_of(lanes) and not self.writer.target.cpu)

    def _every_other(self, memory: Memory, start: Index) -> Value:
        """From two vectors, which overlap so as not to reach beyond the last lane."""
        low, high = (self.fetch(memory, start + at, self.lanes, False) for at in (0, self.lanes - 1))
        return self.named(low._replace(text=f"({low.type})({low}.even, {high}.odd)"))

    def fetch(self, memory: Memory, start: Index, lanes: int, aligned: bool) -> Value:
        """So many neighbours."""
        if lanes == 4 and aligned and memory in self.writer.sampled:
            return self.named(self.texel(memory, start))
        return self.named(memory.load(str(start), lanes, aligned, self.as_stored))

    def texel(self, memory: Memory, start: Index) -> Value:
        return self.writer.sampled[memory].read(self, start)

    def store(self, memory: Memory, offset: Index, value: Value) -> None:
        start = offset.first_lane() if offset.has_lane else offset
        if start is not None:
            lanes = self.lanes if offset.has_lane else 1
            self.lines.append(memory.store(str(start), value.spread(lanes), start.multiple_of(lanes)))
            return
        whole = self.named(value.spread(self.lanes))
        if not self.writer.target.addressable_registers:
            for at, text in enumerate(lanes_of(whole)):
                self.lines.append(memory.store(str(offset.with_lane(Index(at))), Value(text, value.scalar), True))
            return
        lane = self.writer.fresh_name("l")
        element = Value(f"((const {value.scalar}*)&{whole})[{lane}]", value.scalar)
        self._over_lanes(lane, memory.store(str(offset.with_lane(variable(lane, self.lanes))), element, True))

    def by_lane(self, element: Callable[[Scope, Index], Value]) -> Value:
        """A vector whose lanes are not neighbours in memory, or take different paths."""
        scope, name, lane = self.inner(1), self.writer.fresh_name("v"), self.writer.fresh_name("l")
        value = element(scope, variable(lane, self.lanes))
        kind = vector_type(value.scalar, self.lanes)
        if not self.writer.target.addressable_registers:
            self.lines.append(f"{value.scalar} {lane}s[{self.lanes}];")
            self._over_lanes(lane, f"{scope}\n{lane}s[{lane}] = {value};")
            lanes = ", ".join(f"{lane}s[{at}]" for at in range(self.lanes))
            self.lines.append(f"const {kind} {name} = ({kind})({lanes});")
            return Value(name, value.scalar, self.lanes)
        self.lines.append(f"{kind} {name} = 0;")
        self._over_lanes(lane, f"{scope}\n(({value.scalar}*)&{name})[{lane}] = {value};")
        return Value(name, value.scalar, self.lanes)

    def _over_lanes(self, lane: str, body: str) -> None:
        self.lines.append(f"#pragma unroll\nfor (int {lane} = 0; {lane} < {self.lanes}; {lane}++) {{\n{body}\n}}")

    def define(self, number: int, value: Value) -> None:
        """Gives a step the value that the template worked out for it."""
        self._known[number] = value

    def read(self, number: int, position: Position) -> Value:
        step = self.steps[number]
        if step.member:
            position = self.homes.get(number, position)
        key = number if step.member or number in self._known else (number, position)
        if key not in self._known:
            value = self._evaluate(number, step, position)
            self._known[key] = value if step.op == "literal" else self.named(value)
        return self._known[key]

    def read_broadcast(self, number: int, position: Position) -> Value:
        shape = self.steps[number].shape
        return self.read(number, tuple(ZERO if n == 1 else at for at, n in zip(position, shape, strict=True)))

    def _evaluate(self, number: int, step: Step, position: Position) -> Value:
        scalar = COMPUTED_AS[step.dtype]
        if number in self.staged:
            return self.load(self.staged[number], flatten(position[1:], step.shape[1:]))
        if step.op == "literal":
            return literal(step.attr("value"), scalar)
        if step.op in ("input", "weights"):
            loaded = self.load(self.writer.input(number), flatten(position, step.shape))
            return loaded if self.as_stored else loaded.converted(scalar)
        if step.op == "word":
            words = self.writer.input(step.inputs[0]).words("const ")
            return self.load(words, flatten(position, step.shape) * 2 + step.attr("index"))
        if step.op == "packed":
            return self._unpacked(number, step, position).converted(scalar)
        if step.op == "reduce":
            return self._row_sum(step, position)
        if step.op in MOVEMENTS:
            moved = MOVEMENTS[step.op](self, step, position)
            if moved is not None:
                return moved
            return self.by_lane(
                lambda scope, lane: scope._evaluate(number, step, tuple(at.with_lane(lane) for at in position))
            )
        operands = [self.read_broadcast(source, position) for source in step.inputs]
        if step.op in ("copy", "joined"):  # Nothing computes with the latter: `write_outputs` stores its words.
            return operands[0]
        if step.op == "cast" and self.as_stored:
            return operands[0]
        if step.op == "where":
            return arithmetic.where(*operands)
        if step.op == "quantize":
            return quantizing.quantized(self, operands[0], step)
        if step.op == "cast" and scalar == "float" and quantizing.are_packed(self, operands[0]):
            return quantizing.floats_of(self, operands[0])
        if step.op == "cast":
            return arithmetic.cast(operands[0], scalar, step.dtype == "bool")
        if step.op == "bitcast":
            return arithmetic.bitcast(operands[0], scalar)
        if step.op == "not" and step.dtype == "bool":
            return self.apply("xor", operands[0], literal(1, scalar))
        if self.writer.target.narrow_library and arithmetic.calls_library(
            step.op, operands[0].scalar, self.writer.target
        ):
            return self._in_fours(step.op, operands)
        return arithmetic.apply(step.op, operands, self.writer.target, _is_number(self.steps[step.inputs[-1]]))

    def _unpacked(self, number: int, step: Step, position: Position) -> Value:
        layout = self.writer.layouts[number]
        order = -1 if step.attr("transposed") else 1
        k, column = reshaped(position, step.shape, (layout.format.depth, layout.format.columns)[::order])[::order]
        return self.named(layout.read(self, self.writer.input(number), k, column))

    def _row_sum(self, step: Step, position: Position) -> Value:
        """The slow way, for a template that does not make it itself (`row_sums.py`)."""
        scope, total, k = self.inner(1), self.writer.fresh_name("v"), self.writer.fresh_name("k")
        depth = self.steps[step.inputs[0]].shape[-1]
        term = scope.read(step.inputs[0], (*position[:-1], variable(k, depth)))
        loop = f"for (int {k} = 0; {k} < {depth}; {k}++) {{\n{scope}\n{total} += {term};\n}}"
        self.lines += [f"float {total} = 0;", loop]
        return Value(total, "float")

    def _in_fours(self, op: str, operands: list[Value]) -> Value:
        lanes = max(each.lanes for each in operands)
        if lanes <= 4:
            return self.apply(op, *operands)
        whole = [self.named(each.spread(lanes)) for each in operands]
        halves = ([Value(f"{each}.{half}", each.scalar, lanes // 2) for each in whole] for half in ("lo", "hi"))
        low, high = (self._in_fours(op, each) for each in halves)
        return whole[0]._replace(text=f"({whole[0].type})({low}, {high})")

    def apply(self, op: str, *operands: Value) -> Value:
        return arithmetic.apply(op, operands, self.writer.target)

    def total(self, values: Iterable[Value], combiner: str = "sum") -> Value:
        op = arithmetic.COMBINING[combiner]
        return functools.reduce(lambda a, b: self.named(self.apply(op, a, b)), values)

    def settle(self, position: Position, seeds: Mapping[int, Position] | None = None) -> None:
        """Works out where each member is when the anchor is at `position`, following reshapes and transposes."""
        homes = {self.writer.computation.anchor: position, **(seeds or {})}
        for number, step in enumerate(self.steps):
            if step.member and number not in homes:
                moves = step.op in ("reshape", "transpose")
                source = next(each for each in step.inputs if each in homes and (moves or self._fills(each, step)))
                homes[number] = homes[source]
                if step.op == "reshape":
                    homes[number] = reshaped(homes[source], self.steps[source].shape, step.shape)
                elif step.op == "transpose":
                    homes[number] = tuple(homes[source][axis] for axis in step.attr("order"))
        self.homes = homes

    def _fills(self, source: int, step: Step) -> bool:
        return self.steps[source].shape == step.shape

    def write_outputs(self, wanted: Callable[[int], bool] = lambda number: True) -> None:
        """Computes and stores the outputs, each at its home or where its moves take it from there."""
        for number, _ in self.writer.computation.outputs:
            if not wanted(number):
                continue
            step, home, memory = self.steps[number], self.homes[number], self.writer.output(number)
            if step.op == "joined":
                for at, word in enumerate(step.inputs):
                    self.store(memory.words(), flatten(home, step.shape) * 2 + at, self.read_broadcast(word, home))
            elif moves := dict(step.attrs).get("moves"):
                store_moved(self, memory, moves, step.shape, home, self.read(number, home))
            else:
                self.store(memory, flatten(home, step.shape), self.read(number, home))

    def finish(self, position: Position, value: Value | None = None) -> Scope:
        """The fused tail of a kernel: all that follows from the anchor's value at one position."""
        self.settle(position)
        if value is not None:
            self.define(self.writer.computation.anchor, self.named(value))
        self.write_outputs()
        return self


def _is_number(step: Step) -> bool:
    value = step.attr("value") if step.op == "literal" else None
    return value is not None and is_fixed(value) and value == value
