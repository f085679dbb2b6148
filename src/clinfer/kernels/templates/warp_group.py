"""A contraction of halves or bytes by Hopper's `wgmma`, fed by warps that do nothing else."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.hopper import BLOCK, PART, WARP_GROUP
from clinfer.kernels.product import Product
from clinfer.kernels.rings import CHAIN_BYTES, MOST_STAGES, OWN_BYTES
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.sizes import is_fixed, typical
from clinfer.kernels.templates.tensor_core import TensorCore
from clinfer.kernels.templates.tiled import Tiled
from clinfer.kernels.values import BYTES
from clinfer.kernels.warp_group_writer import WarpGroupTiling, Window, left_type, write_product
from clinfer.kernels.words import has_half_operands
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256)
LIGHT_SUMS = 96


def warp_group_template(computation: Computation, target: Target) -> "type[WarpGroup] | None":
    """None unless the right operand is weights, and the left one comes in vectors."""
    if not target.warp_groups or computation.main.op not in ("conv", "matmul"):
        return None
    product = Product(computation)
    if not product.packable or product.run_lanes < 4 or not WarpGroup.has_room(target):
        return None
    if product.scalar == "int":
        return ByteWarpGroup if product.weights_stored_as == "int8" and left_type(computation) else None
    return WarpGroup if product.weights_stored_as == "float16" and has_half_operands(computation) else None


class Problem(NamedTuple):
    """What the estimate knows of a contraction, at its typical sizes. Depths count in bytes."""

    batch: int
    rows: int
    columns: int
    depth: int
    run: int
    picture: tuple[int, ...]
    """The count, height and width of the results, if it may be computed from patches."""
    window: Window | None
    is_copied: bool
    """Whether the left operand needs no arithmetic on its way to local memory."""
    tail: int
    """The operators that are fused after it."""
    is_bytes: bool


def _problem(computation: Computation) -> Problem:
    product, step, element = Product(computation), computation.main, BYTES[left_type(computation) or "half"]
    batch, rows, columns, depth = product.typical_sizes()
    window = None
    if len(product.window) == 2 and step.attr("strides") == (1, 1) and math.prod(product.window) > 1:
        window = Window(product.window, step.attr("dilations")) if is_fixed(*product.window) else None
    picture = tuple(map(typical, step.shape[:-1])) if window else ()
    copied = computation.memory_behind(step.inputs[0]) is not None and product.left_bytes == element
    tail = sum(4 if each.op in ("erf", "tanh", "sigmoid") else 1 for each in computation.steps if each.member) - 1
    run = typical(product.run) * element
    return Problem(batch, rows, columns, depth * element, run, picture, window, copied, tail, element == 1)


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
    def is_light(self) -> bool:
        return self.rows * self.width // 2 <= LIGHT_SUMS

    @property
    def needs_occupancy(self) -> bool:
        return False

    @staticmethod
    def has_room(target: Target) -> bool:
        return target.max_group_size >= 4 * WARP_GROUP and target.local_memory >= 128 << 10

    def tiling(self, window: Window | None) -> WarpGroupTiling:
        fields = self.rows, self.width, self.down, self.across, self.feeders, self.depth, self.slabs, self.stages
        return WarpGroupTiling(*fields, window if self.patches else None, self.is_light)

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
        if self.patches and not (problem.window and self.slabs == 1 and self.rows * self.down in (1, 2, 4)):
            return False
        warp_groups, nbytes = self.items // WARP_GROUP, self.stages * self.tiling(problem.window).right.end
        if self.is_light:
            return warp_groups <= 4 and nbytes + OWN_BYTES + CHAIN_BYTES <= target.local_memory
        shares = self.feeders == 1 and warp_groups == 3 and self.rows * self.width <= 256
        return shares and nbytes + OWN_BYTES <= target.local_memory

    def write(self, kernel: KernelWriter) -> KernelCode:
        return write_product(kernel, self.tiling(_problem(kernel.computation).window))


@dataclass(frozen=True)
class ByteWarpGroup(WarpGroup):
    """The same for bytes."""

    name = "byte-warp-group"
    replaces = Tiled


class Costs(NamedTuple):
    """The estimate's coefficients, in cycles or bytes a cycle. They are fitted to timings on an H100."""

    step: float = 200
    copy: float = 10
    lone_bandwidth: float = 50
    shared_bandwidth: float = 4200
    latency: float = 900
    tile: float = 300
    result: float = 5
    operator: float = 1.5
    launch: float = 6000
    overlap: float = 0.15


def counts(schedule: WarpGroup, problem: Problem) -> tuple[int, int]:
    """The tiles, and the steps of each."""
    tiling = schedule.tiling(problem.window)
    panels = problem.batch * -(-problem.columns // (schedule.width * schedule.across))
    if not schedule.patches:
        return panels * -(-problem.rows // tiling.height), -(-problem.depth // (schedule.depth * schedule.slabs))
    (images, height, width), (tall, wide) = problem.picture, tiling.pixels
    return panels * images * -(-height // tall) * -(-width // wide), -(-problem.run // schedule.depth)


def cycles(schedule: WarpGroup, problem: Problem, units: int, cost: Costs) -> float:
    tiling, (tiles, steps) = schedule.tiling(problem.window), counts(schedule, problem)
    left, right, multipliers = tiling.left, tiling.right, schedule.down * schedule.across
    waves, busy = -(-tiles // units), min(tiles, units)
    products = multipliers * schedule.rows * right.slabs * schedule.depth // PART
    # A product waits for the tensor cores, or for its operands to come from local memory.
    multiplying = products * max(schedule.width / 2, BLOCK / 4 + schedule.width / 4) + cost.step
    copied = left.slabs * schedule.depth * (left.rows if schedule.patches else min(left.rows, problem.rows))
    weights = right.slabs * right.slab_bytes
    stay = problem.batch == 1 and tiling.width * schedule.across >= problem.columns and schedule.stages % steps == 0
    fetching = (copied + weights / (waves if stay else 1)) / min(cost.lone_bandwidth, cost.shared_bandwidth / busy)
    issuing = cost.copy * left.slabs * left.slab_bytes / 16 / WARP_GROUP / math.sqrt(schedule.feeders) + cost.step
    feeding = max(
        fetching,
        issuing,
        cost.latency
        / (schedule.stages - 1 if problem.is_copied else 1)
        * (steps * waves > schedule.stages or not problem.is_copied),
    )
    sums = schedule.rows * schedule.width / 2
    narrow = 8 / math.gcd(schedule.width // 4, 8)
    tail = sums * (multipliers + 0.5) * (cost.result * math.sqrt(narrow) + cost.operator * problem.tail) + cost.tile
    step = max(multiplying, feeding) + cost.overlap * min(multiplying, feeding) * (
        4 if schedule.stages == 2 < steps else 1
    )
    # The ring fills during the tail, and during the wait for the last kernel it fills with weights.
    hidden = min(tail, min(schedule.stages, steps) * max(step - multiplying, 0))
    ahead = min(min(schedule.stages, steps) * weights / cost.lone_bandwidth, steps * max(step - multiplying, 0), 1500)
    first = copied / cost.lone_bandwidth + cost.launch * (not schedule.is_light)
    return waves * (steps * step + tail) - (waves - 1) * hidden - ahead + first


def space(template: Any, problem: Problem, target: Target) -> Iterator[WarpGroup]:
    """Every schedule worth considering. Each has the most stages that it can use."""
    steps = [
        (128, slabs, 0) for slabs in (1, 2, 3, 4, 6, 8) if 128 * (slabs - 1) < problem.depth and problem.depth > 64
    ]
    steps += [(depth, -(-problem.depth // depth), 0) for depth in (32, 64) if problem.depth <= 5 * depth]
    steps += [(depth, 1, 1) for depth in (32, 64, 128) if problem.window and depth < 2 * max(problem.run, 32)]
    teams = [(1, 1), (2, 1), (1, 2), (3, 1)]
    for rows, width, (down, across), (depth, slabs, patches) in itertools.product((1, 2), WIDTHS, teams, steps):
        wasteful = width * across >= 2 * max(problem.columns, 5) or BLOCK * rows * down >= 4 * max(problem.rows, 17)
        if wasteful or rows > down:
            continue
        schedule = template(rows, width, down, across, 1, depth, slabs, 2, patches)
        room = target.local_memory - OWN_BYTES - CHAIN_BYTES * schedule.is_light
        tiles, count = counts(schedule, problem)
        turns = count * -(-tiles // target.compute_units)
        stages = min(room // schedule.tiling(problem.window).right.end, MOST_STAGES, max(turns, 2))
        stages -= stages % count * (count <= stages and turns > stages)
        schedule = replace(schedule, feeders=1 + (schedule.is_light and down < 3), stages=stages)
        if schedule.suits(problem, target):
            yield schedule


@functools.lru_cache(maxsize=512)
def ranked(template: Any, problem: Problem, target: Target) -> list[Any]:
    """The most promising schedules, one for each shape of tile."""
    best: dict[tuple[int, ...], WarpGroup] = {}
    for each in sorted(
        space(template, problem, target), key=lambda x: cycles(x, problem, target.compute_units, Costs())
    ):
        best.setdefault((each.rows, each.width, each.down, each.across, each.patches), each)
    return list(best.values())[:16]
