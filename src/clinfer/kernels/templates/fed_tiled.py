"""A contraction in single precision on Hopper: twelve warps multiply, and four feed them through a ring."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.early_loads import EarlyLoads
from clinfer.kernels.fed_product import FedProduct
from clinfer.kernels.hopper import WARP_GROUP
from clinfer.kernels.index import LANE, Index, variable
from clinfer.kernels.loops import unrolled
from clinfer.kernels.problem import Problem
from clinfer.kernels.product import Product
from clinfer.kernels.rings import MOST_STAGES, Tile, has_rings, room_for_rings
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.sizes import widest
from clinfer.kernels.templates.tiled import Tiled
from clinfer.kernels.values import Value, vector_type
from clinfer.kernels.writer import WARP, KernelCode, KernelWriter
from clinfer.targets.target import Target

WARPS = 12
LINES, QUADS = 8, 4
"""A warp's threads, down and across."""
FEWEST_ROWS = 16
MOST_WORK = 11_500_000
"""Multiplications for each compute unit. Beyond, `Tiled` is faster, as its work-groups overlap each other's tails."""
FREE_REGISTERS = 100
"""That a multiplier has for its sums, its operands and its early loads."""


def suits_feeding(computation: Computation, target: Target) -> bool:
    if not has_rings(target) or computation.main.op not in ("conv", "matmul"):
        return False
    product = Product(computation)
    is_single = product.packable and product.scalar == "float" and product.weights_stored_as == "float32"
    _, rows, columns, _ = sizes = product.typical_sizes()
    is_short = math.prod(sizes) <= MOST_WORK * target.compute_units
    return is_single and is_short and product.run_lanes >= 4 and rows >= FEWEST_ROWS and columns >= 16


@dataclass(frozen=True)
class FedTiled(Schedule):
    """The schedule of a contraction of floats on Hopper.

    A thread sums `rows` × `vectors` of four columns, and a warp is 8 × 4 threads. The warps are `down` × `across` ×
    `slices`, and each slice takes its own `depth` of every one of the `stages`.
    """

    name = "fed-tiled"
    replaces = Tiled
    rows: int
    vectors: int
    down: int
    across: int
    slices: int
    depth: int
    stages: int

    @property
    def items(self) -> int:
        return WARP * WARPS + WARP_GROUP

    @property
    def needs_occupancy(self) -> bool:
        return False

    @property
    def tiles(self) -> tuple[Tile, Tile]:
        row_bytes = math.gcd(4 * self.depth * self.slices, 128)
        slabs = 4 * self.depth * self.slices // row_bytes
        left = Tile(0, slabs, LINES * self.rows * self.down, row_bytes, "float", is_padded=True)
        return left, Tile(left.end, slabs, 4 * QUADS * self.vectors * self.across, row_bytes, "float")

    @property
    def sums_bytes(self) -> int:
        """Of the local memory in which the slices meet."""
        left, right = self.tiles
        return 4 * self.slices * left.rows * (right.rows + 4) * (self.slices > 1)

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        return cls(**vars(ranked(Problem.of(computation, "float"), target)[0]))

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return {"depth": (8, 16, 24, 32, 64), "rows": range(1, 9), "vectors": (1, 2), "stages": (2, 3, 4)}

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        yield from (replace(self, **vars(each)) for each in ranked(Problem.of(computation, "float"), target))
        yield from super().alternatives(computation, target)

    def fits(self, computation: Computation, target: Target) -> bool:
        return self.suits(target)

    def suits(self, target: Target) -> bool:
        sound = self.down * self.across * self.slices == WARPS and self.depth % 8 == 0
        small = self.rows <= 8 and self.vectors <= 2 and 2 <= self.stages <= MOST_STAGES
        return sound and small and self.stages * self.tiles[1].end + self.sums_bytes <= room_for_rings(target)

    def write(self, kernel: KernelWriter) -> KernelCode:
        return _Writer(kernel, self).write()


class _Writer(FedProduct):
    """The writer of a `FedTiled` kernel."""

    def __init__(self, kernel: KernelWriter, schedule: FedTiled) -> None:
        super().__init__(kernel, *schedule.tiles, schedule.stages, (1, WARPS // 4), None)
        self.schedule = schedule
        self.known |= {"thread", "below", "beside", "line", "quad"}
        self.tails = EarlyLoads(kernel, self.known)

    def multiplying(self) -> str:
        schedule, ring, width, stride = self.schedule, self.ring, self.right.rows, self.left.pitch // 4
        each_row, each_vector = unrolled("i", schedule.rows), unrolled("j", schedule.vectors)
        row = variable("below", schedule.down) * (LINES * schedule.rows) + variable("line", LINES)
        column = (variable("beside", schedule.across) * (QUADS * schedule.vectors) + variable("quad", QUADS)) * 4
        if schedule.slices > 1:
            meeting = self._meeting(row, column)
        else:
            meeting = ""
            for j, i in itertools.product(range(schedule.vectors), range(schedule.rows)):
                self._add_tail([], row + LINES * i, column + 4 * QUADS * j, f"total[{i}][{j}]")
        sums, operands = 4 * schedule.rows * schedule.vectors, 4 * schedule.rows + 8 * schedule.vectors
        loads, stores = self.tails.write(FREE_REGISTERS - sums - operands, later=operands - 16)
        return f"""
            const int thread = item - {WARP_GROUP}, warp = warp_number - 4, slice = warp / {WARPS // schedule.slices};
            const int beside = warp % {schedule.across}, below = warp / {schedule.across} % {schedule.down};
            // Threads that read the same 16 bytes are then neighbours, which halves the cost of the reads.
            const int line = (item & 1) | (item >> 1 & 6), quad = (item >> 1 & 1) | (item >> 3 & 2);
            {chr(10).join(self.places)}
            {loads}
            float4 total[{schedule.rows}][{schedule.vectors}] = {{0}};
            #pragma unroll 1
            for (int step = 0; step < {self.steps}; step++) {{
                __local const float* left = (__local const float*)(rings + {ring.offset()});
                __local const float* right = left + {self.right.start // 4} + slice * {schedule.depth * width};
                right += {column};
                left += {row * stride} + slice * {schedule.depth};
                {ring.await_full()}
                #pragma unroll {min(schedule.depth // 4, 4 if schedule.depth % 16 == 0 else 2)}
                for (int k = 0; k < {schedule.depth}; k += 4) {{
                    float4 a[{schedule.rows}];
                    {each_row} a[i] = *(__local const float4*)(left + i * {LINES * stride} + k);
                    {unrolled("d", 4)} {{
                        {each_vector} {{
                            const float4 b = *(__local const float4*)(right + (k + d) * {width} + j * {4 * QUADS});
                            {each_row} total[i][j] += ((float*)&a[i])[d] * b;
                        }}
                    }}
                }}
                // Or the next bulk copy of weights could overtake these loads.
                proxy_fence();
                __asm__ volatile("bar.warp.sync -1;" ::: "memory");
                {ring.emptied()}
                {ring.advance()}
            }}
            {meeting}
            {stores}"""

    def _meeting(self, row: Index, column: Index) -> str:
        """The slices leave their sums in local memory, and each thread adds up some vectors of them."""
        schedule, height, width = self.schedule, self.left.rows, self.right.rows
        stride, count, threads = width + 4, height * width // 4, WARP * WARPS
        self.kernel.share("float", "parts", schedule.sums_bytes // 16, lanes=4)
        meet, sums = f'__asm__ volatile("bar.sync 15, {threads};" ::: "memory");', []
        for first in range(0, count, threads):
            exists, at = self.nearest(variable("thread", threads) + first, count)
            y, x = at.divide(width // 4)
            parts = (f"parts[{(y + each * height) * (stride // 4) + x}]" for each in range(schedule.slices))
            sums.append(f"const float4 sum{first} = {' + '.join(parts)};")
            self._add_tail(exists, y, x * 4, f"sum{first}")
        place = (variable("slice", schedule.slices) * height + row + variable("i", schedule.rows) * LINES) * stride
        return f"""
            if (tile != group) {meet}
            {unrolled("i", schedule.rows)} {{
                {unrolled("j", schedule.vectors)} parts[{(place + column) // 4} + j * {QUADS}] = total[i][j];
            }}
            {meet}
            {chr(10).join(sums)}"""

    def _add_tail(self, conditions: list[str], row: Index, column: Index, four: str) -> None:
        product, lanes = self.product, widest(self.product.columns, 4)
        in_rows, row = self.nearest(self.corner[0] * self.left.rows + row, product.rows)
        for first in range(0, 4, lanes):
            start = (self.panel * self.right.rows + column + first) // lanes
            in_columns, vector = self.nearest(start, product.columns // lanes)
            total = Value(f"({vector_type('float', lanes)})({four}.s{'0123'[first : first + lanes]})", "float", lanes)
            position = product.result(self.batch, row, vector * lanes + variable(LANE, lanes))
            self.tails.add(conditions + in_rows + in_columns, position, total)


class Costs(NamedTuple):
    """The estimate's coefficients, in cycles or bytes a cycle. They are a least-squares fit to timings on Hopper."""

    start: float = 2500
    arithmetic: float = 1.2
    load: float = 0.65
    step: float = 150
    copy: float = 38
    window_copy: float = 79
    addend: float = 35
    lone_bandwidth: float = 25
    shared_bandwidth: float = 2800
    latency: float = 970
    tile: float = 56
    result: float = 99
    operator: float = 10
    meeting: float = 46
    overlap: float = 0.057
    two_stages: float = 0.089


def cycles(schedule: FedTiled, problem: Problem, units: int, cost: Costs) -> float:
    """In a chain, from the end of the link before."""
    left, right = schedule.tiles
    tiles = problem.batch * -(-problem.rows // left.rows) * -(-problem.columns // right.rows)
    step_bytes = left.slabs * left.row_bytes
    waves, steps = -(-tiles // units), -(-problem.depth // step_bytes)
    sums, loads = 4 * schedule.rows * schedule.vectors, schedule.rows + 4 * schedule.vectors
    copies = left.rows * step_bytes / 16 / WARP_GROUP
    # A compute unit issues for four warps at a time, and they share its local memory.
    issuing, loading = cost.arithmetic * (4 * sums + loads) * WARPS / 4, cost.load * loads * WARPS
    multiplying = schedule.depth / 4 * math.hypot(issuing**2, loading**2) ** 0.5 + cost.step
    multiplying += copies * (cost.copy if problem.run == problem.depth else cost.window_copy)
    bandwidth = min(cost.lone_bandwidth, cost.shared_bandwidth / min(tiles, units))
    copied = min(left.rows, problem.rows) * step_bytes
    feeding = max((copied + right.rows * step_bytes) / bandwidth, cost.latency / (schedule.stages - 1))
    feeding += cost.latency * math.ceil(copies / 4) * (not problem.is_copied)
    step = max(multiplying, feeding) + (cost.overlap + cost.two_stages * (schedule.stages == 2)) * min(
        multiplying, feeding
    )
    tail = (
        sums / schedule.slices * (cost.result + cost.operator * problem.tail + cost.addend * problem.addends)
        + cost.tile
    )
    tail += cost.meeting * (sums + 20) * (schedule.slices > 1)
    return float(cost.start + copied / bandwidth + waves * (steps * step + tail))


def space(problem: Problem, target: Target) -> Iterator[FedTiled]:
    """Every schedule worth considering. Each has the most stages that it can use."""
    sides = (1, 2, 3, 4, 6, 12)
    for down, across, rows, vectors in itertools.product(sides, sides, range(1, 9), (1, 2)):
        too_large = LINES * rows * down >= 2 * problem.rows or 16 * vectors * across >= 2 * problem.columns
        if WARPS % (down * across) or too_large or (rows < 4 and down > 1):
            continue
        slices = WARPS // (down * across)
        for depth in (8, 16, 32):
            schedule = FedTiled(rows, vectors, down, across, slices, depth, 2)
            stages = min((room_for_rings(target) - schedule.sums_bytes) // schedule.tiles[1].end, 4)
            if (depth == 8 or 4 * depth * slices <= problem.depth) and stages >= 2:
                yield replace(schedule, stages=stages)


@functools.lru_cache(maxsize=512)
def ranked(problem: Problem, target: Target) -> list[FedTiled]:
    """The most promising schedules, one for each shape of tile."""
    best: dict[tuple[int, ...], FedTiled] = {}
    estimate = problem.averaged(functools.partial(cycles, units=target.compute_units, cost=Costs()))
    for each in sorted(space(problem, target), key=estimate):
        best.setdefault((each.rows, each.vectors, each.down, each.across), each)
    return list(best.values())[:16]
