"""Runs a model in two ways, and finds the first layer at which they part."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from clinfer.backends.names import parse_backends
from clinfer.diagnosis.differences import Difference, difference, flattened
from clinfer.diagnosis.keeping import layers_to_keep
from clinfer.diagnosis.watching import Stored, Watch
from clinfer.errors import InputError
from clinfer.formats import ModelSource
from clinfer.graph import Array, Layer
from clinfer.session import Session

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


@dataclass(frozen=True)
class Setup:
    """A way to run a model: `Session`'s keyword arguments."""

    options: Mapping[str, Any]

    @property
    def precision(self) -> str:
        return str(self.options.get("precision", "fp32"))


@dataclass
class Divergence:
    """`side` is "run" or "baseline": the one that left the NumPy reference.

    `cause` is "kernel", "fused" (a kernel whose layers are right when run apart), "rewrite" (a pass), "reuse" (right
    if no tensors share memory) or "output" (every layer that can be seen is right, and an output still differs).
    """

    side: str
    cause: str
    layers: tuple[Layer, ...]
    first: Stored | None = None


@dataclass
class Comparison:
    tolerance: float
    outputs: dict[str, Difference]
    stored: list[Stored] = field(default_factory=list)
    """Of the side that diverged, or else of the run."""
    divergence: Divergence | None = None
    keep_fp32: list[str] | None = None
    error_when_kept: float | None = None

    @property
    def agrees(self) -> bool:
        return all(each.error <= self.tolerance for each in self.outputs.values())


class _Side:
    """Further runs share the first's context, and so its programs."""

    def __init__(self, name: str, model: ModelSource, setup: Setup, feeds: Mapping[str, Any], stack: ExitStack) -> None:
        self.name, self.setup, self._model, self._feeds = name, setup, model, feeds
        self.session = stack.enter_context(Session(model, **setup.options))
        self.outputs = dict(flattened(self.session.run(feeds)))

    def _open(self, **changes: Any) -> Session:
        device = {"device": self.session.context, "threads": None} if self.session.context else {}
        return Session(self._model, **{**self.setup.options, **device, **changes})

    def run(self, **changes: Any) -> dict[str, Array]:
        with self._open(**changes) as session:
            return dict(flattened(session.run(self._feeds)))

    def watch(self, stack: ExitStack, **changes: Any) -> Watch:
        return Watch(stack.enter_context(self._open(reuse_tensors=False, share_scratch=True, **changes)), self._feeds)

    def stored(self, **changes: Any) -> list[Stored]:
        with ExitStack() as stack:
            return self.watch(stack, **changes).stored


def compare(
    model: ModelSource,
    feeds: Mapping[str, Any],
    setup: Setup,
    baseline: Setup | Mapping[str, Array],
    tolerance: float | None = None,
    every_layer: bool = False,
) -> Comparison:
    """The outputs decide. Layers are measured only if those differ, or if `every_layer` asks for it."""
    setups = [each for each in (setup, baseline) if isinstance(each, Setup)]
    tolerance = max(TOLERANCES[each.precision] for each in setups) if tolerance is None else tolerance
    with ExitStack() as stack:
        sides = [
            _Side(name, model, each, feeds, stack) for name, each in zip(("run", "baseline"), setups, strict=False)
        ]
        run = sides[0]
        wanted = sides[1].outputs if isinstance(baseline, Setup) else _matched(baseline, run.outputs)
        result = Comparison(tolerance, _differences(run.outputs, wanted))
        if result.agrees:
            result.stored = run.stored() if every_layer else []
            return result
        result.divergence, result.stored = _locate(sides, result, stack)
        if setup.precision == "fp16" and result.divergence.side == "run" and result.divergence.cause != "reuse":
            _choose_kept(run, wanted, result)
        return result


def _matched(saved: Mapping[str, Array], outputs: Mapping[str, Array]) -> Mapping[str, Array]:
    """A lone array has the empty name."""
    if list(saved) == [""] and len(outputs) == 1:
        return dict(zip(outputs, saved.values(), strict=True))
    if not saved or saved.keys() - outputs.keys():
        held = "one unnamed array" if "" in saved else ", ".join(map(repr, saved)) or "nothing"
        raise InputError(f"the saved outputs hold {held}, and the model gives {', '.join(map(repr, outputs))}")
    return saved


def _differences(got: Mapping[str, Array], wanted: Mapping[str, Array]) -> dict[str, Difference]:
    missing = Difference(float("inf"), note="missing")
    return {name: difference(got[name], array) if name in got else missing for name, array in wanted.items()}


def _largest_error(got: Mapping[str, Array], wanted: Mapping[str, Array]) -> float:
    return max((each.error for each in _differences(got, wanted).values()), default=0.0)


def _locate(sides: list[_Side], result: Comparison, stack: ExitStack) -> tuple[Divergence, list[Stored]]:
    tolerance, watches = result.tolerance, []
    for side in sides:
        watch = side.watch(stack)
        watches.append(watch)
        if _largest_error(watch.outputs, side.outputs) > tolerance:
            return Divergence(side.name, "reuse", ()), watch.stored
        if first := _first_beyond(watch.stored, tolerance):
            return _narrowed(side, first, tolerance), watch.stored
    for side, watch in zip(sides, watches, strict=True):
        if layers := watch.miswritten(tolerance):
            return Divergence(side.name, "rewrite", layers), watch.stored
    earliest = watches[0].first_maker([name for name, each in result.outputs.items() if each.error > tolerance])
    return Divergence("run" if len(sides) == 2 else "baseline", "output", earliest), watches[0].stored


def _first_beyond(stored: list[Stored], tolerance: float) -> Stored | None:
    return next((each for each in stored if each.difference.error > tolerance), None)


def _narrowed(side: _Side, first: Stored, tolerance: float) -> Divergence:
    """Which of a fused kernel's layers it is, if the fault is still there when they run apart."""
    backends = parse_backends(side.setup.options.get("backends", ("fused", "reference")))
    if len(first.layers) < 2 or backends.device != "fused":
        return Divergence(side.name, "kernel", first.layers, first)
    names = {layer.name for layer in first.layers}
    apart = side.stored(backends=["layered", "reference"])
    if narrower := _first_beyond(
        [each for each in apart if any(layer.name in names for layer in each.layers)], tolerance
    ):
        return Divergence(side.name, "kernel", tuple(each for each in narrower.layers if each.name in names), first)
    return Divergence(side.name, "fused", first.layers, first)


def _choose_kept(run: _Side, wanted: Mapping[str, Array], result: Comparison) -> None:
    given = list(run.setup.options.get("keep_fp32", ()))

    # A chain would be compiled anew for each trial, while single kernels mostly stay the same.
    def agrees(names: list[str]) -> bool:
        return _largest_error(run.run(keep_fp32=[*given, *names], chain_kernels=False), wanted) <= result.tolerance

    def watch(names: list[str]) -> list[Stored]:
        return run.stored(keep_fp32=[*given, *names], chain_kernels=False)

    if names := layers_to_keep(result.stored, watch, agrees):
        kept = list(dict.fromkeys([*given, *names]))
        error = _largest_error(run.run(keep_fp32=kept), wanted)
        if error <= result.tolerance:
            result.keep_fp32, result.error_when_kept = kept, error
