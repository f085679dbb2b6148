"""What the GPU contractions share: their fields, and an estimate of time that ranks their schedules unmeasured."""

import abc
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from clinfer.kernels.computation import Computation
from clinfer.kernels.product import Product
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.staging import Tiling
from clinfer.kernels.values import BYTES, COMPUTED_AS
from clinfer.targets.capabilities import Core, MatrixUnit
from clinfer.targets.target import Target


class ItemCost(NamedTuple):
    """The cost of one work-item: cycles of arithmetic and loads from local memory in a step, and registers."""

    arithmetic: float
    loads: float
    sums: int
    operands: int


class Costs(NamedTuple):
    """The estimate's coefficients, in cycles or bytes a cycle. They are a least-squares fit to timings on Hopper."""

    arithmetic: float = 1.0
    load: float = 2.5
    copy: float = 8
    step: float = 20
    bandwidth: float = 40
    lone_bandwidth: float = 100
    shared_bandwidth: float = 200
    lockstep: float = 0.1
    serial: float = 1.6
    latency: float = 600
    barrier: float = 100
    start: float = 1500
    group: float = 50
    result: float = 10
    slice: float = 4
    overlap: float = 0.3
    fetch_code: float = 0.5
    registers: float = 30

    def on(self, core: Core) -> "Costs":
        """Scaled by what is known of another core."""
        return self._replace(
            load=self.load * (128 / core.local_bandwidth),
            bandwidth=self.bandwidth * core.bandwidth,
            shared_bandwidth=self.shared_bandwidth * core.bandwidth,
            latency=self.latency * core.latency,
            # A core runs four warps at a time, so a wide one on few lanes takes several cycles for an instruction.
            serial=self.serial * max(4 * core.warp / core.lanes, 1),
        )


@dataclass(frozen=True)
class Staged(Schedule):
    """A schedule that streams tiles through local memory.

    Each of the `slices` takes its own `depth` of every step along the sum, which fills a large GPU when the result is
    small. Local memory holds `stages` steps.
    """

    costs: ClassVar[Costs] = Costs()
    rows: int
    vectors: int
    down: int
    across: int
    slices: int
    depth: int
    stages: int

    @abc.abstractmethod
    def tiling(self, operands: str, target: Target) -> Tiling: ...

    @abc.abstractmethod
    def is_sound(self, target: Target) -> bool: ...

    @abc.abstractmethod
    def work(self, unit: MatrixUnit | None = None) -> ItemCost: ...

    @classmethod
    @abc.abstractmethod
    def ranges(cls, target: Target) -> Mapping[str, Sequence[int]]: ...

    @classmethod
    def operands(cls, computation: Computation, target: Target) -> str:
        """What the tiles hold: a type, or "bytes" or "halves" in words."""
        return COMPUTED_AS[computation.main.dtype]

    @property
    def is_light(self) -> bool:
        return self.work().sums + self.work().operands <= 80

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        return cls._ranked(computation, target)[0]

    @classmethod
    def _ranked(cls, computation: Computation, target: Target) -> list[Self]:
        product = Product(computation)
        is_mixed = any(computation.is_half(each) for each in product.step.inputs) and cls.name == "tiled"
        if is_mixed and target.async_copies:  # Halves that are widened pass through registers, and must not spill.
            target = replace(target, async_copies=False, core=replace(target.core, tile_registers=120))
        return _ranked(cls, product.typical_sizes(), product.run_lanes, cls.operands(computation, target), target)

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return self.ranges(target)

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        ranked, nearby = self._ranked(computation, target), list(super().alternatives(computation, target))
        yield from (*ranked[:8], *nearby[:6], *ranked[8:], *nearby[6:])

    def fits(self, computation: Computation, target: Target) -> bool:
        return self.fits_type(self.operands(computation, target), target)

    def fits_type(self, operands: str, target: Target) -> bool:
        small = self.items <= target.max_group_size and self.tiling(operands, target).nbytes <= target.local_memory
        return small and self.rows * self.vectors <= target.max_tile and self.stages >= 2 and self.is_sound(target)


@functools.cache
def space(template: Any, operands: str, target: Target) -> tuple[list[Any], Any]:
    """Every schedule worth considering, and a table of their figures with a row for each figure."""
    ranges, least = template.ranges(target), min(64, target.max_group_size)
    schedules = (template(**dict(zip(ranges, values, strict=True))) for values in itertools.product(*ranges.values()))
    fitting = [each for each in schedules if least <= each.items <= 512 and each.fits_type(operands, target)]
    return fitting, np.array([figures(each, operands, target) for each in fitting], float).T


def figures(schedule: Staged, operands: str, target: Target) -> tuple[float, ...]:
    tiling = schedule.tiling(operands, target)
    sizes = tiling.height, tiling.width, tiling.step, tiling.items, tiling.stages, tiling.slices
    return (*sizes, tiling.nbytes, BYTES[tiling.stored], *schedule.work(target.matrix_unit))


def cycles(table: Any, sizes: tuple[int, int, int, int], lanes: int, target: Target, cost: Costs) -> Any:
    """A compute unit is held back by its throughput when it has many work-groups, and by latency when it has few."""
    height, width, step, items, stages, slices, nbytes, element, arithmetic, loads, sums, operands = table
    (batch, rows, columns, depth), core = sizes, target.core
    cores, cost = max(target.compute_units // core.units, 1), cost.on(core)
    groups = batch * np.ceil(rows / height) * np.ceil(columns / width)
    turns, steps = np.ceil(groups / cores), np.ceil(depth / step)
    copies = np.ceil(height * step / np.minimum(lanes, 16 / element) / items)
    copies += np.ceil(step * width * element / 16 / items)
    registers = sums + operands + cost.registers + copies * (2 if target.async_copies else 5)
    local_memory = core.local_memory or target.local_memory * 1.125
    by_registers = core.registers // (np.minimum(registers, core.item_registers) * items)
    room = np.minimum(by_registers, local_memory // (nbytes + 1024))
    resident = np.clip(np.minimum(room, core.items // items), 1, turns)

    issue = cost.arithmetic * arithmetic + loads + cost.copy * copies + cost.step
    fetched = (height + width) * step * element
    limits = issue * items / core.lanes, cost.load * loads * (items / 32), fetched / cost.bandwidth
    busy = sum(limit**3 for limit in limits) ** (1 / 3) * (1 + cost.lockstep / resident)
    alone = np.maximum(cost.serial * issue, cost.latency / (stages - 1)) + cost.barrier + fetched / cost.lone_bandwidth
    results = height * width / items
    tail = cost.result * results + cost.slice * (slices > 1) * (sums + results * slices)
    throughput = turns * (steps * busy + tail * items / core.lanes + cost.group)
    throughput += groups * steps * fetched / cores / cost.shared_bandwidth
    waiting = np.ceil(turns / resident) * (steps * alone + cost.start + cost.serial * tail)
    total = np.maximum(throughput, waiting) + cost.overlap * np.minimum(throughput, waiting) + cost.fetch_code * issue
    if core.tile_registers:
        # Any schedule within the limit comes before all the others, and of those the lightest.
        total *= np.where(registers > core.tile_registers, 100.0 * registers, 1)
    return total * np.where(registers * items > np.minimum(core.registers, core.item_registers * items), 2, 1)


@functools.lru_cache(maxsize=512)
def _ranked(template: Any, sizes: tuple[int, int, int, int], lanes: int, operands: str, target: Target) -> list[Any]:
    """The most promising schedules, one for each shape of tile."""
    schedules, table = space(template, operands, target)
    best: dict[tuple[float, ...], Staged] = {}
    for number in np.argsort(cycles(table, sizes, lanes, target, template.costs), kind="stable")[:200]:
        best.setdefault((*table[:2, number], schedules[number].items), schedules[number])
    return list(best.values())[:16]
