"""A contraction of halves or bytes by Hopper's `wgmma`, fed by warps that do nothing else."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from clinfer.kernels import row_sums
from clinfer.kernels.computation import Computation
from clinfer.kernels.fed_product import Patch
from clinfer.kernels.hopper import BLOCK, PART, WARP_GROUP
from clinfer.kernels.problem import Problem
from clinfer.kernels.product import Product
from clinfer.kernels.rings import MOST_STAGES, Tile, has_rings, room_for_rings
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.templates.tensor_core import TensorCore
from clinfer.kernels.templates.tiled import Tiled
from clinfer.kernels.warp_group_product import FREE_REGISTERS, SIDE, Blocks, WarpGroupProduct
from clinfer.kernels.words import has_half_operands
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 128, 144, 160, 192)
MOST_SUMS = 96
"""Of the 128 registers that a work-item has in a chain."""


def _left_type(computation: Computation) -> str:
    """Of the left tile's elements. Empty for integers that no byte holds."""
    step = computation.main
    if step.dtype != "int32":
        return "half"
    (low, high), fill = computation.bounds(step.inputs[0]), dict(step.attrs).get("fill", 0)
    ranges = {"char": (-128, 127), "uchar": (0, 255)}
    return next((name for name, (a, b) in ranges.items() if a <= min(low, fill) and max(high, fill) <= b), "")


def _problem(computation: Computation) -> Problem:
    return Problem.of(computation, _left_type(computation))


def warp_group_template(computation: Computation, target: Target) -> "type[WarpGroup] | None":
    """None unless the right operand is weights, and the left one comes in vectors."""
    if not has_rings(target) or computation.main.op not in ("conv", "matmul"):
        return None
    product = Product(computation)
    if not product.packable or product.run_lanes < 4:
        return None
    if product.scalar == "int":
        return ByteWarpGroup if product.weights_stored_as == "int8" and _left_type(computation) else None
    return WarpGroup if product.weights_stored_as == "float16" and has_half_operands(computation) else None


@dataclass(frozen=True)
class WarpGroup(Schedule):
    """The schedule of a contraction by `wgmma`.

    A warp group sums `rows` blocks of 64 rows by `width` columns, and a work-group has `down` × `across` of them.
    `feeders` more fill a ring of `stages`, each with `slabs` of `depth` bytes along the sum.

    With `patches`, a block is 8 × 8 pixels. A stage then holds the pixels under all their windows once, for one slab of
    channels, and each tap is another view of them.
    """

    name = "warp-group"
    switches = ("patches",)
    replaces: ClassVar[type[Schedule]] = TensorCore
    rows: int
    width: int
    down: int
    across: int
    feeders: int
    depth: int
    slabs: int
    stages: int
    patches: int

    @property
    def items(self) -> int:
        return WARP_GROUP * (self.down * self.across + self.feeders)

    @property
    def needs_occupancy(self) -> bool:
        return False

    def patch(self, problem: Problem) -> Patch | None:
        if not (self.patches and problem.window):
            return None
        wide = 2 if self.rows * self.down == 4 else 1
        results = SIDE * self.rows * self.down // wide, SIDE * wide
        return Patch(
            results, tuple(n + (size - 1) * gap for n, size, gap in zip(results, *problem.window, strict=True))
        )

    def tiles(self, problem: Problem) -> tuple[Tile, Tile]:
        patch = self.patch(problem)
        left = Tile(0, self.slabs, math.prod(patch.pixels) if patch else BLOCK * self.rows * self.down, self.depth)
        slabs = math.prod(problem.window.size) if patch and problem.window else self.slabs
        return left, Tile(left.end, slabs, self.width * self.across, self.depth)

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        first: Self = ranked(cls, _problem(computation), target)[0]
        return first

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return {"width": WIDTHS, "slabs": (1, 2, 3, 4), "feeders": (1, 2), "stages": (2, 3, 4, 6, 8)}

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        yield from ranked(type(self), _problem(computation), target)
        yield from super().alternatives(computation, target)

    def fits(self, computation: Computation, target: Target) -> bool:
        return self.suits(_problem(computation), target)

    def suits(self, problem: Problem, target: Target) -> bool:
        if self.width not in WIDTHS or self.depth not in (32, 64, 128) or not 2 <= self.stages <= MOST_STAGES:
            return False
        if self.patches and not (problem.window and self.slabs == 1 and self.rows * self.down <= 4):
            return False
        sums = self.rows * (self.width // 2 + row_sums.REGISTERS * problem.sums_rows)
        small = self.items <= 4 * WARP_GROUP and sums <= MOST_SUMS
        return small and self.stages * self.tiles(problem)[1].end <= room_for_rings(target)

    def write(self, kernel: KernelWriter) -> KernelCode:
        problem, jobs = _problem(kernel.computation), (self.feeders, self.down * self.across)
        left, right = self.tiles(problem)
        left = left._replace(stored=_left_type(kernel.computation))
        product = WarpGroupProduct(kernel, left, right, self.stages, jobs, self.patch(problem))
        return product.write_blocks(Blocks(self.rows, self.width, self.down, self.across))


@dataclass(frozen=True)
class ByteWarpGroup(WarpGroup):
    """The same for bytes."""

    name = "byte-warp-group"
    replaces = Tiled


class Costs(NamedTuple):
    """The estimate's coefficients, in cycles or bytes a cycle. They are a least-squares fit to timings on Hopper."""

    start: float = 2900
    step: float = 210
    copy: float = 10
    window_copy: float = 30
    left: float = 1.2
    lone_bandwidth: float = 57
    shared_bandwidth: float = 5500
    latency: float = 1100
    tile: float = 77
    result: float = 5.8
    operator: float = 1.6
    overlap: float = 0.061
    narrow: float = 0.75
    lone_tail: float = 0.69
    two_stages: float = 0.63
    ahead: float = 1400
    hiding: float = 0.38
    addend: float = 2
    late_addend: float = 72
    memory: float = 2300
    product: float = 1.2


def counts(schedule: WarpGroup, problem: Problem) -> tuple[int, int]:
    """The tiles, and the steps of each."""
    panels = problem.batch * -(-problem.columns // (schedule.width * schedule.across))
    if patch := schedule.patch(problem):
        (images, height, width), (tall, wide) = problem.picture, patch.results
        return panels * images * -(-height // tall) * -(-width // wide), -(-problem.run // schedule.depth)
    row_groups = -(-problem.rows // (BLOCK * schedule.rows * schedule.down))
    return panels * row_groups, -(-problem.depth // (schedule.depth * schedule.slabs))


def cycles(schedule: WarpGroup, problem: Problem, units: int, cost: Costs) -> float:
    """In a chain, from the end of the link before."""
    (left, right), (tiles, steps) = schedule.tiles(problem), counts(schedule, problem)
    waves, busy, multipliers = -(-tiles // units), min(tiles, units), schedule.down * schedule.across
    products = multipliers * schedule.rows * right.slabs * schedule.depth // PART
    # A product waits for the tensor cores, or for its operands to come from local memory.
    multiplying = cost.product * products * max(schedule.width / 2, BLOCK / 4 + schedule.width / 4) + cost.step

    copied = left.slabs * schedule.depth * (left.rows if schedule.patches else min(left.rows, problem.rows))
    weights, bandwidth = right.slabs * right.slab_bytes, min(cost.lone_bandwidth, cost.shared_bandwidth / busy)
    stay = problem.batch == 1 and units % -(-problem.columns // right.rows) == 0 and schedule.stages % steps == 0
    copies = left.slabs * left.slab_bytes / 16 / WARP_GROUP
    feeding = max(
        (cost.left * copied + weights / (waves if stay else 1)) / bandwidth,
        (cost.copy if problem.run == problem.depth else cost.window_copy) * copies / math.sqrt(schedule.feeders),
    )
    if not problem.is_copied:
        feeding += cost.latency * math.ceil(copies / schedule.feeders / 4)
    elif steps * waves > schedule.stages:
        feeding = max(feeding, cost.latency / (schedule.stages - 1))
    overlap = cost.overlap + cost.two_stages * (schedule.stages == 2 < steps * waves)
    step = max(multiplying, feeding) + overlap * min(multiplying, feeding)

    result = cost.result * math.pow(8 / math.gcd(schedule.width // 4, 8), cost.narrow) + cost.operator * problem.tail
    tail = schedule.rows * schedule.width / 2 * (multipliers + cost.lone_tail) * result + cost.tile
    sums = schedule.rows * schedule.width / 2
    tail += problem.addends * (
        cost.addend * sums * multipliers + cost.late_addend * min(max(2 * sums - FREE_REGISTERS, 0), 40)
    )
    # The ring fills during the tail, and during the wait for the last link it fills with weights.
    idle = min(schedule.stages, steps) * max(step - multiplying, 0)
    ahead = min(min(schedule.stages, steps) * weights / bandwidth, idle, cost.ahead)
    first = cost.start + min(multiplying, copied / bandwidth)
    busy_for = waves * (steps * step + tail) - (waves - 1) * min(cost.hiding * tail, idle) - ahead
    moved = problem.batch * problem.rows * (problem.run + problem.columns * problem.element * (1 + problem.addends))
    return first + math.sqrt(math.hypot(busy_for**2, (moved / cost.memory) ** 2))


def space(template: Any, problem: Problem, target: Target) -> Iterator[WarpGroup]:
    """Every schedule worth considering. Each has the most stages that it can use."""
    steps = [(128, slabs, 0) for slabs in (1, 2, 3, 4, 6) if 128 * (slabs - 1) < problem.depth and problem.depth > 64]
    steps += [(depth, -(-problem.depth // depth), 0) for depth in (32, 64) if problem.depth <= 5 * depth]
    steps += [(depth, 1, 1) for depth in (32, 64, 128) if problem.window and depth < 2 * max(problem.run, 32)]
    teams = [(1, 1, 1), (1, 1, 2), (1, 2, 1), (1, 3, 1), (2, 2, 1), (2, 3, 1)]
    for (rows, down, across), width in itertools.product(teams, WIDTHS):
        if width * across >= 2 * max(problem.columns, 5) or BLOCK * rows * down >= 4 * max(problem.rows, 17):
            continue
        for depth, slabs, patches in steps:
            schedule = template(rows, width, down, across, 2 if down < 3 else 1, depth, slabs, 2, patches)
            tiles, count = counts(schedule, problem)
            turns = count * -(-tiles // target.compute_units)
            stages = min(room_for_rings(target) // schedule.tiles(problem)[1].end, MOST_STAGES // 2, max(turns, 2))
            # Weights stay in a ring whose stages are a multiple of the steps.
            stages -= stages % count * (3 <= stages - stages % count < turns)
            if (schedule := replace(schedule, stages=stages)).suits(problem, target):
                yield schedule


@functools.lru_cache(maxsize=512)
def ranked(template: Any, problem: Problem, target: Target) -> list[Any]:
    """The most promising schedules, one for each shape of tile."""
    estimate = problem.averaged(functools.partial(cycles, units=target.compute_units, cost=Costs()))
    best: dict[tuple[int, ...], WarpGroup] = {}
    for each in sorted(space(template, problem, target), key=estimate):
        best.setdefault((each.rows, each.width, each.down, each.across, each.patches), each)
    return list(best.values())[:16]
