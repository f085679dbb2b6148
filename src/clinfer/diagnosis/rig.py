"""Runs graphs on a device in poisoned memory, and checks the results against NumPy's."""

import dataclasses
import functools
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from clinfer.backends.names import parse_backends
from clinfer.diagnosis.sketch import Case, Sketch
from clinfer.errors import DeviceError
from clinfer.graph import Array, Graph, evaluate
from clinfer.kernels import Computation, Schedule, Target, generate
from clinfer.opencl import Context, Program
from clinfer.progress import silent
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.options import Options
from clinfer.runtime.plan import DevicePlan
from clinfer.runtime.recording import Recorder
from clinfer.runtime.refusals import GroupTooLarge
from clinfer.runtime.scheduling import Scheduled
from clinfer.runtime.targets import target_for
from clinfer.tuning import Tuner

POISON = 0xFF
"""NaN in every float type, so that reading what nothing wrote shows."""
GUARD_BYTES = 4096
HALF_TOLERANCE = 1e-2

Chooser = Callable[[Computation, Schedule, Target], Schedule]
"""Picks a kernel's schedule, given its default."""


class WrongResult(DeviceError):
    """A kernel ran, and did something else than it should."""


class Way(NamedTuple):
    family: str | None
    backend: str = "fused"
    precision: str = "fp32"

    def __str__(self) -> str:
        return "-".join(map(str, self))


def wandering(seed: int, steps: int = 4) -> Chooser:
    """Schedules that the tuner could reach: a few random steps from the default."""
    chance = random.Random(seed)

    def choose(computation: Computation, schedule: Schedule, target: Target) -> Schedule:
        for _ in range(steps):
            nearby = [each for each in schedule.alternatives(computation, target) if each.fits(computation, target)]
            schedule = chance.choice(nearby or [schedule])
        return schedule

    return choose


def deviation(got: Array, wanted: Array) -> float:
    """The largest error of an element, as a share of its size plus a typical one's.

    Whole numbers must be equal, and NaN and infinity must be where they are wanted: otherwise it is infinite.
    """
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return np.inf
    if wanted.dtype.kind != "f":
        return 0.0 if np.array_equal(got, wanted) else np.inf
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    exact = wanted[finite].astype(float)
    if not exact.any():
        return np.inf if got[finite].any() else 0.0
    return float(np.max(np.abs(got[finite] - exact) / (np.abs(exact) + np.abs(exact).mean())))


class _RigCompiler(Compiler):
    choose: Chooser | None = None
    before_building: Callable[[list[str]], None] | None = None

    def _stored_schedule(self, key: str, usable: Callable[[str], object]) -> str | None:
        """A check must mean the same on every machine, whatever was tuned there."""
        return None

    def schedule(self, blueprint: Blueprint) -> list[Scheduled]:
        results = super().schedule(blueprint)
        if self.choose is None:
            return results
        computations = [work.computation for work in blueprint.work.values()]
        chosen = [self.choose(c, each.schedule, self.target) for c, each in zip(computations, results, strict=True)]
        return [Scheduled(s, generate(c, s, self.target), False) for c, s in zip(computations, chosen, strict=True)]

    def build(self, sources: list[str]) -> list[Program]:
        if self.before_building:
            self.before_building(sources)
        return super().build(sources)


class Rig:
    """One device, used in one way."""

    def __init__(self, context: Context, way: Way) -> None:
        self.context, self.way, self.half = context, way, way.precision == "fp16"
        self.target = target_for(context, way.family)
        self.largest_error = 0.0

    def limit(self, **limits: int) -> None:
        """Pretends to be a smaller device."""
        lower: dict[str, Any] = {name: min(value, getattr(self.target, name)) for name, value in limits.items()}
        self.target = dataclasses.replace(self.target, **lower)

    @functools.cached_property
    def compiler(self) -> _RigCompiler:
        """One for all the graphs, as for all of a session's shapes."""
        options = Options(parse_backends([self.way.backend]), self.half)
        return _RigCompiler(self.context, self.target, options, Tuner(self.context), silent)

    def run(
        self, graph: Graph, feeds: Mapping[str, Array], choose: Chooser | None = None
    ) -> tuple[dict[str, Array], DevicePlan]:
        self.compiler.choose = choose
        plan = self._plan(self.compiler.draw_up(graph))
        memory = plan.blueprint.memory
        arena = self.compiler.arena([min(nbytes + GUARD_BYTES, memory.span) for nbytes in memory.buffers])
        for buffer in arena:
            self.context.queue.fill(buffer, POISON)
        outputs, after = plan.run(feeds, Recorder()), [np.empty(buffer.nbytes, np.uint8) for buffer in arena]
        for buffer, contents in zip(arena, after, strict=True):
            self.context.queue.read(buffer, contents)
        for tensor in memory.offsets:
            number, offset = memory.locate(tensor)
            after[number][offset : offset + plan.blueprint.nbytes(tensor)] = POISON
        if any((contents != POISON).any() for contents in after):
            raise WrongResult("a kernel wrote outside the tensors")
        return outputs, plan

    def _plan(self, blueprint: Blueprint) -> DevicePlan:
        while True:
            try:
                return DevicePlan(blueprint, self.compiler)
            except GroupTooLarge as error:
                self.compiler.fall_back(error)

    def check(self, case: Case, tolerance: float = 2e-5, choose: Chooser | None = None) -> DevicePlan:
        sketch = Sketch(self.half)
        graph = sketch.graph(case(sketch))
        got, plan = self.run(graph, sketch.feeds, choose)
        for name, wanted in evaluate(graph, sketch.feeds).items():
            allowed = max(tolerance, HALF_TOLERANCE * (self.half or wanted.dtype == "f2"))
            error = deviation(got[name], np.asarray(wanted))
            self.largest_error = max(self.largest_error, error)
            if error > allowed:
                schedules = "; ".join(str(each.schedule) for each in plan.scheduled.values())
                raise WrongResult(f"{name} is off by {error:.3g}, where {allowed:g} is allowed, with {schedules}")
        return plan
