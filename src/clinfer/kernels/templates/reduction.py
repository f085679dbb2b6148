"""Any number of reductions over the same axes, with the arithmetic between and after them: softmax, norms, argmax."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from clinfer.graph.operators.reduction import identity
from clinfer.kernels.arithmetic import COMBINING
from clinfer.kernels.computation import Computation
from clinfer.kernels.index import LANE, ZERO, Index, Position, flatten, unflatten, variable, vector
from clinfer.kernels.inner_sums import inner_sums, local_bytes, write_inner_sums
from clinfer.kernels.loops import items_wanted
from clinfer.kernels.schedule import Schedule, power_of_two_within, powers_of_two
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, divides, is_fixed, product, typical, widest
from clinfer.kernels.sub_groups import can_shuffle, combine_in_reach, reach
from clinfer.kernels.templates.map import MOST_OVERHANG, innermost
from clinfer.kernels.values import BYTES, COMPUTED_AS, Memory, Value, literal
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

LONG_ROW = 256
"""From here on a CPU keeps two registers of totals, since each addition to one must wait for the last."""
MOST_HELD = 32
"""Elements of a row in one work-item's registers."""
_SPARE_TEAMS = "// Spare teams repeat the last row, as all must reach the barriers."


def neutral(combiner: str, dtype: str) -> Value:
    return literal(identity(combiner, np.dtype(dtype)), COMPUTED_AS[dtype])


def across_lanes(scope: Scope, value: Value, combiner: str) -> Value:
    while value.lanes > 1:
        halves = (scope.named(Value(f"{value}.{half}", value.scalar, value.lanes // 2)) for half in ("lo", "hi"))
        value = scope.total(halves, combiner)
    return value


def _looks_up_and_divides(computation: Computation) -> bool:
    """As the norm of embeddings does. Without `fma`, an exact division takes about ten registers a lane."""
    return {"gather", "div"} <= {step.op for step in computation.steps}


class _Rows:
    """The reduced tensor as rows of elements that are combined. Vectors lie along whichever is innermost."""

    def __init__(self, computation: Computation) -> None:
        self.shape, self.axes = computation.operands[0].shape, computation.main.attr("axes")
        self.count = computation.main.size
        self.reduced = [self.shape[axis] for axis in self.axes]
        self.length = product(self.reduced)
        self.along = max((axis for axis, n in enumerate(self.shape) if n != 1), default=-1) in self.axes

    def position(self, row: Position, element: Index) -> Position:
        inner = dict(zip(self.axes, unflatten(element, self.reduced), strict=True))
        return tuple(inner.get(axis, at) for axis, at in enumerate(row))


@dataclass(frozen=True)
class Reduction(Schedule):
    """The schedule of a reduction.

    `team` work-items share a row, a work-group has `teams` of them, and each team takes `run` rows in turn.

    If the row is `held`, it is read once and stays in registers.
    """

    name = "reduction"
    switches = ("held",)
    lanes: int
    team: int
    teams: int
    run: int
    held: int = 0

    @property
    def items(self) -> int:
        return self.team * self.teams

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        rows = _Rows(computation)
        count, length = typical(rows.count), typical(rows.length)
        lanes = widest(innermost(rows.shape), target.lanes)
        if target.cpu:
            if rows.along and lanes < 8:
                lanes = power_of_two_within(length // 2 + 1, 1, target.lanes)
            if rows.along and lanes == target.lanes and length >= LONG_ROW:
                lanes = min(2 * lanes, 16)
            vectors = count if rows.along else count // lanes
            items = items_wanted(rows.count, target.compute_units, 8)
            return cls(lanes, 1, 1, max(vectors // items, 8192 // length, 1))
        if inner_sums(computation):
            return cls._after_inner_sums(computation, target, lanes)
        most = min(target.max_group_size, 256)
        if not target.fast_local_memory:
            if target.mobile.registers < 64 and _looks_up_and_divides(computation) and not target.fused_multiply_add:
                lanes = min(lanes, 2)
            # Barriers are dear, so a row is shared only as far as it takes to keep the GPU busy.
            items, vectors = min(target.mobile.group, most), count if rows.along else count // lanes
            wanted = 2 * target.mobile.resident * target.compute_units // max(vectors, 1)
            team = power_of_two_within(min(wanted, length // (4 * lanes if rows.along else 8)), 1, items)
            return cls(lanes, team, items // team, 1)
        if rows.along and not target.core.tile_registers:
            wide = widest(innermost(rows.shape), 8) if computation.is_half(computation.main.inputs[0]) else lanes
            # Many rows are each left to one warp, which needs no barrier, if its registers can hold them.
            vectors = length // wide
            limit = most if count < 4 * target.compute_units else min(max(32, -(-length // MOST_HELD)), most)
            team = power_of_two_within(min(vectors, limit), 1, most)
            if (held := cls(wide, team, max(min(128, most) // team, 1), 1, 1)).fits(computation, target):
                return held
        if rows.along:
            team = power_of_two_within(length // lanes, 1, most if count < 16 * target.compute_units else min(32, most))
            return cls(lanes, team, max(min(128, most) // team, 1), 1)
        team = power_of_two_within(min(length // 4, 1024 * target.compute_units * lanes // count), 1, most // 8 or 1)
        return cls(lanes, team, max(min(128, most) // team, min(8, most // team)), 1)

    @classmethod
    def _after_inner_sums(cls, computation: Computation, target: Target, lanes: int) -> Self:
        """Each work-group repeats those, so there are large ones, and no more than can run at once."""
        batch, _, columns = map(typical, computation.main.shape)
        sizes = powers_of_two(1, min(target.max_group_size, 512))[::-1]
        items = next(each for each in sizes if cls(lanes, each, 1, 1).fits(computation, target))
        teams = powers_of_two(1, max(min(items // 4, _Rows(computation).length // 4), 1))[::-1]
        few = (each for each in teams if batch * blocks(columns // lanes, items // each) <= target.compute_units)
        team = next(few, 1)
        return cls(lanes, team, items // team, 1)

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        lanes = powers_of_two(1, 16 if target.cpu else target.lanes)
        if target.cpu:
            return {"lanes": lanes, "run": powers_of_two(1, typical(computation.main.size))}
        return {"team": powers_of_two(1, 1024), "teams": powers_of_two(1, 256), "lanes": lanes, "held": (0, 1)}

    def fits(self, computation: Computation, target: Target) -> bool:
        rows, items = _Rows(computation), self.team * self.teams
        whole = rows.along and is_fixed(rows.length) and divides(self.lanes, rows.length)
        inner = local_bytes(computation, items)
        totals = sum(BYTES[COMPUTED_AS[x.dtype]] for x in computation.steps if x.op == "reduce" and x.member)
        return (
            self.lanes in (1, 2, 4, 8, 16)
            and (not self.held or (whole and 0 < rows.length <= MOST_HELD * self.team and not target.cpu))
            and self.team.bit_count() == 1
            and (self.team == 1 or self.run == 1)
            and (self.teams == 1 or self.teams * self.run <= MOST_OVERHANG)
            and items <= target.max_group_size
            and (self.team > 1) * items * totals * (1 if rows.along else self.lanes) + inner <= target.local_memory
            and (self.run == 1 or not inner)
        )

    def write(self, kernel: KernelWriter) -> KernelCode:
        return _ReductionKernel(self, kernel).write()


class _ReductionKernel:
    """The writer of one `Reduction` kernel."""

    def __init__(self, schedule: Reduction, kernel: KernelWriter) -> None:
        self.schedule, self.kernel, self.steps = schedule, kernel, kernel.computation.steps
        self.rows = _Rows(kernel.computation)
        self.row_lanes = 1 if self.rows.along else widest(innermost(self.rows.shape), schedule.lanes)
        self.count = self.rows.count // self.row_lanes
        self.outer = kernel.scope(self.row_lanes)
        self.row = unflatten(vector("row", self.count, self.row_lanes), kernel.computation.main.shape)
        self.kept: tuple[int, int] | None = None
        """A costly step, and the output in whose memory it waits between the loops over a row."""
        self.turns: list[tuple[Scope, list[str], Position]] = []
        """For each vector of a held row: the scope that knows it, the conditions that it exists, and its place."""

    def write(self) -> KernelCode:
        team, teams, run = self.schedule.team, self.schedule.teams, self.schedule.run
        before, wanted, groups = self._deal()
        for number, step in enumerate(self.steps):
            if step.op == "reduce" and step.member:
                self._reduce(number)
            elif step.member and self._per_row(number):
                self._settle(self.outer, ZERO)
                self.outer.read(number, self.row)
        self._settle(self.outer, ZERO)
        once = self.outer.inner()
        once.write_outputs(self._per_row)
        stores = f"if (member == 0) {{\n{once}\n}}" if once.lines else ""
        if not all(self._per_row(number) for number, _ in self.kernel.computation.outputs):
            stores += "\n" + self._over_row(lambda scope, _: scope.write_outputs(lambda each: not self._per_row(each)))
        member = f"item % {team}" if self.rows.along else f"item / {teams}"
        body = f"""
            const int item = get_local_id(0), member = {member};
            {before}
            for (int turn = 0; turn < {run}; turn++) {{
                const int wanted = {wanted};
                {_SPARE_TEAMS if team > 1 else f"if (wanted >= {self.count}) return;"}
                const int row = wanted < {self.count} ? wanted : {self.count - 1};
                {self.outer}
                if (wanted < {self.count}) {{
                    {stores}
                }}
            }}"""
        return self.kernel.finish(body, groups, team * teams)

    def _deal(self) -> tuple[str, str, int]:
        """What comes before the rows, a team's row in each turn, and the count of work-groups."""
        team, teams, run = self.schedule.team, self.schedule.teams, self.schedule.run
        which = f"item / {team}" if self.rows.along else f"item % {teams}"
        if not inner_sums(self.kernel.computation):
            return "", f"(get_group_id(0) * {teams} + {which}) * {run} + turn", blocks(self.count, teams * run)
        batch, _, columns = self.kernel.computation.main.shape
        each = columns // self.row_lanes
        parts = blocks(each, teams)
        before = f"""
            const int group = get_group_id(0), image = group / {parts}, own = group % {parts} * {teams} + {which};
            {write_inner_sums(self.outer, variable("image", batch), team * teams)}"""
        return before, f"own < {each} ? image * {each} + own : {self.count}", batch * parts

    def _per_row(self, number: int) -> bool:
        return self.steps[number].size == self.rows.count

    def _settle(self, scope: Scope, element: Index) -> Position:
        position = self.rows.position(self.row, element)
        seeds = {}
        for number, step in enumerate(self.steps):
            members = [source for source in step.inputs if self.steps[source].member]
            if step.op == "reduce":
                seeds[number] = self.row
            elif step.member and not self._per_row(number) and all(map(self._per_row, members)):
                seeds[number] = position
        scope.settle(self.row, seeds)
        return position

    def _over_held(self, body: Callable[[Scope, Position], object], needed: int | None) -> str:
        """Each vector is written out, and the step that is `needed` stays known for the later visits."""
        lanes, team = self.schedule.lanes, self.schedule.team
        whole = self.rows.length // lanes
        for first in () if self.turns else range(0, whole, team):
            scope = self.outer.inner(lanes)
            tests, at = scope.checked(variable("member", team) + first, whole)
            self.turns.append((scope, tests, self._settle(scope, at * lanes + variable(LANE, lanes))))
            # With registers to spare, a norm's scale and shift are on their way together with the row.
            for number, step in enumerate(self.steps if whole <= team else ()):
                for source in step.inputs if step.member and step.op in ("mul", "add") else ():
                    if self.steps[source].op == "weights":
                        scope.read_broadcast(source, scope.homes[number])
        reads, visits = [], []
        for scope, tests, position in self.turns:
            if needed is not None:
                scope.read(needed, position)
            reads += scope.lines
            scope.lines = []
            body(visit := scope.inner(), position)
            visits.append(f"if ({' && '.join(tests) or 1}) {{\n{visit}\n}}")
        return "\n".join(reads + visits)

    def _over_row(self, body: Callable[[Scope, Position], object], needed: int | None = None) -> str:
        """Loops in which the team visits each element of its row once."""
        if self.schedule.held:
            return self._over_held(body, needed)
        length, team = self.rows.length, self.schedule.team
        lanes = self.schedule.lanes if self.rows.along else 1
        whole, loops, target = length // lanes, [], self.kernel.target
        overlapping = "#pragma unroll 4\n" * (target.async_copies and not self.rows.along)
        spans = [(lanes, "member", whole)] * (whole != 0)
        spans += [(1, f"{whole * lanes} + member", length)] * (not divides(lanes, length))
        for width, start, stop in spans:
            scope = self.outer.inner(width * self.row_lanes)
            position = self._settle(scope, vector("at", stop, width) if width > 1 else variable("at", stop))
            if self.kept:
                scope.define(self.kept[0], scope.load(*self._place(scope, self.kept[1])))
            body(scope, position)
            loops.append(f"{overlapping}for (int at = {start}; at < {stop}; at += {team}) {{\n{scope}\n}}")
        return "\n".join(loops)

    def _place(self, scope: Scope, output: int) -> tuple[Memory, Index]:
        return self.kernel.output(output), flatten(scope.homes[output], self.steps[output].shape)

    def _room_for(self, number: int) -> int | None:
        """An output that can hold a step until its own values come, if the step is a softmax's costly powers."""
        step, alone = self.steps[number], self.kernel.target.cpu and self.schedule.team == 1
        if not alone or self.kept or not step.member or step.op != "exp" or self._per_row(number):
            return None
        outputs = self.kernel.computation.outputs
        return next(
            (each for each, stored in outputs if stored == step.dtype == "float32" and not self._per_row(each)), None
        )

    def _reduce(self, number: int) -> None:
        step, outer = self.steps[number], self.outer
        combiner = step.attr("combiner")
        start = neutral(combiner, step.dtype)
        totals: dict[int, Value] = {}
        room = self._room_for(step.inputs[0])

        def add(scope: Scope, position: Position) -> None:
            total = totals.setdefault(scope.lanes, Value(self.kernel.fresh_name(combiner), start.scalar, scope.lanes))
            element = scope.read(step.inputs[0], position)
            scope.lines.append(f"{total} = {scope.apply(COMBINING[combiner], total, element)};")
            if room is not None:
                scope.store(*self._place(scope, room), element)

        loops = self._over_row(add, step.inputs[0])
        if room is not None:
            self.kept = step.inputs[0], room
        outer.lines += [f"{total.type} {total} = {start};" for total in totals.values()] + [loops]
        parts = [across_lanes(outer, each, combiner) if self.rows.along else each for each in totals.values()]
        total = outer.total(parts, combiner)
        outer.define(number, self._across_team(total, combiner) if self.schedule.team > 1 else total)

    def _across_team(self, value: Value, combiner: str) -> Value:
        team, teams = self.schedule.team, self.schedule.teams
        shared, apart = self.kernel.fresh_name("shared"), 1 if self.rows.along else teams
        self.kernel.share(value.scalar, shared, team * teams, lanes=value.lanes)
        if can_shuffle(self.kernel.target, value.scalar) and apart.bit_count() == 1:
            return self._by_shuffles(value, combiner, shared, apart)
        mine, other = (value._replace(text=f"{shared}[{at}]") for at in ("item", f"item + gap * {apart}"))
        self.outer.lines.append(f"""
            {mine} = {value};
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int gap = {team // 2}; gap > 0; gap /= 2) {{
                if (member < gap) {mine} = {self.outer.apply(COMBINING[combiner], mine, other)};
                barrier(CLK_LOCAL_MEM_FENCE);
            }}""")
        return self.outer.named(value._replace(text=f"{shared}[item - member * {apart}]"))

    def _by_shuffles(self, value: Value, combiner: str, shared: str, apart: int) -> Value:
        """A team within one sub-group meets at no barrier, and a larger one at one."""
        team, total = self.schedule.team, value._replace(text=self.kernel.fresh_name("total"))
        near, first = reach(team, apart), f"item - member * {apart}"
        self.outer.lines.append(f"""
            {value.type} {total} = {value};
            {combine_in_reach(self.kernel.target, total, combiner, team, apart)}
            if ({near} < {team}) {{
                {shared}[item] = {total};
                barrier(CLK_LOCAL_MEM_FENCE);
                {total} = {shared}[{first}];
                for (int other = {near}; other < {team}; other += {near}) {{
                    const {value.type} theirs = {shared}[{first} + other * {apart}];
                    {total} = {self.outer.apply(COMBINING[combiner], total, value._replace(text="theirs"))};
                }}
            }}""")
        return total
