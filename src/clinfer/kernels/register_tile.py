"""The innermost loop of a contraction on a CPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from clinfer.kernels.layouts import load_weights
from clinfer.kernels.prefetch import per_line, prefetch
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.values import Memory, is_float, vector_type
from clinfer.kernels.writer import KernelWriter
from clinfer.targets.target import Target

UNROLLED_STEPS = 10
_FOR_BYTES = {"vpmaddwd": "vpmaddubsw", "vpdpwssd": "vpdpbusd"}
"""For each instruction that multiplies 16 bits, that for unsigned by signed bytes."""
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


def tiles_for(rows: int, target: Target, taken: int) -> list[Tile]:
    """Those that fit the registers, with at most so many rows. Each lane takes `taken` k at once."""
    # AVX2 needs a register for the products before they are added, and for bytes one more to widen them with.
    registers = (16 if target.lanes == 8 else 32) - (taken // 2 if target.pair_product == "vpmaddwd" else 0)
    return sorted(
        {
            Tile(lanes, min(rows, tall), vectors)
            for lanes in (target.lanes, max(target.lanes // 2, 4))
            for vectors in (1, 2, 3, 4)
            for tall in range(3, min((registers - vectors - 1) // vectors, 16 if vectors == 1 else 14) + 1)
        }
        | {Tile(target.lanes, 1, vectors) for vectors in (4, 8) if rows == 1}  # One row keeps no weights in registers.
    )


class Walk(NamedTuple):
    """How the left operand is read: its rows are `stride` apart, and its k are `step` apart.

    The count of k is an argument, unless `loops` are given: the count and stride of each, outermost first.
    """

    memory: Memory
    stride: int
    step: int = 1
    loops: tuple[tuple[int, int], ...] = ()


def register_tile(
    kernel: KernelWriter,
    scalar: str,
    tile: Tile,
    left: Walk,
    weights: Memory,
    prefetched: int = 0,
    taken: int = 1,
    paced: bool = False,
    depth: int = 0,
    resumes: bool = False,
) -> str:
    """Defines a function that puts left × right into a tile, and gives its name.

    It is kept out of line, or the compiler would give its registers to the constants of the fused arithmetic around it.
    At each k it prefetches `prefetched` more elements of the weights, from `ahead` on; if `paced`, a last argument says
    how many, up to that. Each lane takes `taken` k at once, which then have 32 bits between them.

    If it `resumes`, it adds to the tile unless its argument `fresh` is set. `depth` is that argument's value, if known.
    Both only spare the compiler work, as does writing out each register's statements in place of loops over arrays.
    """
    (lanes, rows, vectors), kind = tile, vector_type(scalar, tile.lanes)
    layout = "_".join(map(str, (left.stride, left.step, *(number for loop in left.loops for number in loop))))
    spaces = "".join(f"{each.space[1:]}_{each.stored}" for each in (left.memory, weights))
    name = f"tile_{rows}x{vectors}_{kind}{spaces}_by{layout}_{prefetched}_{taken}_{depth}{'_paced' * paced}"
    name += "_resuming" * resumes
    pace = "pace" if paced else prefetched

    def each(statement: Callable[[str, int, int], str]) -> str:
        return "\n".join(statement(f"total{i}_{j}", i, j) for i in range(rows) for j in range(vectors))

    outer, (count, step) = left.loops[:-1], left.loops[-1] if left.loops else (0, left.step)
    at = " + ".join([*(f"a{n} * {gap}" for n, (_, gap) in enumerate(outer)), f"k * {step}"])

    def weight(j: int) -> str:
        right, place = weights._replace(name="right"), f"k * {tile.width} + {j * lanes * taken}"
        if taken > 1:
            return f"*({weights.space} const {kind}*)(right + {place})"
        if is_float(scalar):
            return load_weights(right, f"k * {tile.width}", str(j * lanes), lanes, kernel.target).converted(scalar).text
        return right.load(place, lanes, True).converted(scalar).text

    def product(total: str, i: int, j: int) -> str:
        if taken > 1:
            word = left.memory._replace(name="row").load(str(i * left.stride), taken, aligned=False)
            instruction = kernel.target.pair_product
            instruction = _FOR_BYTES[instruction] if taken == 4 else instruction
            return dot_product(instruction, kind, total, f"({kind})(as_int({word}))", f"weights{j}")
        return f"{total} += row[{i * left.stride}] * weights{j};"

    prefetches = "\n".join(
        prefetch(weights._replace(name="right"), f"ahead + k * {pace} + {line}", 2)
        for line in range(0, prefetched * taken, per_line(weights))
    )
    is_long = kernel.target.lanes == 16 and rows * vectors >= LONG_STEP
    whole = 0 < count <= UNROLLED_STEPS * taken
    loops = f"""
        #pragma {"unroll" if whole else "nounroll" if is_long else "unroll 2"}
        for (long k = 0; k < {count or depth or "depth"}; k += {taken}) {{
            {prefetches}
            {left.memory.space} const {left.memory.stored}* const row = left + {at};
            const {kind} {", ".join(f"weights{j} = {weight(j)}" for j in range(vectors))};
            {each(product)}
        }}"""
    if count:
        loops += f"\nright += {math.ceil(count / taken) * taken * tile.width};"
    for number, (times, _) in reversed(list(enumerate(outer))):
        pragma = "unroll" if number and whole and times * count <= UNROLLED_STEPS * 2 else "nounroll"
        loops = f"#pragma {pragma}\nfor (long a{number} = 0; a{number} < {times}; a{number}++) {{\n{loops}\n}}"

    kept = f"((__local {kind}*)tile)"
    resuming = f"if (!fresh) {{\n{each(lambda total, i, j: f'{total} = {kept}[{i * vectors + j}];')}\n}}"
    kernel.functions.append(f"""
        {kernel.target.attributes}__attribute__((noinline))
        void {name}(
            {left.memory.space} const {left.memory.stored}* left, {weights.space} const {weights.stored}* right,
            __local {scalar}* tile, int depth, int fresh, int ahead{", int pace" * paced}
        ) {{
            {each(lambda total, i, j: f"{kind} {total} = 0;")}
            {resuming * resumes}
            {loops}
            {each(lambda total, i, j: f"{kept}[{i * vectors + j}] = {total};")}
        }}""")
    return name


def dot_product(instruction: str, kind: str, total: str, left: str, right: str) -> str:
    """Adds to each lane of `total` the products of that lane's bytes or halves."""
    if instruction in ("vpdpwssd", "vpdpbusd"):
        return f'__asm__("{instruction} %2, %1, %0" : "+v"({total}) : "v"({left}), "v"({right}));'
    widening = f'__asm__("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(sums), "v"(({kind})(0x10001)));'
    return f"""{{
        {kind} sums;
        __asm__("{instruction} %2, %1, %0" : "=v"(sums) : "v"({left}), "v"({right}));
        {widening * (instruction == "vpmaddubsw")}
        {total} += sums;
    }}"""
