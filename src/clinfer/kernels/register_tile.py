"""The innermost loop of a contraction on a CPU."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from clinfer.kernels.dot_products import Dot, widening_product
from clinfer.kernels.layouts import load_weights
from clinfer.kernels.prefetch import per_line, prefetch
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.values import Memory, Value, is_float, vector_type
from clinfer.kernels.writer import KernelWriter
from clinfer.targets.target import Target

UNROLLED_STEPS = 10
LONG_STEP = 21
"""Sums. With AVX-512 a step of so many hides its loop's own instructions, so unrolling would only cost compile time."""


class Tile(NamedTuple):
    """The sums that stay in registers: `rows` × `vectors` of `lanes`."""

    lanes: int
    rows: int
    vectors: int

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def step_cycles(self, target: Target) -> float:
        """For one k. Eight sums are needed to hide the latency."""
        loading = (self.rows + self.vectors) * (0.6 if target.lanes == 16 else 1.4)
        share = 1 if self.lanes == target.lanes else 0.6 if target.halved_units else 0.98
        multiplying = max(self.rows * self.vectors * share, 6, loading)
        return multiplying + 0.1 * (self.rows + 2 * self.vectors) + 0.3


@dataclass(frozen=True)
class RegisterTiled(Schedule):
    """A schedule that begins with its register tile, and has one work-item to a group."""

    lanes: int
    rows: int
    vectors: int

    @property
    def items(self) -> int:
        return 1

    @property
    def tile(self) -> Tile:
        return Tile(self.lanes, self.rows, self.vectors)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


def tiles_for(rows: int, target: Target, dot: Dot) -> list[Tile]:
    """Those that fit the registers, with at most so many rows."""
    # AVX2 needs a register for the products before they are added, and for bytes one more to widen them with.
    registers = (16 if target.lanes == 8 else 32) - {"vpmaddwd": 1, "vpmaddubsw": 2}.get(dot.instruction, 0)
    if target.multiplies_by_lane:
        return _tiles_by_lane(rows, dot)
    return sorted(
        {
            Tile(lanes, min(rows, tall), vectors)
            for lanes in (target.lanes, max(target.lanes // 2, 4))
            for vectors in (1, 2, 3, 4)
            for tall in range(3, min((registers - vectors - 1) // vectors, 16 if vectors == 1 else 14) + 1)
        }
        | {Tile(target.lanes, 1, vectors) for vectors in (4, 8) if rows == 1}  # One row keeps no weights in registers.
    )


def _tiles_by_lane(rows: int, dot: Dot) -> list[Tile]:
    """Each row has a register too, and a compiler needs two more to load ahead."""
    pair, spare = 1 + dot.pairs_rows, 2
    shapes = itertools.product(range(pair, 15, pair), (1, 2, 3, 4))
    fitting = ((tall, wide) for tall, wide in shapes if tall * wide + tall // pair + wide * pair + spare <= 32)
    return sorted({Tile(4, min(rows, tall), wide) for tall, wide in fitting if tall >= min(rows, 3)})


class Walk(NamedTuple):
    """How the left operand is read: its rows are `stride` apart, and its k are `step` apart.

    The count of k is an argument, unless `loops` are given: the count and stride of each, outermost first.
    """

    memory: Memory
    stride: int
    step: int = 1
    loops: tuple[tuple[int, int], ...] = ()
    unit: int = 1
    """Of a count that is an argument, what it is always a multiple of."""


def register_tile(
    kernel: KernelWriter,
    scalar: str,
    tile: Tile,
    left: Walk,
    weights: Memory,
    dot: Dot,
    prefetched: int = 0,
    paced: bool = False,
    depth: int = 0,
    resumes: bool = False,
    held: bool = False,
) -> str:
    """Defines a function that puts left × right into a tile, and gives its name.

    It is kept out of line, or the compiler would give its registers to the constants of the fused arithmetic around it.
    But if the tile is `held`, it is a private array, and the function is inlined so that the array can be registers.
    At each k it prefetches `prefetched` more elements of the weights, from `ahead` on; if `paced`, a last argument says
    how many, up to that.

    If it `resumes`, it adds to the tile unless its argument `fresh` is set. `depth` is that argument's value, if known.
    Both only spare the compiler work, as does writing out each register's statements in place of loops over arrays.
    """
    (_, rows, vectors), kind, taken = tile, vector_type(scalar, tile.lanes), dot.taken
    layout = "_".join(map(str, (left.stride, left.step, *(number for loop in left.loops for number in loop))))
    spaces = "".join(f"{each.space[1:]}_{each.stored}" for each in (left.memory, weights))
    name = f"tile_{rows}x{vectors}_{kind}{spaces}_by{layout}_{prefetched}_{taken}_{depth}{'_paced' * paced}"
    name += "_resuming" * resumes + "_held" * held
    space = "__private" if held else "__local"
    pace = "pace" if paced else prefetched

    outer, (count, step) = left.loops[:-1], left.loops[-1] if left.loops else (0, left.step)
    at = " + ".join([*(f"a{n} * {gap}" for n, (_, gap) in enumerate(outer)), f"k * {step}"])

    target = kernel.target
    in_vectors = (
        target.multiplies_by_lane and tile.lanes == 4 and step == 1 and dot.left != "int" and not dot.pairs_rows
    )
    steps = 4 if in_vectors and (count or left.unit) % (4 * taken) == 0 else 1
    name, taken = name + "_by_lanes" * (steps > 1), taken * steps
    sums = (
        _in_squares(tile, left, weights, dot)
        if dot.pairs_rows
        else _by_rows(tile, scalar, left, weights, dot, target, steps)
    )
    resume, one_step, keep = map("\n".join, sums[1:])
    prefetches = "\n".join(
        prefetch(weights._replace(name="right"), f"ahead + k * {pace} + {line}", 2)
        for line in range(0, prefetched * taken, per_line(weights))
    )
    is_long = target.multiplies_by_lane or (target.lanes == 16 and rows * vectors >= LONG_STEP)
    whole = 0 < count <= UNROLLED_STEPS * taken and not target.multiplies_by_lane
    loops = f"""
        #pragma {"unroll" if whole else "nounroll" if is_long else "unroll 2"}
        for (long k = 0; k < {count or depth or "depth"}; k += {taken}) {{
            {prefetches}
            {left.memory.space} const {left.memory.stored}* const row = left + {at};
            {one_step}
        }}"""
    if count:
        loops += f"\nright += {math.ceil(count / taken) * taken * tile.width};"
    for number, (times, _) in reversed(list(enumerate(outer))):
        pragma = "unroll" if number and whole and times * count <= UNROLLED_STEPS * 2 else "nounroll"
        loops = f"#pragma {pragma}\nfor (long a{number} = 0; a{number} < {times}; a{number}++) {{\n{loops}\n}}"

    resuming = f"if (!fresh) {{\n{resume}\n}}"
    kernel.functions.append(f"""
        {"static " * held}{kernel.target.attributes}__attribute__(({"always_inline" if held else "noinline"}))
        void {name}(
            {left.memory.space} const {left.memory.stored}* left, {weights.space} const {weights.stored}* right,
            {space} {scalar}* tile, int depth, int fresh, int ahead{", int pace" * paced}
        ) {{
            {space} {kind}* const kept = ({space} {kind}*)tile;
            {chr(10).join(f"{kind} {total} = 0;" for total in sums.names)}
            {resuming * resumes}
            {loops}
            {keep}
        }}""")
    return name


class _Sums(NamedTuple):
    """A tile's registers, and the statements that take them up again, add one step to them, and store them."""

    names: list[str]
    resume: list[str]
    step: list[str]
    keep: list[str]


def _by_rows(tile: Tile, scalar: str, left: Walk, weights: Memory, dot: Dot, target: Target, steps: int) -> _Sums:
    """Each register sums one row by a vector of columns. A row's factors for so many `steps` come in one load."""
    (lanes, rows, vectors), right = tile, weights._replace(name="right")
    widens = dot.instruction == "smlal"
    factors, row = "int" if dot.taken > 1 else "short" if widens else scalar, left.memory._replace(name="row")
    totals = {f"total{i}_{j}": (i, j) for i in range(rows) for j in range(vectors)}

    def weight(line: str, j: int) -> str:
        place = f"{line} + {j * lanes * dot.taken}"
        if dot.taken > 1:
            return f"*({weights.space} const {vector_type('int', lanes)}*)(right + {place})"
        if is_float(scalar):
            return load_weights(right, line, str(j * lanes), lanes, target).converted(scalar).text
        return right.load(place, lanes, True).converted(factors).text

    def product(total: str, i: int, j: int, lane: int) -> str:
        loaded = row.load(str(i * left.stride), dot.taken * steps, aligned=False)
        if widens:
            return widening_product(total, loaded, Value(f"weights{j}", factors, lanes), lane)
        if dot.taken == 1:
            return f"{total} += {f'({loaded}).s{lane}' if steps > 1 else loaded} * weights{j};"
        word = Value(f"as_{vector_type('int', steps)}({loaded})", "int", steps)
        return dot.add(
            Value(total, scalar, lanes), word, Value(f"weights{j}", "int", lanes), lane if steps > 1 else None
        )

    def one_step(lane: int) -> str:
        line = f"(k + {lane * dot.taken}) * {tile.width}" if lane else f"k * {tile.width}"
        loads = ", ".join(f"weights{j} = {weight(line, j)}" for j in range(vectors))
        lines = [f"const {vector_type(factors, lanes)} {loads};", *(product(x, *at, lane) for x, at in totals.items())]
        return "\n".join(["{", *lines, "}"] if steps > 1 else lines)

    kept = {name: f"kept[{at}]" for at, name in enumerate(totals)}
    return _Sums(
        list(totals),
        [f"{name} = {place};" for name, place in kept.items()],
        list(map(one_step, range(steps))),
        [f"{place} = {name};" for name, place in kept.items()],
    )


def _in_squares(tile: Tile, left: Walk, weights: Memory, dot: Dot) -> _Sums:
    """Each register sums two rows by two columns. An odd row is paired with itself."""
    pairs = [(top, min(top + 1, tile.rows - 1)) for top in range(0, tile.rows, 2)]
    row = left.memory._replace(name="row")
    names, resume, step, keep = [], [], [], []
    for top, bottom in pairs:
        halves = (f"as_int2({row.load(str(each * left.stride), dot.taken, aligned=False)})" for each in (top, bottom))
        step.append(f"const int4 rows{top} = (int4)({', '.join(halves)});")
    for j in range(2 * tile.vectors):
        step.append(f"const int4 weights{j} = *({weights.space} const int4*)(right + k * {tile.width} + {16 * j});")
        for top, _ in pairs:
            names.append(f"total{top}_{j}")
            total, two_rows, two_columns = (Value(each, "int", 4) for each in (names[-1], f"rows{top}", f"weights{j}"))
            step.append(dot.add(total, two_rows, two_columns))
    for (top, bottom), j in itertools.product(pairs, range(tile.vectors)):
        (first, second), (upper, lower) = (
            (f"total{top}_{2 * j + n}" for n in (0, 1)),
            (f"kept[{each * tile.vectors + j}]" for each in (top, bottom)),
        )
        resume += [f"{first} = (int4)({upper}.lo, {lower}.lo);", f"{second} = (int4)({upper}.hi, {lower}.hi);"]
        keep += [f"{upper} = (int4)({first}.lo, {second}.lo);", f"{lower} = (int4)({first}.hi, {second}.hi);"]
    return _Sums(names, resume, step, keep)
