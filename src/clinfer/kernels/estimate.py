"""What the GPU contractions share: their fields, and an estimate of time that ranks their schedules unmeasured."""

import abc
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from clinfer.kernels.computation import Computation
from clinfer.kernels.product import Product
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.staging import Tiling
from clinfer.kernels.target import Target
from clinfer.kernels.values import BYTES, COMPUTED_AS


class Work(NamedTuple):
    """Of one work-item: cycles of arithmetic and loads from local memory in a step, and registers."""

    arithmetic: float
    loads: float
    sums: int
    operands: int


@dataclass(frozen=True)
class Staged(Schedule):
    """Each of the `slices` takes its own `depth` of every step along the sum, which fills a large GPU when the result
    is small. Local memory holds `stages` steps."""

    rows: int
    vectors: int
    down: int
    across: int
    slices: int
    depth: int
    stages: int

    @abc.abstractmethod
    def tiling(self, scalar: str) -> Tiling: ...

    @abc.abstractmethod
    def is_sound(self) -> bool: ...

    @abc.abstractmethod
    def work(self) -> Work: ...

    @classmethod
    @abc.abstractmethod
    def ranges(cls, target: Target) -> Mapping[str, Sequence[int]]: ...

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        return cls._ranked(computation, target)[0]

    @classmethod
    def _ranked(cls, computation: Computation, target: Target) -> list[Self]:
        product = Product(computation)
        return _ranked(cls, product.typical_sizes(), product.run_lanes, product.scalar, target)

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return self.ranges(target)

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        ranked, nearby = self._ranked(computation, target), list(super().alternatives(computation, target))
        yield from (*ranked[:8], *nearby[:6], *ranked[8:], *nearby[6:])

    def fits(self, computation: Computation, target: Target) -> bool:
        return self.fits_type(COMPUTED_AS[computation.main.dtype], target)

    def fits_type(self, scalar: str, target: Target) -> bool:
        small = self.items <= target.max_group_size and self.tiling(scalar).nbytes <= target.local_memory
        return small and self.stages >= 2 and self.is_sound()


@functools.cache
def space(template: Any, scalar: str, target: Target) -> tuple[list[Any], Any]:
    """Every schedule worth considering, and a table of their figures with a row for each figure."""
    ranges, least = template.ranges(target), min(64, target.max_group_size)
    schedules = (template(**dict(zip(ranges, values, strict=True))) for values in itertools.product(*ranges.values()))
    fitting = [each for each in schedules if least <= each.items <= 512 and each.fits_type(scalar, target)]
    return fitting, np.array([figures(each, scalar) for each in fitting], float).T


def figures(schedule: Staged, scalar: str) -> tuple[float, ...]:
    tiling = schedule.tiling(scalar)
    sizes = tiling.height, tiling.width, tiling.step, tiling.items, tiling.stages, tiling.slices
    return (*sizes, tiling.nbytes, BYTES[tiling.stored], *schedule.work())


COSTS = (1.0, 2.5, 40, 8, 20, 1.6, 600, 100, 1500, 10, 0.3, 2.0, 4.0, 30)


def cycles(table: Any, sizes: tuple[int, int, int, int], lanes: int, target: Target, costs: Any = COSTS) -> Any:
    height, width, step, items, stages, slices, nbytes, element, arithmetic, loads, sums, operands = table
    batch, rows, columns, depth = sizes
    (
        per_fma,
        per_load,
        bandwidth,
        per_copy,
        overhead,
        serial,
        latency,
        barrier,
        start,
        per_result,
        blend,
        spill,
        per_slice,
        base,
    ) = costs
    groups = batch * np.ceil(rows / height) * np.ceil(columns / width)
    turns = np.ceil(groups / target.compute_units)
    steps, warps = np.ceil(depth / step), items / 32
    copies = np.ceil(height * step / np.minimum(lanes, 16 / element) / items) + np.ceil(
        step * width * element / 16 / items
    )
    registers = sums + operands + base + copies * (2 if target.family == "nvidia" else 5)
    room = np.minimum(65536 // (np.minimum(registers, 255) * items), (target.local_memory * 1.125) // (nbytes + 1024))
    resident = np.clip(np.minimum(room, 2048 // items), 1, turns)
    issue = per_fma * arithmetic + loads + per_copy * copies + overhead
    busy = (
        (issue * warps / 4) ** 3
        + (per_load * loads * warps) ** 3
        + ((height + width) * step * element / bandwidth) ** 3
    ) ** (1 / 3)
    alone = np.maximum(serial * issue, latency / (stages - 1)) + barrier
    results = height * width / items
    tail = per_result * results + per_slice * (slices > 1) * (sums + results * slices)
    throughput = turns * (steps * busy + tail * warps / 4)
    waiting = np.ceil(turns / resident) * (steps * alone + start + serial * tail)
    spilled = registers * items > np.minimum(65536, 255 * items)
    return (np.maximum(throughput, waiting) + blend * np.minimum(throughput, waiting)) * np.where(spilled, spill, 1)


@functools.lru_cache(maxsize=512)
def _ranked(template: Any, sizes: tuple[int, int, int, int], lanes: int, scalar: str, target: Target) -> list[Any]:
    """The most promising schedules, one for each shape of tile."""
    schedules, table = space(template, scalar, target)
    best: dict[tuple[float, ...], Staged] = {}
    for number in np.argsort(cycles(table, sizes, lanes, target), kind="stable")[:200]:
        best.setdefault((*table[:2, number], schedules[number].items), schedules[number])
    return list(best.values())[:16]
