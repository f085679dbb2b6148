"""Builds a graph with its inputs, and checks a device's results for it against NumPy's."""

import dataclasses
import functools
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from clinfer.backends.names import parse_backends
from clinfer.graph import Builder, Graph, Layer, evaluate
from clinfer.kernels import Target, generate
from clinfer.progress import silent
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.options import Options, target_for
from clinfer.runtime.plan import DevicePlan
from clinfer.runtime.recording import Recorder
from clinfer.runtime.scheduling import Scheduled
from clinfer.tuning import Tuner

POISON = 0xFF
"""NaN in every float type, so that reading what nothing wrote shows."""
GUARD_BYTES = 4096


class Way(NamedTuple):
    family: str
    backend: str = "fused"
    precision: str = "fp32"

    def __str__(self):
        return "-".join(self)


WAYS = [
    Way("cpu"),
    Way("desktop"),
    Way("mobile", "layered"),
    Way("cpu", "layered", "fp16"),
    Way("desktop", "fused", "fp16"),
    Way("mobile", "fused", "fp16"),
    Way("nvidia"),
    Way("nvidia", "fused", "fp16"),
]
SINGLE = [way for way in WAYS if way.precision == "fp32"]
TARGETS = [
    Target("cpu", 4, 256, 1 << 18, 8),
    Target("desktop", 20, 256, 1 << 15, 4),
    Target("mobile", 4, 64, 1 << 14, 4),
]
"""For tests that write kernels and run none."""


def matrix(cases, ways=WAYS, quick=1, slow=1):
    """Parametrises `rig` and `case`. A GPU takes every case in every way.

    A compile on the CPU driver is slow, so there the cases take the ways in rotation: `quick` each, and `slow` more.
    """
    portable = [way for way in ways if way.family != "nvidia"]
    rows = []
    for number, (name, case) in enumerate(cases.items()):
        for turn in range(min(quick + slow, len(portable))):
            way, marks = portable[(number + turn) % len(portable)], [pytest.mark.slow] * (turn >= quick)
            rows.append(pytest.param(("cpu", way), case, id=f"{name}-on_cpu-{way}", marks=marks))
        rows += [pytest.param(("gpu", way), case, id=f"{name}-on_gpu-{way}", marks=pytest.mark.gpu) for way in ways]
    return pytest.mark.parametrize(("rig", "case"), rows, indirect=["rig"])


@functools.cache
def _layer(op, number):
    """The same object each time that a sketch is drawn, as a model's layers are for each shape."""
    return Layer(f"{op}{number}", op)


class Sketch(Builder):
    """A builder that makes up seeded inputs, and credits each node to a layer of its own."""

    def __init__(self, half=False, seed=0):
        super().__init__()
        self.half, self.random = half, np.random.default_rng(seed)
        self.inputs, self.feeds, self._counts = {}, {}, Counter()

    def node(self, op, inputs, **attrs):
        self._counts[op] += 1
        self.layers = (_layer(op, self._counts[op]),)
        return super().node(op, inputs, **attrs)

    def feed(self, values, dtype=None):
        name, array = f"x{len(self.feeds)}", np.array(values, dtype, order="C")
        self.inputs[name], self.feeds[name] = self.input(array.shape, array.dtype), array
        return self.inputs[name]

    def floats(self, *shape):
        """Stored in half precision if the sketch is, as a model's edges never are."""
        return self.cast(self.feed(self.random.standard_normal(shape), "f2" if self.half else "f4"), np.float32)

    def integers(self, low, high, *shape, dtype=np.int32):
        return self.feed(self.random.integers(low, high, shape), dtype)

    def weights(self, *shape):
        return self.constant(self.random.standard_normal(shape) / np.sqrt(np.prod(shape[:-1])), np.float32)

    def graph(self, outputs):
        outputs = outputs if isinstance(outputs, list | dict) else [outputs]
        named = outputs if isinstance(outputs, dict) else {f"y{at}": each for at, each in enumerate(outputs)}
        if self.half:
            named = {name: self.cast(each, "f2") if each.dtype == "f4" else each for name, each in named.items()}
        return Graph(self.inputs, named)


def assert_close(got, wanted, tolerance, name=""):
    """Element by element, against the size of a typical one. NaN and infinity must be where NumPy has them."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted, err_msg=name)
        return
    finite = np.abs(wanted[np.isfinite(wanted)].astype(float))
    typical = finite.mean() if finite.size else 0
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * typical, err_msg=name)


class _Rescheduling(Compiler):
    choose = None

    def schedule(self, blueprint):
        results = super().schedule(blueprint)
        if self.choose is None:
            return results
        computations = [work.computation for work in blueprint.work.values()]
        chosen = [self.choose(c, each.schedule, self.target) for c, each in zip(computations, results, strict=True)]
        return [Scheduled(s, generate(c, s, self.target), False) for c, s in zip(computations, chosen, strict=True)]


class Rig:
    """One device, used in one way."""

    def __init__(self, context, way):
        self.context, self.way, self.half = context, way, way.precision == "fp16"
        self.target = target_for(context, way.family)

    def limit(self, **limits):
        """Pretends to be a smaller device."""
        lower = {name: min(value, getattr(self.target, name)) for name, value in limits.items()}
        self.target = dataclasses.replace(self.target, **lower)

    @functools.cached_property
    def compiler(self):
        """One for all of a test's graphs, as for all of a session's shapes."""
        options = Options(parse_backends([self.way.backend]), self.half)
        return _Rescheduling(self.context, self.target, options, Tuner(self.context), silent)

    def run(self, graph, feeds, choose=None):
        """The outputs and the plan. `choose(computation, default, target)` picks each kernel's schedule."""
        self.compiler.choose = choose
        plan = DevicePlan(self.compiler.draw_up(graph), self.compiler)
        arena = self.compiler.arena(plan.blueprint.memory.nbytes + GUARD_BYTES)
        self.context.queue.fill(arena, POISON)
        outputs, after = plan.run(feeds, Recorder()), np.empty(arena.nbytes, np.uint8)
        self.context.queue.read(arena, after)
        for tensor, offset in plan.blueprint.memory.offsets.items():
            after[offset : offset + plan.blueprint.nbytes(tensor)] = POISON
        assert (after == POISON).all(), "a kernel wrote outside the tensors"
        return outputs, plan

    def check(self, build, tolerance=2e-5, choose=None):
        """`build` takes a `Sketch` and gives a tensor, or a list or dict of them. Returns the plan."""
        sketch = Sketch(self.half)
        graph = sketch.graph(build(sketch))
        got, plan = self.run(graph, sketch.feeds, choose)
        schedules = "; ".join(str(each.schedule) for each in plan.scheduled.values())
        for name, wanted in evaluate(graph, sketch.feeds).items():
            loose = self.half or wanted.dtype == "f2"
            assert_close(got[name], wanted, max(tolerance, 1e-2 * loose), f"{name} by {schedules}")
        return plan
