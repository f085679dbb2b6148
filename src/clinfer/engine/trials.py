"""The check at first use: a small graph must give the same results with a capability as with the plain kernels.

It guards the paths that were compiled for some GPUs and never run on them.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.entry_points import EntryPoint, GivenGraph, Pattern
from clinfer.compiler.options import Options
from clinfer.engine.engine import Engine
from clinfer.engine.software import FINGERPRINT
from clinfer.graph import Array, Builder, Graph, Shape, Tensor, compose
from clinfer.opencl import Context
from clinfer.opencl.quirks.quirk import CheckFailed, Quirk
from clinfer.runtime.recording import Recorder
from clinfer.targets.mobile_costs import UNKNOWN
from clinfer.targets.target import Target


class _TrialBuilder(Builder):
    """A builder that makes up small whole numbers, whose sums are exact in any order and in half precision."""

    def __init__(self) -> None:
        super().__init__()
        self._random = np.random.default_rng(0)
        self.inputs: dict[str, Tensor] = {}
        self.feeds: dict[str, Array] = {}

    def _numbers(self, shape: Shape, dtype: str) -> Array:
        most = 127 if dtype == "int8" else 2
        return self._random.integers(-most, most + 1, shape).astype(dtype)

    def fed(self, dtype: str, *shape: int) -> Tensor:
        """Stored as `dtype`, and computed with in 32 bits."""
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.feeds[name] = self.input(shape, np.dtype(dtype)), self._numbers(shape, dtype)
        return self.cast(self.inputs[name], "int32" if dtype == "int8" else "float32")

    def convolved(self, x: Tensor, dtype: str) -> Tensor:
        weights = self.constant(self._numbers((3, 3, x.shape[-1], 72), dtype), x.dtype)
        return self.conv(x, weights, (1, 1), (1, 1), [(1, 1)] * 2)


class CapabilityTrial(NamedTuple):
    """A capability's check. `plain` has the target's fields as they are without it."""

    name: str
    plain: Mapping[str, Any]
    graph: Callable[[_TrialBuilder], list[Tensor]]
    half: bool = False

    def concerns(self, target: Target) -> bool:
        """The `nvidia` family has run on its hardware, and its quirks have checks of their own."""
        return target.family != "nvidia" and replace(target, **self.plain) != target


def _reductions(b: _TrialBuilder) -> list[Tensor]:
    return [compose.mean(b, b.fed("float32", 3, 1024), [1]), b.reduce(b.fed("int8", 37, 24), "max", [1])]


def _bytes(b: _TrialBuilder) -> list[Tensor]:
    return [b.convolved(b.sub(b.fed("int8", 1, 9, 7, 16), 3), "int8")]


def _halves(b: _TrialBuilder) -> list[Tensor]:
    return [b.convolved(b.fed("float16", 1, 9, 7, 16), "float16")]


def _floats(b: _TrialBuilder) -> list[Tensor]:
    return [b.convolved(b.fed("float32", 1, 19, 17, 16), "float32")]


def _layers(b: _TrialBuilder) -> list[Tensor]:
    """Later layers take the memory that earlier ones have read, so a stale cache would show."""
    x = b.fed("float32", 1, 9, 7, 16)
    for _ in range(4):
        x = b.apply("sign", b.convolved(x, "float32"))
    return [b.convolved(x, "float32")]


TRIALS = (
    CapabilityTrial("sub-groups", {"sub_groups": ""}, _reductions),
    CapabilityTrial("integer-dot", {"integer_dot": ""}, _bytes),
    CapabilityTrial("half-dot", {"half_dot": ""}, _halves, half=True),
    CapabilityTrial("block-reads", {"block_reads": ""}, _floats),
    CapabilityTrial("matrix-instructions", {"matrix_unit": None}, _halves, half=True),
    CapabilityTrial("images-of-activations", {"buffer_images": False}, _layers, half=True),
    CapabilityTrial("mobile-line", {"mobile": UNKNOWN}, _halves, half=True),
)


def proven(context: Context, target: Target) -> Target:
    """The target without the capabilities that fail their trials. Each failure is a warning."""
    for trial, quirk in quirks_for(target):
        if not quirk.is_on(context):
            target = replace(target, **trial.plain)
    return target


def quirks_for(target: Target) -> list[tuple[CapabilityTrial, Quirk]]:
    """Those of the target's capabilities that have a trial. Each is tried without the others."""
    claimed = [each for each in TRIALS if each.concerns(target)]
    plain = replace(target, **{name: value for each in claimed for name, value in each.plain.items()})
    alone = (replace(plain, **{name: getattr(target, name) for name in each.plain}) for each in claimed)
    return [(each, _quirk(TRIALS.index(each), tried)) for each, tried in zip(claimed, alone, strict=True)]


@functools.cache
def _quirk(number: int, target: Target) -> Quirk:
    trial = TRIALS[number]
    return Quirk(
        trial.name,
        "a small graph gave the same results as with the plain kernels",
        concerns=lambda device: True,
        tried_on=(),
        only_where_tried=False,
        check=functools.partial(_compare, trial, target),
        kept_as=f"{FINGERPRINT} {target.family}" if FINGERPRINT else "",
    )


def graph_of(trial: CapabilityTrial) -> tuple[Graph, dict[str, Array]]:
    """With its inputs."""
    builder = _TrialBuilder()
    outputs = {f"y{at}": each for at, each in enumerate(trial.graph(builder))}
    return Graph(builder.inputs, outputs), builder.feeds


def _compare(trial: CapabilityTrial, target: Target, context: Context) -> None:
    graph, feeds = graph_of(trial)
    # A context of its own, since a queue never forgets a failure.
    with Context(context.device, cache=None) as own:
        got, wanted = (_run(own, x, trial.half, graph, feeds) for x in (target, replace(target, **trial.plain)))
    if not all(np.array_equal(got[name], wanted[name]) for name in graph.outputs):
        raise CheckFailed("its results differ from the plain kernel's")


def _run(context: Context, target: Target, half: bool, graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    engine, values = Engine(Options(parse_backends(["fused"]), half), context, target), dict(feeds)
    try:
        engine.run(EntryPoint(GivenGraph(graph), dict.fromkeys(graph.inputs, Pattern(None))), values, Recorder())
    finally:
        engine.release()
    return values
