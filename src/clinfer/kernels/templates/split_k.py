"""A row by packed weights on a GPU. The weights are read once, so the kernel's job is to keep memory busy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.hoisting import hidden
from clinfer.kernels.index import LANE, ZERO, Index, variable
from clinfer.kernels.layouts import layout_for
from clinfer.kernels.loops import unrolled
from clinfer.kernels.row_product import RowProduct
from clinfer.kernels.schedule import Schedule, powers_of_two
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, widest
from clinfer.kernels.sub_groups import can_shuffle, combine_in_reach, reach
from clinfer.kernels.unpacking import Unpacker
from clinfer.kernels.values import Memory, Value, lanes_of, literal, pairwise_sum, vector_type
from clinfer.kernels.writer import BARRIER, WARP, WEIGHTS_ONLY_ABOVE, KernelCode, KernelWriter
from clinfer.targets.target import Target

IN_FLIGHT = 6
"""The vectors that a work-item has on their way, by default."""


@dataclass(frozen=True)
class SplitK(Schedule):
    """The schedule of a row's product on a GPU.

    A work-group takes one row and `across` vectors of columns, and cuts the depth into `slices`. A work-item sums one
    slice of one vector, and loads `ahead` of its arithmetic by so many vectors. If the row is `staged`, it is computed
    once into local memory.
    """

    name = "split-k"
    switches = ("staged",)
    across: int
    slices: int
    ahead: int
    staged: int

    @property
    def items(self) -> int:
        """Enough for each to finish one column."""
        wanted = self.across * max(self.slices, 8)
        return wanted if wanted < WARP else blocks(wanted, WARP) * WARP

    @property
    def needs_occupancy(self) -> bool:
        return False

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        product = RowProduct(computation)
        unpacker, most = _unpacker(product, target), min(target.max_group_size, target.local_memory // 128, 512)
        most = most if target.fast_local_memory else min(most, 128)
        # Work-groups of 512 fill a compute unit alone.
        share = blocks(unpacker.vectors, target.compute_units * (512 // most))
        rounds = blocks(share, max(most // 8, 1))
        across = blocks(share, rounds)
        across = min(across + -across % (4 if across > 8 else 2), max(most // 8, 1))
        turns = blocks(unpacker.lines, max(most // across, 1))
        slices = blocks(unpacker.lines, turns)
        slices = min(slices + -slices % 4, max(most // across, 1))
        ahead = min(turns, target.core.affordable(IN_FLIGHT * (1 + (not product.format.bits))) // len(product.products))
        ahead = ahead if target.fast_local_memory else min(ahead, max(target.mobile.registers // 48, 1))
        staged = cls(across, slices, ahead, 1)
        return staged if target.fast_local_memory and staged.fits(computation, target) else replace(staged, staged=0)

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        sides = {"across": powers_of_two(1, 64), "slices": powers_of_two(1, 256)}
        return {**sides, "ahead": (1, 2, 3, 4, 6, 8), "staged": (0, 1)}

    def fits(self, computation: Computation, target: Target) -> bool:
        product = RowProduct(computation)
        unpacker = _unpacker(product, target)
        sums = len(product.products) * (self.slices * self.across * unpacker.lanes + self.items)
        row = self.staged * blocks(unpacker.lines, self.slices) * self.slices * unpacker.deep
        # A chain keeps a little for itself, and arrays are padded.
        room = target.local_memory - 1024 - target.chains * (9 << 10)
        return self.items <= target.max_group_size and 4 * (sums + row + self.items) <= room and self.ahead <= 16

    def write(self, kernel: KernelWriter) -> KernelCode:
        return _Writer(self, kernel).code()


def _unpacker(product: RowProduct, target: Target) -> Unpacker:
    return Unpacker(layout_for(product.format, target))


class _Writer:
    """The writer of one kernel. Every load that need not wait for another is asked for before the first barrier."""

    def __init__(self, schedule: SplitK, kernel: KernelWriter) -> None:
        self.schedule, self.kernel, self.items = schedule, kernel, schedule.items
        self.product = product = RowProduct(kernel.computation)
        self.unpacker = unpacker = _unpacker(product, kernel.target)
        self.matrices = range(len(product.products))
        self.width = schedule.across * unpacker.lanes
        self.turns = blocks(unpacker.lines, schedule.slices)
        self.ahead = min(schedule.ahead, self.turns)
        self.shares = blocks(unpacker.vectors, schedule.across)
        self.row = variable("row", product.rows)
        self.outer = kernel.scope()
        self.together = math.gcd(schedule.across, unpacker.layout.width // unpacker.lanes)
        """The neighbouring work-items that read neighbouring vectors of one slice."""
        self.shuffles = can_shuffle(kernel.target)
        """Whether sub-groups do the first step of each sum over work-items, which saves a barrier."""

    def code(self) -> KernelCode:
        schedule, product, outer = self.schedule, self.product, self.outer
        slices, together = schedule.slices, self.together
        column = variable("share", self.shares) * self.width + variable("item", self.items) % self.width
        safe_column = outer.clamped(column, product.columns)
        product.read_for_tail(outer, self.row, safe_column)
        start, stream = self._stream_start(), []
        late = [each for each in product.statistics[-1:] if each not in product.early]
        for number in product.statistics[: len(product.statistics) - len(late)]:
            stream += [self._over_row([number], stage=False), BARRIER]
            # Either way, a barrier stands between the last read of the terms and the next pass.
            defining = self._define_statistic(number)
            stream += [defining, BARRIER] if self.shuffles else [self._fold_statistic(), BARRIER, defining]
        stream += [self._over_row(late, bool(schedule.staged)), BARRIER * schedule.staged, self._stream()]
        if product.statistics:
            self.kernel.share("float", "terms", self.items)
        if self.shuffles:
            fold, (last, totals) = "", self._gather_sums()
        else:
            if product.statistics:
                self.kernel.share("float", "folded_terms", 16)
            last, (fold, totals) = "", self._fold_sums()
            fold = "\n".join([fold, self._fold_statistic() * bool(late), BARRIER])
        last = "\n".join([last, *map(self._define_statistic, late)])
        body = f"""
            const int item = get_local_id(0), group = get_group_id(0);
            const int row = group % {product.rows}, share = group / {product.rows};
            const int slice = (uint)item / {together} % {slices};
            const int place = (uint)item / {together * slices} * {together} + (uint)item % {together};
            {start}
            {WEIGHTS_ONLY_ABOVE}
            {outer}
            {chr(10).join(stream)}
            {fold}
            if (item < {self.width} && {column} < {product.columns}) {{
                {last}
                {product.finish(outer.inner(), self.row, safe_column, totals)}
            }}"""
        return self.kernel.finish(body, product.rows * self.shares, self.items)

    def _over_row(self, statistics: Sequence[int], stage: bool) -> str:
        """One pass of the work-group over the row, which may sum a statistic's terms and stage the left operand."""
        if not statistics and not stage:
            return ""
        product, padded = self.product, self.turns * self.schedule.slices * self.unpacker.deep
        lanes = widest(math.gcd(product.depth, padded), 8 if product.depth >= 8 * self.items else 4)
        count = (padded if stage else product.depth) // lanes
        scope, turns = self.outer.inner(lanes), blocks(count, self.items)
        at = variable("turn", turns) * self.items + variable("item", self.items)
        tests, k = scope.checked(at * lanes + variable(LANE, lanes), product.depth)
        for number in statistics:
            term = scope.either(tests, product.summand(scope, number, self.row, k).spread(lanes), product.zero)
            scope.lines.append(f"term += {' + '.join(lanes_of(scope.named(term)))};")
        if stage:
            self.kernel.share("float", "left", padded)
            value = scope.either(tests, product.left(scope, ZERO, self.row, k).spread(lanes), product.zero)
            store = Memory("left", "float", "__local").store(str(at * lanes), value, aligned=True)
            scope.lines.append(f"if ({at} < {count}) {store}")
        team = math.gcd(self.items, WARP)
        shuffle = combine_in_reach(self.kernel.target, Value("term", "float"), "sum", team) * self.shuffles
        return f"""{{
            {"float term = 0;" * bool(statistics)}
            #pragma unroll {min(turns, 4)}
            for (int turn = 0; turn < {turns}; turn++) {{
                {scope}
            }}
            {shuffle * bool(statistics)}
            {"terms[item] = term;" * bool(statistics)}
        }}"""

    def _fold_statistic(self) -> str:
        count = math.gcd(self.items, 16)
        return f"""
            if (item >= {self.items - count}) {{
                float sum = 0;
                {unrolled("each", self.items // count)} sum += terms[item - each * {count}];
                folded_terms[item - {self.items - count}] = sum;
            }}"""

    def _define_statistic(self, number: int) -> str:
        self.outer.define(number, Value(f"statistic{number}", "float"))
        if self.shuffles:
            near = reach(math.gcd(self.items, WARP))
            return f"""
                float statistic{number} = 0;
                for (int other = 0; other < {self.items}; other += {near}) statistic{number} += terms[other];"""
        parts = [f"folded_terms[{at}]" for at in range(math.gcd(self.items, 16))]
        return f"const float statistic{number} = {pairwise_sum(parts)};"

    def _fetch(self, turn: Index) -> tuple[str, list[list[Value]]]:
        """The statements that fill the `slot` of the ring, and each matrix's values in it."""
        schedule, scope, held = self.schedule, self.kernel.scope(), []
        line = turn * schedule.slices + variable("slice", schedule.slices)
        places = blocks(self.items, schedule.slices) + 4
        column = variable("share", self.shares) * schedule.across + variable("place", places)
        for which, number in enumerate(self.product.weights):
            fetched = self.unpacker.fetch(scope, self.kernel.input(number), line, column)
            held.append([each._replace(text=f"ring{which}_{at}[slot]") for at, each in enumerate(fetched)])
            scope.lines += [f"{target} = {value};" for target, value in zip(held[-1], fetched, strict=True)]
        return str(scope), held

    def _stream_start(self) -> str:
        fill, held = self._fetch(variable("slot", self.ahead))
        rings = [f"{each.type} {each.text.replace('slot', str(self.ahead))};" for values in held for each in values]
        return "\n".join([*rings, f"{unrolled('slot', self.ahead)} {{\n{fill}\n}}"])

    def _left(self, scope: Scope, line: Index) -> list[str]:
        """The row's elements for one line of the weights."""
        deep, product, elements = self.unpacker.deep, self.product, []
        lanes = widest(deep if self.schedule.staged else math.gcd(deep, product.depth), 4)
        for first in range(0, deep, lanes):
            inner, k = scope.inner(lanes), line * deep + first + variable(LANE, lanes)
            inner.lines = scope.lines
            if self.schedule.staged:
                value = inner.load(Memory("left", "float", "__local"), k)
            else:
                tests, k = inner.checked(k, product.depth)
                value = inner.either(tests, product.left(inner, ZERO, self.row, k).spread(lanes), product.zero)
            elements += lanes_of(inner.named(value))
        return elements

    def _stream(self) -> str:
        schedule, unpacker, turns, ahead = self.schedule, self.unpacker, self.turns, self.ahead
        laps = blocks(turns, ahead)
        turn = variable("lap", laps) * ahead + variable("slot", ahead)
        refill, held = self._fetch(variable("next", turns))
        scope, kind = self.outer.inner(unpacker.lanes), vector_type("float", unpacker.lanes)
        left = self._left(scope, variable("turn", turns) * schedule.slices + variable("slice", schedule.slices))
        for which, fetched in enumerate(held):
            # A branch that is always taken keeps the compiler from unpacking two matrices at once.
            apart = which + 1 < len(held) and self.kernel.target.mobile.registers < 64
            scope.lines += ["if (get_group_id(1) == 0) {"] * apart
            terms: list[str] = []
            for slot, x in enumerate(left):
                terms.append(f"{x} * {unpacker.centred(scope, fetched, slot)}")
                if not self.kernel.target.addressable_registers:  # Or all the line's weights are unpacked first.
                    terms = [scope.named(Value(" + ".join(terms), "float", unpacker.lanes)).text]
            if zero := unpacker.zero(scope, fetched):
                terms.append(f"-({pairwise_sum(left)}) * {zero}")
            scale = unpacker.scale(scope, fetched) or literal(1, "float")
            scope.lines.append(f"total{which} += ({' + '.join(terms)}) * {scale};" + "\n}" * apart)
        deposits = (f"sums[{which}][slice * {schedule.across} + place] = total{which};" for which in self.matrices)
        totals = [Value(f"total{which}", "float", unpacker.lanes) for which in self.matrices] * self.shuffles
        shuffles = (combine_in_reach(self.kernel.target, each, "sum", *self._neighbouring_slices) for each in totals)
        self.kernel.share("float", "sums", len(held), schedule.slices * schedule.across, lanes=unpacker.lanes)
        return f"""
            {kind} {", ".join(f"total{which} = 0" for which in self.matrices)};
            if (place < {schedule.across}) {{
                #pragma unroll 1
                for (int lap = 0; lap < {laps if self.kernel.target.fast_local_memory else hidden(laps)}; lap++) {{
                    {unrolled("slot", ahead)} {{
                        const int turn = {turn}, next = turn + {ahead};
                        if ({f"turn < {turns}" if turns % ahead else 1}) {{
                            {scope}
                        }}
                        if ({f"next < {turns}" if turns > ahead else 0}) {{
                            {refill}
                        }}
                    }}
                }}
            }}
            {"".join(shuffles)}
            if (place < {schedule.across}) {{
                {" ".join(deposits)}
            }}
            {BARRIER}"""

    @property
    def _neighbouring_slices(self) -> tuple[int, int]:
        """How many slices shuffles may add, and how far apart their work-items are."""
        return math.gcd(self.schedule.slices, WARP), self.together

    def _gather_sums(self) -> tuple[str, list[Value]]:
        """What shuffles have left to add, and each matrix's total."""
        totals = [Value(f"gathered{which}", "float") for which in self.matrices]
        adding = (f"{x} += ((__local float*)sums[{at}])[other * {self.width} + item];" for at, x in enumerate(totals))
        gather = f"""
            float {", ".join(f"{each} = 0" for each in totals)};
            for (int other = 0; other < {self.schedule.slices}; other += {reach(*self._neighbouring_slices)}) {{
                {" ".join(adding)}
            }}"""
        return gather, totals

    def _fold_sums(self) -> tuple[str, list[Value]]:
        """The slices are added in two steps. Gives the first, and each matrix's total from the second."""
        width, slices = self.width, self.schedule.slices
        parts = min(self.items // width, math.isqrt(slices))
        self.kernel.share("float", "folded", len(self.matrices), parts * width)
        fold = f"""
            if (item < {parts * width}) {{
                {unrolled("which", len(self.matrices))} {{
                    float sum = 0;
                    {unrolled("each", blocks(slices, parts))} {{
                        const int at = each * {parts * width} + item;
                        if (at < {slices * width}) sum += ((__local float*)sums[which])[at];
                    }}
                    folded[which][item] = sum;
                }}
            }}"""
        totals = ([f"folded[{which}][{part * width} + item]" for part in range(parts)] for which in self.matrices)
        return fold, [Value(pairwise_sum(each), "float") for each in totals]
